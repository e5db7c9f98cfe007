"""What is kept of one source once its events are let go of. Times are in nanoseconds, summed over its steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from msgspec import Struct

from trainprobe.analysis.profile.trace.facts import Facts, Total
from trainprobe.findings import Severity

IDLE_CAUSES = ("data", "gc", "compile", "python", "sync", "launch", "queued", "unknown")


class Step(Struct):
    """duration = compute + exposed + copies + idle"""

    step: int
    duration: int
    compute: int
    overlapped: int  # communication under compute
    exposed: int  # communication with no compute
    copies: int  # with neither
    idle: dict[str, int]  # by cause
    bubble: int = 0  # the part of `exposed` that is spent in sends and receives
    span: int = 0  # from the first kernel or collective to the last
    lead: int = 0  # before the device's first work
    tail: int = 0  # after its last
    overhead: int = 0  # an estimate of what the profiler added

    @property
    def own(self) -> int:
        """The time in which the rank was not waiting for the others."""
        return self.duration - self.exposed


class Flops(Struct):
    model: float = 0.0  # what the forward and backward passes need
    by_dtype: dict[str, float] = {}  # all that the hardware computed, with recomputation
    uncounted: int = 0  # the time of work that may hold FLOPs which are not in these

    @property
    def hardware(self) -> float:
        return sum(self.by_dtype.values())

    @property
    def dtype(self) -> str:
        """That of most of the FLOPs."""
        return max(self.by_dtype, key=self.by_dtype.__getitem__, default="")

    def add(self, other: Flops) -> None:
        self.model += other.model
        self.uncounted += other.uncounted
        for dtype, flops in other.by_dtype.items():
            self.by_dtype[dtype] = self.by_dtype.get(dtype, 0.0) + flops

    @classmethod
    def sum(cls, parts: Iterable[Flops | None]) -> Flops:
        total = cls()
        for part in filter(None, parts):
            total.add(part)
        return total


class Uncounted(Struct):
    name: str
    reason: str
    time: int


class Pass(Struct):
    """One micro-batch through one stage of a pipeline."""

    step: int
    kind: str  # forward, backward, or weights where their gradients have a pass of their own
    micro_batch: int
    stage: int | None  # None where the trace does not tell
    stages: int | None
    start: int
    time: int
    wait: int  # for another stage, since the pass before it or the start of the step
    compute: int  # the part of `time` in which a kernel ran
    wait_after: int = 0  # for any other rank, from a step's last pass to its end


class ExpertWork(Struct):
    """What the routed experts of one mixture computed in one step."""

    module: str
    step: int
    flops: float
    time: int
    uncounted: int
    exchanges: bool  # the mixture has an all-to-all


class Work(Struct):
    """The calls of one operator in one module and phase."""

    module: str
    phase: str
    op: str
    site: str
    calls: int
    time: int  # on the device
    host: int
    flops: Flops | None = None


class Call(Struct):
    time: int  # on the device. The other two are of its own event, which for an operator is on the host
    start: int
    duration: int


def keep_longest(known: dict[Any, tuple[Call, str]], key: Hashable, call: Call, path: str) -> None:
    """`known` has the longest call so far under each key, with the path of its source."""
    if key not in known or call.time > known[key][0].time:
        known[key] = call, path


class Traffic(Struct):
    op: str
    group: str
    group_size: int
    calls: int
    size: int
    time: int  # with the wait for the other ranks


class Launches(Struct):
    count: int
    call: int  # mean time in the launching call
    latency: int  # mean time from its return to the start of the work
    median_latency: int
    slow_latency: int  # the 95th percentile
    shorter_than_call: int  # how many ran for less time than their launch took


class Place(Struct):
    module: str = ""
    op: str = ""
    site: str = ""


class Opportunity(Struct):
    """Time that one rank could save."""

    code: str
    message: str
    advice: str
    savings: dict[int, int]  # by step
    place: Place
    evidence: dict[str, Any] = {}
    ceiling: Severity = "error"
    is_waiting: bool = False  # saved from the time in communication, and not from the rank's own
    usual_share: float = 0.01  # of a step. Up to here, healthy jobs have it too


class Summary(Struct):
    facts: Facts
    steps: list[Step] = []
    work: list[Work] = []
    kernels: dict[str, Total] = {}
    families: dict[str, Total] = {}
    traffic: list[Traffic] = []
    launches: Launches | None = None
    opportunities: list[Opportunity] = []
    flops: dict[int, Flops] = {}  # by step
    uncounted: list[Uncounted] = []
    passes: list[Pass] = []
    expert_work: list[ExpertWork] = []
    longest: dict[str, dict[str, Call]] = {}  # of each operator and each kernel, under these two words
