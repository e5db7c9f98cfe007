"""How far apart two tensors are, from their fingerprints."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from trainprobe.fingerprint import SKETCH, WIDTH
from trainprobe.rounding import is_float
from trainprobe.store.schema import Role
from trainprobe.store.step import Tensors

_DOUBT_OF_NOISE = 1.1
GROSS = 0.2  # a relative error past this is another value, not a perturbed one


class Distance(NamedTuple):
    absolute: float  # the norm of the difference; infinite if there is no such thing
    relative: float
    doubt: float = 1.0  # the true distance may be this many times larger or smaller
    mismatch: str = ""  # "shape", "nan", "mask" or "integer": a difference in kind

    @property
    def is_noise(self) -> bool:
        return self.doubt == _DOUBT_OF_NOISE

    @property
    def is_gross(self) -> bool:
        return bool(self.mismatch) or self.relative > GROSS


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
    moved = abs(bench.pattern[b] - target.pattern[t]) > 1e-3 * math.sqrt(masked + bench.nans[b])
    if masked != target.infs[t] + target.extremes[t] or moved:
        return Distance(math.inf, math.inf, mismatch="mask")
    exact = not (is_float(bench.dtype[b]) or is_float(target.dtype[t]))
    if exact and bench.digest[b] == target.digest[t]:
        return EQUAL
    with np.errstate(invalid="ignore"):
        difference = np.subtract(bench.sketch[b], target.sketch[t], dtype=np.float64)
    squares = float(difference @ difference)
    if not (squares or exact):
        return EQUAL
    if not math.isfinite(squares):  # values so large that a sketch overflowed
        same = np.array_equal(bench.sketch[b], target.sketch[t], equal_nan=True)
        return EQUAL if same else Distance(math.inf, math.inf, mismatch="mask")
    absolute, doubt = math.sqrt(squares), 1.0
    if size > SKETCH and squares:
        absolute /= WIDTH
        doubt = _doubt(difference / math.sqrt(squares))
    relative = absolute / (bench.norm[b] or target.norm[t] or 1.0)
    return Distance(absolute, relative, doubt, "integer" if exact else "")


def _doubt(unit_difference: np.ndarray) -> float:
    """Noise gives 64 independent samples of the distance; an error in one row or column gives only 8.

    The two are told apart by the effective rank of the difference: near 3.8 for noise, 1 for one row.
    """
    matrix = unit_difference.reshape(WIDTH, WIDTH)
    gram = (matrix @ matrix.T).reshape(-1)
    rank = 1 / float(gram @ gram)
    return _DOUBT_OF_NOISE + 0.8 * min(1.0, max(0.0, (2.8 - rank) / 1.8))
