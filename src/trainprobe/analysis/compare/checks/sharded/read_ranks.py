"""Reading one rank's step against the reference's, and folding all ranks' reports into one."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping, infer_mapping
from trainprobe.analysis.compare.checks.sharded.activations import Activations
from trainprobe.analysis.compare.checks.sharded.boundaries import Boundary, Key, RankReport, Update
from trainprobe.analysis.compare.checks.sharded.parameters import Parameters
from trainprobe.analysis.compare.checks.sharded.readings import read
from trainprobe.analysis.compare.checks.sharded.reference import Model, Reference, Wholes, load_reference
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.error_model.weights import samples_of_update
from trainprobe.analysis.compare.origins import Site
from trainprobe.store.folder import Folder
from trainprobe.store.steps.sharding import ShardedStep

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)(\..+)")


@dataclasses.dataclass
class Against:
    """What every rank of a step is read against."""

    folder: Folder
    wholes: Wholes
    mapping: Mapping
    is_alone: bool  # the reference has all of its job's samples


def read_rank(rank: int, folder: Folder, against: Against) -> RankReport:
    """Ranks are independent, so this can run anywhere."""
    reference, own = load_reference(against.folder, against.wholes), Model(ShardedStep(folder))
    report = RankReport(rank, names_in_reference(reference, own, against.mapping), notes=own.step.notes)
    for call in (call for inside in own.roots.values() for call in inside):
        if (path := report.mapping.bench_name(own.step.calls.module[call])) not in report.sites:
            report.sites[path] = Site.of(own.step, call)
    has_all = Parameters(reference, own, report).read_all()
    if not reference.is_model_cut:
        Activations(reference, own, report, is_stage=not has_all, is_alone=against.is_alone).read_all()
    report.is_complete, report.update_skipped = own.step.complete, own.step.update_skipped
    report.precision = Precision(reference.step, own.step)
    return report


@dataclasses.dataclass
class Extremes:
    """The least and the greatest of a number that each rank, or each pass, has."""

    low: tuple[float, int] | None = None
    high: tuple[float, int] | None = None
    total: float = 0.0
    count: int = 0

    def add(self, value: float, rank: int) -> None:
        point = value, rank
        self.low, self.high = min(self.low or point, point), max(self.high or point, point)
        self.total, self.count = self.total + value, self.count + 1

    def span(self) -> tuple[float, float]:
        return (self.low[0], self.high[0]) if self.low and self.high else (1.0, 1.0)

    def furthest_rank(self, usual: float) -> int:
        ends = [end for end in (self.low, self.high) if end]
        return max(ends, key=lambda end: abs(end[0] - usual), default=(0.0, 0))[1]


class Reports:
    """All ranks in one step. Its size follows the reference's, however many ranks there are."""

    def __init__(self, reference: Reference, *, has_all_ranks: bool) -> None:
        self.has_all_ranks = has_all_ranks
        self.ranks = self.first_rank = 0
        self._reference = reference
        self.boundaries: dict[Key, Boundary] = {}
        self.updates: dict[str, dict[Hashable, tuple[float, Update]]] = collections.defaultdict(dict)
        self.sites: dict[str, Site] = {}
        self.loss_site: Site | None = None
        self.losses: dict[Hashable, float] = {}
        self.pass_weights, self.gradient_factors = Extremes(), Extremes()
        self.stray: tuple[int, Site] | None = None
        self.unpaired_weights: dict[str, None] = {}
        self.notes: set[str] = set()
        self.mapping = Mapping()
        self.is_complete, self.update_skipped = True, False
        self.precision = Precision(reference.step, reference.step)

    def add(self, report: RankReport) -> None:
        self.first_rank, self.ranks = self.first_rank if self.ranks else report.rank, self.ranks + 1
        for key, order, reading in report.readings:
            if key not in self.boundaries:
                self.boundaries[key] = Boundary(order)
            self.boundaries[key].add(report.rank, reading)
        for name, update in report.updates.items():
            self._add_update(name, update)
        self.sites = report.sites | self.sites
        self.loss_site = self.loss_site or report.loss_site
        self.losses = report.losses | self.losses
        for weight in report.pass_weights:
            self.pass_weights.add(weight, report.rank)
        if report.gradient_factor is not None:
            self.gradient_factors.add(report.gradient_factor, report.rank)
        self.stray = self.stray or next(((report.rank, site) for site in report.strays), None)
        self.unpaired_weights |= dict.fromkeys(report.unpaired_weights)
        self.notes.update(report.notes)
        self.mapping.update(report.mapping)
        self.is_complete &= report.is_complete
        self.update_skipped |= report.update_skipped
        self.precision = max(report.precision or self.precision, self.precision, key=lambda found: found.working)

    def _add_update(self, name: str, update: Update) -> None:
        """Of the ranks that hold the same elements, the one whose update is furthest off stands for all."""
        call, gap = self._reference.weights[name].update, 0.0
        if call >= 0 and update.samples:
            expected = samples_of_update(self._reference.step, call)["update"]
            gap = float(np.linalg.norm((update.samples["update"] - expected)[update.held]))
        key = update.args, update.held.tobytes()
        if key not in self.updates[name] or not gap <= 2 * self.updates[name][key][0]:
            self.updates[name][key] = gap, update


def names_in_reference(reference: Reference, own: Model, given: Mapping) -> Mapping:
    """What a rank's modules are called in the reference."""
    if not any(given.bench_name(name) in reference.weights for name in own.weights):
        return infer_mapping(reference.step, own.step, given)
    return Mapping(_renumbered(reference, own, given) | given.modules, given.weights)


def _renumbered(reference: Reference, own: Model, given: Mapping) -> dict[str, str]:
    """Megatron numbers each pipeline stage's layers from 0. Their weights tell which they are."""

    def fits(name: str, counterpart: str) -> bool:
        weights = reference.weights.get(counterpart), own.weights[name]
        reading = weights[0] and read(reference.step, [weights[0].tensor], own.step, [weights[1].tensor], {})
        return bool(reading and not reading.way.is_of_norms and reading.relative < th.GROSS)

    if len(own.weights) >= len(reference.weights):
        return {}
    numbers = sorted({int(match[2]) for name in reference.weights if (match := _NUMBERED.fullmatch(name))})
    paths: dict[str, str] = {}
    settled: set[str] = set()
    for name in own.weights:
        match, known = _NUMBERED.fullmatch(name), _NUMBERED.fullmatch(given.bench_name(name))
        if match and known and len(own.shape_of(name)) > 1 and match[1] + match[2] not in settled:
            found = next((n for n in [int(known[2]), *numbers] if fits(name, f"{known[1]}{n}{known[3]}")), None)
            if found is not None:
                settled.add(match[1] + match[2])
                paths |= {match[1] + match[2]: f"{known[1]}{found}"} if found != int(known[2]) else {}
    return paths
