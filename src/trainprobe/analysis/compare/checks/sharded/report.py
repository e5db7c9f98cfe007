"""What one rank tells of one step. It is all that travels from a worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.sharded.boundaries import Key
from trainprobe.analysis.compare.checks.sharded.readings import Reading, Vector
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.origins import Site


@dataclasses.dataclass
class Update:
    rank: int
    site: Site
    args: str
    samples: dict[str, Vector]  # at the whole weight's positions; empty if the shard's are not known
    held: NDArray[np.bool_]


@dataclasses.dataclass
class RankReport:
    rank: int
    mapping: Mapping
    readings: list[tuple[Key, int, Reading]] = dataclasses.field(default_factory=list)  # with the rank's tensor
    updates: dict[str, Update] = dataclasses.field(default_factory=dict)  # by the reference's name
    sites: dict[str, Site] = dataclasses.field(default_factory=dict)  # by the reference's module
    loss_site: Site | None = None
    losses: dict[Hashable, float] = dataclasses.field(default_factory=dict)  # by their samples; weighted
    pass_weights: list[float] = dataclasses.field(default_factory=list)  # each pass's gradient over the reference's
    strays: list[Site] = dataclasses.field(default_factory=list)  # passes over samples that the reference lacks
    gradient_factor: float | None = None  # the optimizer's gradients over the reference's
    unpaired_weights: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    is_complete: bool = True
    update_skipped: bool = False
    precision: Precision | None = None
