"""What a rank reports of a step, and one of the reference's tensors with all ranks' readings of it folded in."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.sharded.readings import Reading, Vector, Way, length
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.origins import Site


class Side(enum.Enum):
    WEIGHT = "weight"
    INPUT = "input"
    OUTPUT = "output"
    OUTPUT_GRADIENT = "gradient of output"
    INPUT_GRADIENT = "gradient of input"
    WEIGHT_GRADIENT = "gradient of weight"


class Key(NamedTuple):
    tensors: tuple[int, ...]  # of the reference; several stand for their sum
    side: Side
    module: str
    name: str


@dataclasses.dataclass
class Measure:
    error: float  # the norm of the difference, over the whole tensor
    doubt: float  # the true error may be this many times smaller
    is_exact: bool  # false where only norms were compared, which shows less than the whole error
    ranks: list[int]  # those that hold the error
    is_sum: bool = False  # no rank has the tensor, but their sum is it
    sum_error: float = math.inf  # if replicas are added up instead
    factor: float | None = None  # it is this multiple of the reference
    spread: float = 0.0  # between replicas
    mismatch: str = ""
    is_incomplete: bool = False  # no rank holds some part of it
    worst_factor: float | None = None  # the same for the part that is furthest off, on its worst rank


class _Place:
    """The ranks that hold one part of the tensor."""

    def __init__(self, reading: Reading) -> None:
        self.first = self.worst = reading
        self.total: Vector = np.zeros_like(reading.values)
        self.count = 0
        self.shares = 0.0
        self.spread = 0.0
        self.errors: dict[int, float] = {}  # of the worst ranks

    def add(self, rank: int, reading: Reading) -> None:
        self.total = self.total + reading.values
        self.count += 1
        self.shares += reading.share
        apart = length(reading.values - self.first.values)
        self.spread = max(self.spread, apart)
        error = math.inf if reading.mismatch else length(reading.values - reading.reference)
        self.worst = reading if error > max(self.errors.values(), default=0.0) else self.worst
        self.errors[rank] = max(self.errors.get(rank, 0.0), apart if reading.way is Way.PLACED else error)
        if len(self.errors) > th.LISTED_RANKS:
            del self.errors[min(reversed(self.errors), key=self.errors.__getitem__)]


class Boundary:
    def __init__(self, order: int) -> None:
        self.order = order  # among the boundaries of one tensor, as a rank passes them
        self._places: dict[Way, dict[Hashable, _Place]] = {}
        self._covered: dict[tuple[Way, int], NDArray[np.bool_]] = {}
        self._mismatch = ""

    def add(self, rank: int, reading: Reading) -> None:
        places, key = self._places.setdefault(reading.way, {}), (reading.place, len(reading.values))
        if key not in places:
            places[key] = _Place(reading)
        places[key].add(rank, reading)
        covered = self._covered.setdefault((reading.way, reading.cells), np.zeros(reading.cells, bool))
        covered[slice(None) if reading.covers is None else reading.covers] = True
        self._mismatch = self._mismatch or reading.mismatch

    def measure(self, *, has_all_ranks: bool, may_be_sum: bool) -> Measure | None:
        """None if what the recorded ranks hold cannot be compared without the others."""
        measures = []
        for way, by_key in self._places.items():
            places = list(by_key.values())
            if way is Way.PLACED or way.is_of_norms:
                found = (_of_norms if way.is_of_norms else _of_placed)(places) if has_all_ranks else None
            else:
                found = _of_parts(places, may_be_sum)
                covered = max(float(cells.mean()) for (other, _), cells in self._covered.items() if other is way)
                found.error /= math.sqrt(covered)
                found.is_incomplete = covered < 1 and has_all_ranks and len(self._places) == 1
                if found.is_incomplete:  # so another part is held twice
                    found.ranks = sorted(max(places, key=lambda place: place.count).errors)[1:] or found.ranks
            measures += [found] if found else []
        if not measures:
            return None
        # A rank's own error names the rank, so it goes first unless the ranks' sum shows far more.
        worst = max(
            measures, key=lambda m: (m.is_incomplete, m.error * (1 if m.ranks else th.SUM_BEFORE_RANK), m.is_exact)
        )
        worst.is_exact = any(measure.is_exact for measure in measures)
        worst.mismatch = self._mismatch
        worst.ranks = worst.ranks or sorted({r for by in self._places.values() for p in by.values() for r in p.errors})
        return worst


def _standing_out(places: list[_Place]) -> list[int]:
    errors: dict[int, float] = {}
    for place in places:
        errors |= {rank: max(error, errors.get(rank, 0.0)) for rank, error in place.errors.items()}
    worst = max(errors.values())
    return sorted(rank for rank, error in errors.items() if error * th.STANDS_OUT >= worst)[: th.LISTED_RANKS]


def _of_parts(places: list[_Place], may_be_sum: bool) -> Measure:
    own = math.hypot(*(max(place.errors.values()) for place in places))
    summed = math.hypot(*(length(place.total - place.first.reference) for place in places))
    is_sum = (may_be_sum or places[0].first.is_term) and summed * th.STANDS_OUT < own < math.inf
    first = places[0].first
    joined = dataclasses.replace(
        first,
        values=np.concatenate([place.total / place.count for place in places]),
        reference=np.concatenate([place.first.reference for place in places]),
    )
    spread = 0.0 if is_sum or not all(p.first.is_sure for p in places) else max(place.spread for place in places)
    # Rows that share a cell may err alike, and then their errors add up faster than noise would.
    doubt = th.DOUBT_OF_PARTS * first.by**0.25
    measure = Measure(
        summed if is_sum else own, doubt, True, _standing_out(places), is_sum, summed, joined.factor(), spread
    )
    if not is_sum:
        measure.worst_factor = max(places, key=lambda place: max(place.errors.values())).worst.factor()
    return measure


def _of_placed(places: list[_Place]) -> Measure | None:
    if not math.isclose(sum(place.first.share for place in places), 1.0):
        return None
    first = places[0].first
    summed: Vector = np.sum([place.total for place in places], 0)
    total = summed if first.is_term else np.sum([place.first.values for place in places], 0)
    error, spread = length(total - first.reference), 0.0 if first.is_term else max(place.spread for place in places)
    factor = Reading(Way.SKETCH, total, first.reference).factor()
    ranks = _standing_out(places) if spread > th.STANDS_OUT * error else []
    return Measure(
        max(error, spread), th.DOUBT_OF_PARTS, True, ranks, False, length(summed - first.reference), factor, spread
    )


def _of_norms(places: list[_Place]) -> Measure | None:
    """The shares of a place add up to the number of its replicas."""
    if any(place.shares < 0.999 or abs(place.shares - round(place.shares)) > 1e-6 for place in places):
        return None
    gaps = (np.sqrt(place.total / round(place.shares)) - np.sqrt(place.first.reference) for place in places)
    return Measure(math.hypot(*map(length, gaps)), th.DOUBT_OF_PARTS, False, [])


@dataclasses.dataclass
class Update:
    rank: int
    site: Site
    args: str
    samples: dict[str, Vector]  # at the whole weight's positions; empty if the shard's are not known
    held: NDArray[np.bool_]


@dataclasses.dataclass
class RankReport:
    """What one rank tells of one step. It is all that travels from a worker."""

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
