"""How two arrays differ, element by element: by how much, where, and by which constant factor."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.formats.checkpoints.stored import Array
from trainprobe.numerics.dtypes import facts, is_float, unit

_CHUNK = 1 << 20
_STATISTICS_CHUNK = 1 << 22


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
