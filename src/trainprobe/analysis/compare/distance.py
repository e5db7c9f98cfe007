"""How far apart two tensors are, from their fingerprints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import SKETCH, WIDTH
from trainprobe.numerics.onebit import FEW
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.step import Tensors


class Distance(NamedTuple):
    absolute: float  # the norm of the difference; infinite if there is no such thing
    relative: float
    doubt: float = 1.0  # the true distance may be this many times larger or smaller
    mismatch: str = ""  # "shape", "nan", "mask" or "integer": a difference in kind
    blur: float = 0.0  # what the fingerprints' own rounding can add to `absolute`
    norms_apart: float = 0.0  # the distance is at least this, whatever the sketches say

    @property
    def least(self) -> float:
        return max(self.absolute / self.doubt, self.norms_apart)

    @property
    def is_shared_by_rows(self) -> bool:
        """Or it lies in a few of them. Either way it does not average out."""
        return self.doubt > th.DOUBT_OF_LOW_RANK

    @property
    def is_noise(self) -> bool:
        return self.doubt == th.DOUBT_OF_NOISE

    @property
    def is_gross(self) -> bool:
        return bool(self.mismatch) or self.relative > th.GROSS


EQUAL = Distance(0.0, 0.0)


def distance(bench: Tensors, b: int, target: Tensors, t: int) -> Distance | None:
    """None if either tensor was not read."""
    if bench.role[b] is Role.UNREAD or target.role[t] is Role.UNREAD:
        return None
    size = bench.size[b]
    if size != target.size[t] or (size > SKETCH and bench.shape[b][-1] != target.shape[t][-1]):
        return Distance(math.inf, math.inf, mismatch="shape")
    if bench.nans[b] != target.nans[t]:
        return Distance(math.inf, math.inf, mismatch="nan")
    masked = bench.infs[b] + bench.extremes[b]
    moved = abs(bench.pattern[b] - target.pattern[t]) > th.MASK_MOVED * math.sqrt(masked + bench.nans[b])
    if masked != target.infs[t] + target.extremes[t] or moved:
        return Distance(math.inf, math.inf, mismatch="mask")
    exact = not (is_float(bench.dtype[b]) or is_float(target.dtype[t]))
    has_digests = exact and (size >= FEW or bench.salt == target.salt)
    if has_digests and bench.digest[b] == target.digest[t]:
        return EQUAL
    if bench.is_coded[b] or target.is_coded[t]:
        return _between_bits(bench.bits(b), target.bits(t), bench.shape[b], differ=has_digests)
    gap = between(bench.sketch[b], target.sketch[t], bench.shape[b], bench.norm[b] or target.norm[t])
    if exact or not gap.absolute:
        return gap._replace(mismatch="integer") if has_digests or gap.absolute else gap
    # A float32 sum of squares stalls as it grows, so a large tensor's norm is less exact than its sketch.
    apart = abs(bench.norm[b] - target.norm[t]) - gap.blur - th.NORM_ROUNDING * size * bench.norm[b]
    return gap._replace(norms_apart=min(apart, gap.absolute * gap.doubt))


def _between_bits(
    ours: NDArray[Any] | None, theirs: NDArray[Any] | None, shape: tuple[int, ...], *, differ: bool
) -> Distance | None:
    """The relative distance is the root of the share of elements that differ. Half of those have another bit."""
    size = math.prod(shape)
    apart = 0.0 if ours is None or theirs is None else between(ours, theirs, shape, 1.0).absolute
    if not differ and apart < th.OTHER_BIT:
        return None if ours is None or theirs is None else EQUAL
    count = min(size, max(1.0, 2 * apart**2))
    return Distance(math.sqrt(count), math.sqrt(count / size), mismatch="integer")


def distance_of_sums(bench: Tensors, ours: Sequence[int], target: Tensors, theirs: Sequence[int]) -> Distance | None:
    """A sketch is linear, so parts can be added up though no run did so. None unless all are ordinary and alike."""
    parts = [(bench, n) for n in ours] + [(target, n) for n in theirs]
    if len({(side.size[n], side.shape[n][-1:]) for side, n in parts}) != 1 or any(
        side.role[n] is Role.UNREAD or side.nans[n] or side.infs[n] or side.extremes[n] for side, n in parts
    ):
        return None
    sums = bench.sketch[list(ours)].sum(0, np.float64), target.sketch[list(theirs)].sum(0, np.float64)
    return between(*sums, bench.shape[ours[0]], norm_of_sum(bench, ours))


def norm_of_sum(tensors: Tensors, parts: Sequence[int]) -> float:
    if len(parts) == 1:
        return float(tensors.norm[parts[0]])
    estimate = float(np.linalg.norm(tensors.sketch[list(parts)].sum(0, np.float64)))
    return estimate / WIDTH if tensors.size[parts[0]] > SKETCH else estimate


def between(ours: NDArray[Any], theirs: NDArray[Any], shape: tuple[int, ...], norm: float) -> Distance:
    with np.errstate(invalid="ignore"):
        difference = np.subtract(ours, theirs, dtype=np.float64)
    squares, size = float(difference @ difference), math.prod(shape)
    if not squares:
        return EQUAL
    if not math.isfinite(squares):  # values so large that a sketch overflowed
        same = np.array_equal(ours, theirs, equal_nan=True)
        return EQUAL if same else Distance(math.inf, math.inf, mismatch="mask")
    absolute, doubt, blur = math.sqrt(squares), 1.0, 0.0
    if size > SKETCH:
        absolute /= WIDTH
        doubt = _doubt(difference / math.sqrt(squares))
        # A sketch is two matrix products in float32, which each device sums in its own order.
        blur = th.SUM_ROUNDING * math.sqrt(shape[-1] + size / shape[-1]) * norm
    return Distance(absolute, absolute / (norm or 1.0), doubt, "", blur)


def _doubt(unit_difference: np.ndarray) -> float:
    """Noise gives 64 independent samples of the distance; an error in one row or column gives only 8.

    The two are told apart by the effective rank of the difference: near 3.8 for noise, 1 for one row.
    """
    matrix = unit_difference.reshape(WIDTH, WIDTH)
    gram = (matrix @ matrix.T).reshape(-1)
    rank = 1 / float(gram @ gram)
    return th.DOUBT_OF_NOISE + 0.8 * min(1.0, max(0.0, (th.RANK_OF_NOISE - rank) / 1.8))
