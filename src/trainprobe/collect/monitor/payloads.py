"""What a rank hands to collectives in a sampled step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trainprobe.collect.monitor.readings import Readings
from trainprobe.common.spans import format_spans
from trainprobe.numerics.dtypes import is_float


class Payloads:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._splitting: set[tuple[int, ...]] = set()
        self.has_received = False

    def add(self, op: str, ranks: Sequence[int], tensors: Sequence[Any], *, in_forward: bool) -> None:
        """`ranks` are the group's, or a send's peer."""
        readings, name = self._readings, f"{op}[{format_spans(ranks)}]"
        readings.add("payload.calls", 1, name)
        floats = [t for t in tensors if is_float(readings.gauge.dtype(t)) and readings.gauge.size(t)]
        readings.add("payload.elements", sum(map(readings.gauge.size, tensors)), name)
        for tensor in floats if readings.wants("payload", name) else ():
            readings.note("payload", name, readings.measure(tensor))
        # Ranks that exchange activations may share a batch. What FSDP gathers is flat.
        is_weight = op == "broadcast" or (op.startswith("all_gather") and all(t.ndim < 2 for t in floats))
        if in_forward and floats and not is_weight and op != "send":
            self._splitting.add(tuple(ranks))
            readings.put("batch.sharers", math.prod(map(len, self._splitting)))
