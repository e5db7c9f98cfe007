"""How far apart two whole tensors are, and how much of that their dtypes' rounding explains."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from trainprobe.formats.checkpoints.stored import Array
from trainprobe.numerics.dtypes import facts, is_float, unit

_CHUNK = 1 << 20


@dataclasses.dataclass
class Gap:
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


def measure(bench: Array, target: Array, dtypes: tuple[str, str]) -> Gap:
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
    return Gap(error / scale, excess_norm / scale, (norms[0], norms[1]), nans, infinities, int(counts[4]), rounding)
