"""Laying one of a rank's tensors beside the part of the reference's tensor that it stands for.

A window is a place at which a shard may lie in the whole tensor, given as cells of the whole's marginal.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.distance import distance
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import SKETCH, WIDTH
from trainprobe.numerics.marginals import added_up, stretch
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.sharding import ShardedStep

Indices = NDArray[np.int64]
Vector = NDArray[np.float64]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    cells: Indices  # a row for each window
    by: int  # how many rows or columns make a cell
    blocks: frozenset[int] = frozenset()  # the windows that are one block


@dataclasses.dataclass(frozen=True)
class _Cut:
    """Along one axis: a run of `length` indices from each of `starts`."""

    starts: Sequence[int]
    length: int

    def at(self, positions: Indices) -> Indices:
        starts: Indices = np.asarray(self.starts)[positions // self.length]
        return starts + positions % self.length


def _cuts(whole: int, own: int, *, blocks_only: bool) -> list[_Cut]:
    # Uneven shards are of one size from the start, or from the end.
    starts = sorted({*range(0, whole - own + 1, own), *range(whole - own, -1, -own)})
    cuts = [_Cut([start], own) for start in starts]
    if blocks_only or whole % own or whole == own:
        return cuts
    shards = whole // own
    # A block of each segment: a fused weight's parts, the sequences of a flattened batch, a strided sampler.
    for segments in sorted({n for n in (*range(2, th.MAX_SEGMENTS + 1), own) if n > 1 and own % n == 0}):
        length = own // segments
        cuts += [_Cut(range(shard * length, whole, whole // segments), length) for shard in range(shards)]
    if own % 2 == 0:  # context parallelism evens out a causal mask's work with a block from each end
        cuts += [_Cut([shard * own // 2, whole - (shard + 1) * own // 2], own // 2) for shard in range(shards)]
    return cuts


def _ends(length: int, by: int) -> Indices:
    """The first and the last position of each cell."""
    firsts = np.arange(0, length, by)
    return np.stack([firsts, np.minimum(firsts + by, length) - 1])


def _aligned(ends: Indices, found: Indices, by: int, total: int) -> bool:
    """Whether each of the shard's cells is one of the whole's."""
    is_run = found[1] - found[0] == ends[1] - ends[0]
    return bool(np.all(is_run & (found[0] % by == 0) & (found[1] == np.minimum(found[0] + by, total) - 1)))


@functools.lru_cache(maxsize=512)
def windows(whole: tuple[int, ...], own: tuple[int, ...], start: tuple[int, ...] | None = None) -> Windows | None:
    """The shapes are those of the leading axes, or of the last. With `start`, there is only that block.

    None if no cut keeps the whole's cells intact.
    """
    if len(whole) != len(own):
        whole, own = (math.prod(whole),), (math.prod(own),)
    if not all(0 < part <= length for part, length in zip(own, whole, strict=True)):
        return None
    for blocks_only in (False, True):
        choices = [_cuts(length, part, blocks_only=blocks_only) for part, length in zip(own, whole, strict=True)]
        if start is not None:
            choices = [[_Cut([first], part)] for first, part in zip(start, own, strict=True)]
        if math.prod(map(len, choices)) <= th.MAX_WINDOWS:
            break
    else:
        return None
    total = math.prod(whole)
    by = stretch(total)
    ends = _ends(math.prod(own), by)
    positions = np.unravel_index(ends, own)
    found: dict[bytes, Indices] = {}
    blocks = set()
    for cuts in itertools.product(*choices):
        rows = np.ravel_multi_index([cut.at(part) for cut, part in zip(cuts, positions, strict=True)], whole)
        if _aligned(ends, rows, by, total) and (key := (rows[0] // by).tobytes()) not in found:
            if all(len(cut.starts) == 1 for cut in cuts):
                blocks.add(len(found))
            found[key] = rows[0] // by
    return Windows(np.stack(list(found.values())), by, frozenset(blocks)) if found else None


def _fusions(segments: tuple[int, ...]) -> Iterable[Indices]:
    """Each way to fuse them: for each fused row, its place among the segments laid end to end.

    Megatron's QKV holds each group's queries, keys and values in turn.
    """
    starts, common = np.cumsum([0, *segments]), math.gcd(*segments)
    orders = itertools.permutations(range(len(segments))) if len(segments) <= 3 else [tuple(range(len(segments)))]
    for order, groups in itertools.product(orders, (n for n in range(1, min(common, 256) + 1) if common % n == 0)):
        yield np.hstack([np.arange(starts[n], starts[n + 1]).reshape(groups, -1) for n in order]).reshape(-1)


def _of_rows(candidates: Iterable[Indices], length: int, total: int) -> Windows | None:
    by = stretch(total)
    ends = _ends(length, by)
    found = {
        rows[ends[0]].tobytes(): rows[ends[0]] // by for rows in candidates if _aligned(ends, rows[ends], by, total)
    }
    return Windows(np.stack(list(found.values())), by) if found else None


@functools.lru_cache(maxsize=64)
def fused_windows(segments: tuple[int, ...], own: int) -> Windows | None:
    """Where a shard of a fused weight may lie among its segments, laid end to end."""
    total = sum(segments)
    if total % own or any(segment % stretch(total) for segment in segments):
        return None
    return _of_rows((shard for fused in _fusions(segments) for shard in fused.reshape(-1, own)), own, total)


@functools.lru_cache(maxsize=64)
def segment_windows(shards: tuple[int, ...], which: int, total: int) -> Windows | None:
    """Where a shard of one segment may lie in the fused weight. `shards` has the lengths of all this rank's."""
    if total % sum(shards):
        return None
    segments = tuple(length * (total // sum(shards)) for length in shards)
    own = slice(sum(segments[:which]), sum(segments[: which + 1]))
    candidates = (rows for fused in _fusions(segments) for rows in fused.argsort()[own].reshape(-1, shards[which]))
    return _of_rows(candidates, shards[which], total)


Memory = dict[Windows, int]  # the window that a rank has been seen to hold, for each kind of cut


class Way(enum.Enum):
    """What is compared. The first three measure a rank's own error; the others need all ranks."""

    SKETCH = enum.auto()
    ROWS = enum.auto()
    COLUMNS = enum.auto()
    PLACED = enum.auto()  # sketches in the whole's indices, which add up to the whole's
    ROW_NORMS = enum.auto()  # squared, so that they add up
    NORM = enum.auto()

    @property
    def is_of_norms(self) -> bool:
        return self in (Way.ROW_NORMS, Way.NORM)


@dataclasses.dataclass(slots=True)
class Reading:
    """The distance between `values` and `reference` estimates that between the tensors."""

    way: Way
    values: Vector
    reference: Vector
    place: Hashable = None  # equal for replicas, and for the terms of a sum
    covers: Indices | None = None  # the cells that it accounts for; None for all
    cells: int = 1
    share: float = 1.0  # of its place's elements
    by: int = 1
    is_sure: bool = True  # no other window fits as well
    mismatch: str = ""
    is_term: bool = False  # it is known to be one term of a sum over ranks

    @property
    def relative(self) -> float:
        if self.mismatch:
            return math.inf
        return length(self.values - self.reference) / (length(self.reference) or length(self.values) or 1.0)

    def factor(self) -> float | None:
        """The number by which it is a multiple of the reference, if it plainly is one."""
        size = float(self.reference @ self.reference)
        if self.way not in (Way.SKETCH, Way.ROWS, Way.COLUMNS) or len(self.values) < 2 or not size or self.mismatch:
            return None
        factor = float(self.values @ self.reference) / size
        limit = th.SAME_FACTOR if len(self.values) >= th.FEW_SAMPLES else th.FACTOR_REST_OF_FEW
        return factor if length(self.values - factor * self.reference) < limit * length(self.values) else None

    def divide(self, factor: float) -> None:
        self.values = self.values / (factor**2 if self.way.is_of_norms else factor)


def length(vector: Vector) -> float:
    return math.sqrt(vector @ vector)


def sketch_of(step: ShardedStep, tensors: Sequence[int], size: int) -> Vector:
    """Of the sum of the tensors, and scaled so that its length estimates their norm."""
    total: Vector = functools.reduce(np.add, (step.tensors.sketch[tensor].astype(np.float64) for tensor in tensors))
    return total / WIDTH if size > SKETCH else total[:size]


def marginal_of(step: ShardedStep, tensors: Sequence[int], way: Way, by: int) -> Vector | None:
    """Of the sum of the tensors, in cells of `by` rows or columns."""
    found = [marginals for tensor in tensors if (marginals := step.marginals(tensor)) is not None]
    if len(found) < len(tensors) or (way is Way.ROW_NORMS and len(found) > 1):
        return None
    width = step.tensors.shape[tensors[0]][-1]
    own = stretch(width if way is Way.COLUMNS else step.tensors.size[tensors[0]] // width)
    parts = [{Way.ROWS: m.rows, Way.COLUMNS: m.columns, Way.ROW_NORMS: m.row_norms}[way] for m in found]
    total: Any = functools.reduce(np.add, (part.astype(np.float64) for part in parts))
    if np.isnan(total).any():  # its rows would have named the tokens
        return None
    return added_up(total**2 if way is Way.ROW_NORMS else total, by // own)  # type: ignore[return-value]


def in_window(way: Way, found: Windows, values: Vector, whole: Vector, memory: Memory, *, is_gradient: bool) -> Reading:
    """At the window that was remembered, unless another clearly fits better.

    A gradient may be scaled, or only one term of a sum, so it stays where its tensor was.
    """
    index, ties = memory.get(found, 0 if len(found.cells) == 1 else None), None
    gap = math.inf if index is None else length(values - whole[found.cells[index]])
    if index is None or not (is_gradient or gap < th.WINDOW_FITS * length(values)):
        candidates = whole[found.cells]
        if is_gradient and len(values) > 2:
            norms = np.linalg.norm(candidates, axis=1, keepdims=True)
            candidates = candidates * (length(values) / np.maximum(norms, 1e-300))
        gaps = np.linalg.norm(candidates - values, axis=1)
        best = int(gaps.argmin())
        if index is None or th.WINDOW_STANDS_OUT * gaps[best] < gap:
            index = best
            ties = np.flatnonzero(gaps <= th.WINDOW_STANDS_OUT * gaps[best] + th.EXACT_READING * length(values))
            if len(ties) == 1 and gaps[best] < th.GROSS * length(values):
                memory[found] = best
    cells, is_sure = found.cells[index], ties is None or len(ties) == 1
    covers = cells if is_sure else np.unique(found.cells[ties])
    return Reading(way, values, whole[cells], cells.tobytes(), covers, len(whole), 1.0, found.by, is_sure)


def cut_of(whole: Shape, own: Shape, start: Shape | None = None) -> tuple[Way, Windows | None]:
    """The marginal in which a shard of this shape shows, and where it may lie in it."""
    if not (whole and own) or own[-1] > whole[-1] or (len(own) > 1) != (len(whole) > 1):
        return Way.NORM, None
    is_cut_by_columns = own[-1] < whole[-1] and own[:-1] == whole[:-1]
    if is_cut_by_columns and (found := windows(whole[-1:], own[-1:], start and start[-1:])):
        return Way.COLUMNS, found
    found = windows(whole[:-1], own[:-1], start and start[:-1]) if len(own) > 1 else None
    return (Way.ROWS if own[-1] == whole[-1] else Way.ROW_NORMS, found) if found else (Way.NORM, None)


def read(
    reference: ShardedStep,
    ours: Sequence[int],
    step: ShardedStep,
    theirs: Sequence[int],
    memory: Memory,
    *,
    is_gradient: bool = False,
    start: Shape | None = None,
) -> Reading | None:
    """Several tensors stand for their sum. None if nothing about them can be compared.

    Without `start`, the shard is searched for.
    """
    whole, own, b, t = reference.tensors, step.tensors, ours[0], theirs[0]
    is_unread = any(whole.role[n] is Role.UNREAD for n in ours) or any(own.role[n] is Role.UNREAD for n in theirs)
    is_mixed = len({whole.shape[n] for n in ours}) > 1 or len({own.shape[n] for n in theirs}) > 1
    is_other_type = is_float(whole.dtype[b]) != is_float(own.dtype[t])
    if is_unread or is_mixed or is_other_type or not 0 < own.size[t] <= whole.size[b]:
        return None
    if any(own.nans[n] or (is_gradient and own.infs[n]) for n in theirs) and not (whole.nans[b] or whole.infs[b]):
        return Reading(Way.SKETCH, np.zeros(1), np.zeros(1), "nan", mismatch="nan")
    gap = distance(whole, b, own, t)
    if whole.is_coded[b] != own.is_coded[t] and not (whole.use_bits(b) and own.use_bits(t)):
        if gap is None or gap.mismatch == "shape":
            return None
        return Reading(Way.SKETCH, np.ones(1), np.ones(1), mismatch=gap.mismatch)
    if gap is not None and gap.mismatch != "shape":
        values, expected = sketch_of(step, theirs, own.size[t]), sketch_of(reference, ours, own.size[t])
        return Reading(Way.SKETCH, values, expected, mismatch=gap.mismatch) if np.isfinite(values).all() else None
    way, found = cut_of(whole.shape[b], own.shape[t], start)
    if found and (way is not Way.ROW_NORMS or found in memory or len(found.cells) == 1):
        part, marginal = marginal_of(step, theirs, way, found.by), marginal_of(reference, ours, way, found.by)
        if part is not None and marginal is not None:
            reading = in_window(way, found, part, marginal, memory, is_gradient=is_gradient or way.is_of_norms)
            if way is Way.ROW_NORMS:
                reading.share = own.shape[t][-1] / whole.shape[b][-1]
            return reading
    if len(ours) > 1 or len(theirs) > 1:
        return None
    squares = np.square([[own.norm[t]], [whole.norm[b]]], dtype=np.float64)
    return Reading(Way.NORM, squares[0], squares[1], share=own.size[t] / whole.size[b])
