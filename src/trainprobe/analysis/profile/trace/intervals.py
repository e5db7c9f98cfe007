"""Intervals of time, millions at once: sets of moments, and which event lies inside which. Times are nanoseconds."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_FOREVER = 2**62


class Intervals:
    """A set of moments, as sorted intervals that do not touch."""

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


def enclosing(track: Array, start: Array, duration: Array) -> Array:
    """For each event, the latest one on its track that began no later and has not ended; or -1."""
    order = _in_order(track, start, duration)
    track, start = track[order], start[order]
    end = start + duration[order]
    around = np.arange(-1, len(order) - 1, dtype=np.int32)
    around[1:][track[1:] != track[:-1]] = -1
    open_rows = np.flatnonzero(around >= 0).astype(np.int32)
    while len(open_rows):
        # Whatever a finished candidate has passed over is finished too, so the steps double.
        open_rows = open_rows[end[around[open_rows]] <= start[open_rows]]
        around[open_rows] = around[around[open_rows]]
        open_rows = open_rows[around[open_rows] >= 0]
    result = np.empty_like(around)
    result[order] = np.append(order, np.int32(-1))[around]
    return result


def covered_until(track: Array, start: Array, duration: Array) -> Array:
    """For each event, the moment from which no earlier one on its track is under way. That may be its start."""
    above = enclosing(track, start, duration)
    until = np.where(above >= 0, (start + duration)[above], start)
    while len(rows := np.flatnonzero(above >= 0)):  # each round doubles the reach
        until[rows] = np.maximum(until[rows], until[above[rows]])
        above[rows] = above[above[rows]]
    return until


def _in_order(track: Array, start: Array, duration: Array) -> Array:
    """By track and start, and the longer first. Traces are nearly sorted, and few events begin together."""
    order = np.argsort(start, kind="stable").astype(np.int32)
    order = order[np.argsort(track[order].astype(np.min_scalar_type(track.max(initial=0))), kind="stable")]
    is_tie = np.diff(start[order]) == 0
    tied = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie)) if len(order) else order
    rows = order[tied]
    order[tied] = rows[np.lexsort((-duration[rows], start[rows], track[rows]))]
    return order


def nearest(parent: Array, rows: Array) -> Array:
    """For each event, itself or its closest ancestor among the rows; or -1."""
    if not len(rows):
        return np.full(len(parent), -1, np.int32)
    found = np.append(parent, np.int32(-1))
    found[rows] = rows
    for _ in range(32):  # each round doubles the reach
        further = found.take(found)
        if np.array_equal(further, found):
            break
        found = further
    return found[:-1]


def around(parent: Array, rows: Array, is_wanted: Array) -> Array:
    """For each of the rows, its closest wanted ancestor; or -1. For few rows this is quicker than `nearest`."""
    found = parent[rows]
    open_places = np.flatnonzero(found >= 0)
    while len(open_places):
        open_places = open_places[~is_wanted[found[open_places]]]
        found[open_places] = parent[found[open_places]]
        open_places = open_places[found[open_places] >= 0]
    return np.asarray(found)


def outermost(parent: Array, rows: Array) -> Array:
    """For each event, itself or its furthest ancestor among the rows; or -1."""
    return nearest(parent, rows[lookup(nearest(parent, rows), parent[rows], -1) < 0])


def ancestors(parent: Array, rows: Array) -> Array:
    """Whether each event has one of the rows inside it."""
    is_found = np.zeros(len(parent), bool)
    while len(rows):
        rows = parent[rows]
        # Repeats are harmless and mostly neighbours, and np.unique would take longer than all the rest.
        rows = rows[(rows >= 0) & ~is_found[rows] & (np.diff(rows, prepend=-1) != 0)]
        is_found[rows] = True
    return is_found


def lookup(column: Array, rows: Array, otherwise: int) -> Array:
    """The column at each row, and `otherwise` for -1."""
    if not len(column):
        return np.full(len(rows), otherwise, column.dtype)
    values = column.take(rows)
    values[rows < 0] = otherwise
    return np.asarray(values)


def largest_of_each(group: Array, amounts: Array) -> Array:
    """For each group that occurs, in their order: the place of its largest amount. Neither is negative."""
    most = np.zeros(group.max(initial=-1) + 1, amounts.dtype)
    np.maximum.at(most, group, amounts)
    places = np.flatnonzero(amounts == most[group])
    return np.asarray(places[np.unique(group[places], return_index=True)[1]])


def match(keys: Array, rows: Array, wanted: Array) -> Array:
    """For each wanted key, the last of the rows that has it; or -1. `keys` are those of the rows."""
    order = np.argsort(keys, kind="stable")
    place = np.searchsorted(keys[order], wanted, "right") - 1
    is_found = (lookup(keys[order], place, -1) == wanted) & (wanted >= 0)
    return np.where(is_found, lookup(rows[order], place, -1), -1)
