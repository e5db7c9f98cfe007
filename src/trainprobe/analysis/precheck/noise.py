"""The error that correct arithmetic leaves in each element of a result, and a result's error in those terms.

An element's noise has three parts: its own rounding, a floor for the terms that it was made from, and the dtype's
least value. The floor is the tensor's typical magnitude, until `widen` shows that rounding the inputs moves the
element by more, as it does under cancellation.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from trainprobe.numerics import dtypes
from trainprobe.replay.calls import Array

_FLOAT32 = 4e-7  # accelerators' exp, log and division are off by a few units in the last place
_PER_TERM = 2.5e-8  # of a float32 sum taken in order
_CHUNK = 1 << 15
_SAMPLE = 1 << 14
# In units of noise. A perfectly rounded result has about 0.5, 2 and 0.
SPREAD_LIMIT, PEAK_LIMIT, GAIN_LIMIT = 2.0, 12.0, 3.0
_OVER_CPU = 3.0


def unit(dtype: str, terms: float = 1) -> float:
    """The relative noise of a sum of so many terms, which every correct kernel accumulates in float32."""
    return math.sqrt(max(dtypes.unit(dtype), _FLOAT32) ** 2 + terms * _PER_TERM**2)


@dataclasses.dataclass(frozen=True)
class Errors:
    """The first three are fractions of their limits."""

    spread: float = 0.0  # the root mean square
    peak: float = 0.0  # the worst element
    gain: float = 0.0  # a common factor, which shows long before the spread does
    broken: int = 0  # elements that are NaN or infinite and should not be, or the reverse
    relative: float = 0.0  # the error's norm over the result's
    worst: int = 0  # a flat index

    def score(self, cpu: Errors | None = None) -> float:
        """Over 1 is wrong. What the CPU's own kernel does in that dtype raises each limit."""
        cpu = cpu or Errors()
        if self.broken and not cpu.broken:
            return math.inf
        pairs = (self.spread, cpu.spread), (self.peak, cpu.peak), (self.gain, cpu.gain)
        return max(own / max(1.0, _OVER_CPU * other) for own, other in pairs)


class Noise:
    def __init__(self, exact: Array, dtype: str, working: str, terms: float, *, is_product: bool) -> None:
        """`dtype` is the result's, `working` the narrowest that the call touched."""
        self.exact = exact.reshape(-1, exact.shape[-1] if exact.ndim else 1)
        self.unit = unit(working, terms)
        self._largest = dtypes.largest(dtype)
        self._least = max(dtypes.least_kept(dtype), dtypes.least_kept(working))
        self._is_product = is_product
        self._moved: Array | None = None
        self._trials = 0

    def widen(self, shaken: Array) -> None:
        """`shaken` is the exact result for inputs that are each off by one `unit` of the working dtype."""
        moved = np.square(shaken.reshape(self.exact.shape) - self.exact)
        moved[~np.isfinite(moved)] = 0
        self._moved = moved if self._moved is None else np.add(self._moved, moved, out=moved)
        self._trials += 1

    @functools.cached_property
    def _typical(self) -> float:
        flat = self.exact.reshape(-1)
        for values in (flat[:: len(flat) // _SAMPLE | 1], flat):
            sizes = np.abs(values[values != 0].astype(np.float64))
            if len(sizes := np.sort(sizes[sizes < 0.5 * self._largest])):
                # The upper quartile, unless that is a mask's large constant.
                return float(min(sizes[len(sizes) * 3 // 4], 30 * sizes[len(sizes) // 4]))
        return 0.0

    @functools.cached_property
    def _marginals(self) -> tuple[Array, Array] | None:
        """The terms of a product's element are as large as its row and its column are, even where they cancel."""
        if not self._is_product or min(self.exact.shape) < 2:
            return None
        exact = self.exact.astype(np.float64, copy=False)
        rows, columns = np.einsum("ij,ij->i", exact, exact), np.einsum("ij,ij->j", exact, exact)
        total = float(rows.sum())
        return (rows / total, columns) if 0 < total < 1e60 else None

    def _pieces(self) -> Iterator[tuple[int, slice, slice]]:
        """Small enough to stay in the cache. Each comes with its first flat index."""
        rows, columns = self.exact.shape
        count = max(1, _CHUNK // columns)
        for row in range(0, rows, count):
            for column in range(0, columns, _CHUNK):
                yield row * columns + column, slice(row, row + count), slice(column, column + _CHUNK)

    def _variance(self, exact: Array, rows: slice, columns: slice) -> Array:
        """In units of `unit` squared."""
        floor: Array | float = self._typical**2 + (self._least / self.unit) ** 2
        if self._marginals is not None:
            floor = np.maximum(np.outer(self._marginals[0][rows], self._marginals[1][columns]), floor)
        if self._moved is not None:
            floor = np.maximum(self._moved[rows, columns] / (self._trials * self.unit**2), floor)
        variance: Array = exact * exact
        variance += floor
        return variance

    def deviations(self) -> Array:
        whole = slice(None)
        return np.sqrt(self._variance(self.exact.astype(np.float64), whole, whole)) * self.unit

    def errors(self, result: Array) -> Errors:
        result = result.reshape(self.exact.shape)
        squares = peak = along = weight = error_norm = norm = 0.0
        count = broken = worst = 0
        for start, rows, columns in self._pieces():
            exact = self.exact[rows, columns].astype(np.float64, copy=False)
            error = result[rows, columns] - exact
            piece_norm = np.vdot(error, error)
            if not math.isfinite(piece_norm):
                exact, error, wrong = self._finite_part(exact, result[rows, columns])
                worst = start + int(wrong.argmax()) if wrong.any() and not broken else worst
                broken += int(wrong.sum())
                piece_norm = np.vdot(error, error)
            error_norm += piece_norm
            norm += np.vdot(exact, exact)
            count += int(np.count_nonzero(exact != 0))  # a sparse gradient's zeros must not dilute its error
            scaled = np.reciprocal(self._variance(exact, rows, columns))
            weight += np.vdot(scaled * exact, exact)
            scaled *= error
            along += np.vdot(scaled, exact)
            scaled *= error
            squares += scaled.sum()
            if scaled.max() > peak:
                peak, worst = scaled.max(), worst if broken else start + int(scaled.argmax())
        count = max(count, 1)
        return Errors(
            math.sqrt(squares / count) / self.unit / (SPREAD_LIMIT + 4 / math.sqrt(count)),
            math.sqrt(peak) / self.unit / PEAK_LIMIT,
            abs(float(along / weight)) / self.unit / (GAIN_LIMIT + 5 / math.sqrt(weight)) if weight > 0 else 0.0,
            broken,
            math.sqrt(error_norm / norm) if norm > 0 else math.inf if error_norm else 0.0,
            worst,
        )

    def _finite_part(self, exact: Array, result: Array) -> tuple[Array, Array, Array]:
        """Where the exact result is NaN anything passes, and an infinity passes where the dtype ends."""
        is_finite = np.isfinite(exact) & np.isfinite(result)
        edge = self._largest * (1 - 4 * self.unit)
        overflows = (np.abs(exact) >= edge) & (np.abs(result * np.float64(1)) >= edge) & ((exact > 0) == (result > 0))
        wrong = ~(is_finite | overflows | np.isnan(exact) | (np.isinf(exact) & np.isnan(result)))
        exact = np.where(is_finite, exact, 0)
        return exact, np.where(is_finite, result, 0) - exact, wrong
