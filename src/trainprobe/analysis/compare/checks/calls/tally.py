"""What the comparison of one rank gathers as it goes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.error_model.weights import WeightHistory
from trainprobe.analysis.compare.options import Marks
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.restoring import Part
from trainprobe.analysis.compare.verdict import Bits
from trainprobe.common.module_paths import in_any_layer
from trainprobe.findings import Finding
from trainprobe.store.run.schema import Phase


@dataclasses.dataclass
class Exchange:
    """One rank's view of a collective. It can be judged only beside the other ranks'."""

    key: Hashable
    members: int
    explained: float  # by this rank's input
    error: float
    origin: Origin | None  # if this rank's input alone does not explain the error


@dataclasses.dataclass
class Counts:
    paired: int = 0
    tensors: int = 0
    # Benchmark, then target.
    calls: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    bridged: list[int] = dataclasses.field(default_factory=lambda: [0, 0])  # judged at a region's boundaries
    model_calls: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    model_calls_judged: list[int] = dataclasses.field(default_factory=lambda: [0, 0])

    def add(self, other: Counts) -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(self, name, own + value if isinstance(own, int) else [own[0] + value[0], own[1] + value[1]])


@dataclasses.dataclass
class Sharpness:
    """The smallest relative error that would have been seen in each module.

    A module counts in the first step that uses it, and by the result of its own calls that is least sharp.
    """

    floors: dict[str, float] = dataclasses.field(default_factory=dict)
    _steps: dict[str, int] = dataclasses.field(default_factory=dict)

    def wants(self, step: int, module: str) -> bool:
        return self._steps.get(module, step) == step

    def note(self, step: int, module: str, floor: float) -> None:
        if self._steps.setdefault(module, step) == step and math.isfinite(floor):
            self.floors[module] = max(self.floors.get(module, 0.0), floor)

    def add(self, other: Sharpness) -> None:
        for module, floor in other.floors.items():
            self.floors[module] = max(self.floors.get(module, 0.0), floor)


@dataclasses.dataclass
class Tally:
    rank: int
    tolerance: float
    counts: Counts = dataclasses.field(default_factory=Counts)
    origins: dict[Hashable, Origin] = dataclasses.field(default_factory=dict)
    remarks: dict[Hashable, Finding] = dataclasses.field(default_factory=dict)
    doubts: dict[str, Finding] = dataclasses.field(default_factory=dict)  # each forbids `match`
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    spread: list[tuple[str, int, float]] = dataclasses.field(default_factory=list)  # module, step and error
    marks: dict[int, Marks] = dataclasses.field(default_factory=dict)  # by step, if they were asked for
    set_aside: dict[Hashable, Origin] = dataclasses.field(default_factory=dict)  # as unwritten, in the last step
    is_followed: bool = False  # the target has taken the benchmark's values, so each fault shows by itself
    affected_states: set[str] = dataclasses.field(default_factory=set)  # in a follower: whose gradients a fault reached
    spread_is_complete: bool = False
    differs: bool = False  # some tensor does, however little
    modes_differ: bool = False
    parted: bool = False  # the optimizers no longer make the same updates
    largest_output_error: float = 0.0
    escaped: float = 0.0  # the largest relative error among values that Python has taken out of tensors
    mapping: Mapping = dataclasses.field(default_factory=Mapping)
    sharpness: Sharpness = dataclasses.field(default_factory=Sharpness)
    weights: WeightHistory = dataclasses.field(default_factory=WeightHistory)
    bits: Bits = dataclasses.field(default_factory=Bits)
    unrestored: dict[Part, Origin] = dataclasses.field(default_factory=dict)  # by a resume
    has_drifted: bool = False  # at a resume, all weights differ a little

    def add_origin(self, origin: Origin) -> None:
        if self.is_followed and origin.phase != Phase.OPTIMIZER:
            origin.pattern = in_any_layer(origin.tensor if origin.cause is Cause.WEIGHT else origin.module)
        key = origin.identity
        if key in self.origins:
            evidence = self.origins[key].evidence
            evidence["repeats"] = evidence.get("repeats", 0) + 1
            if self.is_followed and origin.module not in evidence.setdefault("modules", [self.origins[key].module]):
                evidence["modules"].append(origin.module)
        elif len(self.origins) < th.KEPT_FINDINGS:
            self.origins[key] = origin

    def remark(self, finding: Finding) -> None:
        if len(self.remarks) < th.KEPT_FINDINGS:
            self.remarks.setdefault((finding.code, finding.op, finding.file, finding.line), finding)
