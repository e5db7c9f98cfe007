"""What is known of a service. Times are whole nanoseconds."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import Literal

from trainprobe.findings import Finding

BatchKind = Literal["prefill", "decode", "mixed"]


@dataclasses.dataclass(slots=True)
class Request:
    """What the data does not tell is None. The times that it tells are in order."""

    name: str
    arrived: int
    prefill_start: int | None = None
    first_token: int | None = None
    finished: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclasses.dataclass(slots=True)
class Batch:
    start: int
    end: int
    kind: BatchKind
    size: int


@dataclasses.dataclass
class Latency:
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    worst: float


@dataclasses.dataclass
class Service:
    source: str
    requests: list[Request]  # by arrival
    batches: list[Batch]  # by start
    latencies: dict[str, Latency] = dataclasses.field(default_factory=dict)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    origin: int = 0  # the profiler's clock at time 0, which is the first arrival or batch


def batch_kind(has_prefill: bool, has_decode: bool) -> BatchKind:
    return "mixed" if has_prefill and has_decode else "prefill" if has_prefill else "decode"


class Copies:
    """Workers that share a model each report every batch: one's third batch of a name is the others' third."""

    def __init__(self) -> None:
        self._of_worker: collections.Counter[Hashable] = collections.Counter()
        self._most: collections.Counter[Hashable] = collections.Counter()

    def is_new(self, worker: Hashable, name: Hashable) -> bool:
        self._of_worker[worker, name] += 1
        is_new = self._of_worker[worker, name] > self._most[name]
        self._most[name] += is_new
        return is_new
