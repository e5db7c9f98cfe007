"""The places at which a shard may lie in a whole tensor, as cells of the whole's marginal."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.numerics.marginals import stretch

Indices = NDArray[np.int64]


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
