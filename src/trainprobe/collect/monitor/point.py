"""The readings that tell at which point of the training a step begins. A resumed job is compared by them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from trainprobe.collect.monitor.readings import Readings, Tensors, rms
from trainprobe.store.run.metrics import Values

_STATES = 3


def read_buffers(readings: Readings, buffers: Tensors) -> None:
    """In a sample. A running statistic that a resume has lost shows in no loss of the training."""
    readings.samples(buffers, lambda found: readings.put_each("buffer.rms", {n: rms(s) for n, s in found.items()}))


def read_point(readings: Readings, weight: Any, states: Tensors, count: Any, generators: Mapping[str, str]) -> None:
    """Before an update: of one weight, its optimizer's `states` and `count`, and the generators' hashes."""
    tensors = {"weight": weight, **dict(list(states.items())[:_STATES])}

    def use(samples: dict[str, Values]) -> None:
        if (counted := samples.pop("", None)) is not None:
            readings.put("point.updates", float(counted[0]))
        for name, sample in samples.items():
            readings.put("point.checksum", zlib.crc32(sample.tobytes()), name)
            readings.put("point.rms", rms(sample), name)

    if isinstance(count, int):
        readings.put("point.updates", count)
    elif count is not None:
        tensors[""] = count
    readings.samples(tensors, use)
    readings.put_each("point.generator", {name: zlib.crc32(state.encode()) for name, state in generators.items()})
