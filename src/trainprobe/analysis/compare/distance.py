"""How far apart two tensors are: estimated from their fingerprints, or measured element by element."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.formats.checkpoints.stored import Array
from trainprobe.numerics.dtypes import facts, is_float, unit
from trainprobe.numerics.fingerprint import SKETCH, WIDTH
from trainprobe.numerics.onebit import FEW
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.step import Tensors

_CHUNK = 1 << 20
_STATISTICS_CHUNK = 1 << 22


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
    if gap.mismatch and (bench.is_from_accelerator or target.is_from_accelerator):
        gap = _between_sizes(bench, b, target, t)
    if bench.bit_digest[b] == target.bit_digest[t] != 0 and gap.relative < th.SAME_BITS:
        return EQUAL
    if bench.is_from_accelerator or target.is_from_accelerator:
        gap = gap._replace(blur=th.OTHER_SUMS * gap.blur)
    if exact or not gap.absolute:
        return gap._replace(mismatch="integer") if has_digests or gap.absolute else gap
    # A float32 sum of squares stalls as it grows, so a large tensor's norm is less exact than its sketch.
    apart = abs(bench.norm[b] - target.norm[t]) - gap.blur - th.NORM_ROUNDING * size * bench.norm[b]
    return gap._replace(norms_apart=min(apart, gap.absolute * gap.doubt))


def _between_sizes(bench: Tensors, b: int, target: Tensors, t: int) -> Distance:
    """For values near float32's limit. Which of a sketch's sums overflow depends on their order."""
    sizes = (bench.norm[b], target.norm[t])
    ours, theirs = sizes if math.isfinite(sum(sizes)) else (bench.absmax[b], target.absmax[t])
    relative = abs(ours - theirs) / (ours or theirs)
    if relative <= unit(bench.dtype[b]) + th.NORM_ROUNDING * bench.size[b] + th.SAME_BITS:
        return EQUAL
    return Distance(abs(ours - theirs), relative)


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


def element_statistics(bench: NDArray[Any] | None, target: NDArray[Any] | None) -> dict[str, Any] | None:
    """Cosine and errors over the elements that are finite in both; the place also counts the others."""
    if bench is None or target is None or bench.size != target.size or not bench.size:
        return None
    ours, theirs = bench.reshape(-1), target.reshape(-1)
    errors = np.empty(ours.size, np.float32)
    products = np.zeros(3)
    largest = largest_relative = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, ours.size, _STATISTICS_CHUNK):
            a, b = (values[start : start + _STATISTICS_CHUNK].astype(np.float64) for values in (ours, theirs))
            finite = np.isfinite(a) & np.isfinite(b)
            alike = (a == b) | (np.isnan(a) & np.isnan(b))
            a, b = np.where(finite, a, 0.0), np.where(finite, b, 0.0)
            gap = np.abs(a - b)
            errors[start : start + _STATISTICS_CHUNK] = np.where(finite | alike, gap, np.inf)
            products += a @ b, a @ a, b @ b
            largest = max(largest, float(gap.max()))
            largest_relative = max(largest_relative, float(np.where(a != 0, gap / np.abs(a), 0.0).max()))
    lengths = float(np.sqrt(products[1]) * np.sqrt(products[2]))
    worst = int(errors.argmax())
    wrong = ((errors >= th.WRONG_ELEMENT * errors[worst]) & (errors > 0)).reshape(target.shape)
    return {
        "cosine": float(products[0] / lengths) if lengths else float(products[1] == products[2]),
        "max_abs_error": largest,
        "max_rel_error": largest_relative,
        "worst_index": [int(index) for index in np.unravel_index(worst, target.shape)],
        "worst_values": [float(ours[worst]), float(theirs[worst])],
        "where": _where(wrong),
    }


def _where(wrong: NDArray[np.bool_]) -> str:
    """How many elements hold the error, and the smallest box around them."""
    count = int(np.count_nonzero(wrong))
    if not count:
        return "nowhere"
    box = []
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        first, stop = int(hit[0]), int(hit[-1]) + 1
        box.append(":" if stop - first == length else str(first) if stop - first == 1 else f"{first}:{stop}")
    place = "all over the tensor" if set(box) <= {":"} else f"within [{', '.join(box)}]"
    return f"{count:,} of {wrong.size:,} elements, {place}"


@dataclasses.dataclass
class ExactGap:
    error: float  # relative, over the elements that are finite in both
    excess: float  # the part of it past each element's rounding
    norms: tuple[float, float]
    nans: tuple[int, int]
    infinities: tuple[int, int]
    unlike: int  # elements that are not finite in one tensor, and something else in the other
    rounding: float  # the error that rounding gives; 0 for integers

    @property
    def is_equal(self) -> bool:
        return not (self.error or self.unlike)

    def exceeds(self, tolerance: float) -> bool:
        if not self.rounding:
            return not self.is_equal
        return bool(self.unlike) or self.excess > tolerance or self.error > tolerance + 2 * self.rounding


def as_real(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1) if np.iscomplexobj(values) else values


def measure(bench: Array, target: Array, dtypes: tuple[str, str]) -> ExactGap:
    """They have as many elements."""
    ours, theirs = bench.reshape(-1), target.reshape(-1)
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    spacing, smallest = np.max([(0.0, 0.0), *((facts(dtype).spacing, facts(dtype).least) for dtype in floats)], axis=0)
    squares, counts = np.zeros(4), np.zeros(5, int)
    with np.errstate(all="ignore"):
        for start in range(0, ours.size, _CHUNK):
            x, y = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
            a, b = x.astype(np.float64), y.astype(np.float64)
            if not (finite := np.isfinite(a) & np.isfinite(b)).all():
                unlike = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
                counts += [mask.sum() for mask in (np.isnan(a), np.isnan(b), np.isinf(a), np.isinf(b), unlike)]
                a, b = a[finite], b[finite]
            gap = np.abs(a - b) if floats else np.maximum(np.abs(a - b), x != y)  # float64 rounds large integers
            excess = np.maximum(gap - spacing * np.abs(a) - smallest, 0)
            squares += gap @ gap, excess @ excess, a @ a, b @ b
    error, excess_norm, *norms = np.sqrt(squares).tolist()
    scale = min(norms[0] or norms[1] or 1.0, 1e154)
    # Values near zero lose more digits than the dtype's share.
    rounding = max(map(unit, floats), default=0.0) + float(smallest) * math.sqrt(ours.size) / scale / 2
    nans, infinities = (int(counts[0]), int(counts[1])), (int(counts[2]), int(counts[3]))
    return ExactGap(
        error / scale, excess_norm / scale, (norms[0], norms[1]), nans, infinities, int(counts[4]), rounding
    )


def factor_between(right: NDArray[Any], other: NDArray[Any]) -> float | None:
    """The constant by which `other` is a multiple of `right`, which points at a scale, a count or a sign.

    From the elements, or from any linear sketch of them. None unless it explains nearly all of the difference.
    """
    right, other, sums = right.reshape(-1), other.reshape(-1), np.zeros(3)
    if not 1 < right.size == other.size:
        return None
    with np.errstate(all="ignore"):
        for start in range(0, right.size, _CHUNK):
            a, b = (values[start : start + _CHUNK].astype(np.float64) for values in (right, other))
            sums += a @ a, a @ (b - a), (b - a) @ (b - a)
        size, along, difference = sums
        factor, rest = 1 + along / size, difference - along**2 / size
    # A few elements are nearly in proportion by chance.
    limit = (th.FACTOR_REST if right.size >= th.FEW_SAMPLES else th.FACTOR_REST_OF_FEW) ** 2 * min(
        difference, factor**2 * size
    )
    return float(factor) if math.isfinite(factor) and factor and difference and rest <= limit else None


def factor_text(factor: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{factor:.{min(9, 4 + max(0, -1 - math.floor(math.log10(abs(factor - 1) or 1))))}g}"
