"""Sets of moments, as sorted intervals that do not touch. All times are whole nanoseconds."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_FOREVER = 2**62


class Intervals:
    def __init__(self, starts: Array, ends: Array) -> None:
        self.starts, self.ends = starts, ends

    @classmethod
    def covering(cls, starts: Array, ends: Array, *, bridge: int = 0) -> Intervals:
        """The union of any intervals. Gaps up to `bridge` are closed."""
        is_real = ends > starts
        starts, ends = starts[is_real], ends[is_real]
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_break = starts[1:] > reach[:-1] + bridge
        return cls(starts[np.append(True, is_break)], reach[np.append(is_break, True)])

    @property
    def lengths(self) -> Array:
        return np.asarray(self.ends - self.starts)

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals.covering(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __and__(self, other: Intervals) -> Intervals:
        first = np.searchsorted(other.ends, self.starts, "right")
        counts = np.searchsorted(other.starts, self.ends, "left") - first
        mine = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(mine)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        return Intervals(
            np.maximum(self.starts[mine], other.starts[theirs]), np.minimum(self.ends[mine], other.ends[theirs])
        )

    def __sub__(self, other: Intervals) -> Intervals:
        if not len(other.starts):
            return self
        return self & Intervals(np.append(-_FOREVER, other.ends), np.append(other.starts, _FOREVER))

    def where(self, keep: Array) -> Intervals:
        return Intervals(self.starts[keep], self.ends[keep])

    def within(self, starts: Array, ends: Array) -> Array:
        """How much of the set lies in each of these intervals."""
        return np.asarray(self._before(ends) - self._before(starts))

    @functools.cached_property
    def _totals(self) -> Array:
        return np.append(0, np.cumsum(self.lengths))

    def _before(self, moments: Array) -> Array:
        begun = np.searchsorted(self.starts, moments, "right")
        if not len(self.starts):
            return np.zeros(len(moments), np.int64)
        unfinished = np.where(begun > 0, np.maximum(self.ends[begun - 1] - moments, 0), 0)
        return np.asarray(self._totals[begun] - unfinished)

    def holding(self, moments: Array) -> Array:
        """For each moment, the index of the interval that it lies in, or -1."""
        index = np.searchsorted(self.starts, moments, "right") - 1
        return np.where(np.append(self.ends, -_FOREVER)[index] > moments, index, -1)
