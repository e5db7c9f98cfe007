"""Telling that one tensor is a constant multiple of another, which points at a scale, a count or a sign."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_REST = 0.25  # of the difference, once the factor is taken out
_CHUNK = 1 << 20


def factor_between(right: NDArray[Any], other: NDArray[Any]) -> float | None:
    """From the elements, or from any linear sketch of them. None unless it explains nearly all of the difference."""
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
    limit = (_REST if right.size >= 8 else 1e-3) ** 2 * min(difference, factor**2 * size)
    return float(factor) if math.isfinite(factor) and factor and difference and rest <= limit else None


def factor_text(factor: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{factor:.{min(9, 4 + max(0, -1 - math.floor(math.log10(abs(factor - 1) or 1))))}g}"
