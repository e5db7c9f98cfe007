"""The lane of each event on its track, such that the events of a lane follow each other."""

from __future__ import annotations

import heapq

import numpy as np

from trainprobe.analysis.profile.trace.intervals import Array, ancestors, lookup, nearest


def thread_lanes(track: Array, start: Array, end: Array, around: Array) -> Array:
    """A call lies below those that hold it.

    A call may outlast the one in which it began, as a step that ends inside a range does. It then takes a free lane,
    or a chain of such calls would go ever deeper. Only these calls and those around them are placed one by one.
    """
    outlasting = np.flatnonzero((around >= 0) & (end > end[around]))
    if not len(outlasting):
        return _depths(around)
    is_placed = ancestors(around, outlasting)
    is_placed[outlasting] = True
    rows = np.flatnonzero(is_placed)
    rows = rows[np.lexsort((-end[rows], start[rows], track[rows]))]
    own, deepest, last_track = [], [], -1
    ends: list[int] = []  # of each lane's latest call
    for number, begins, until in zip(track[rows].tolist(), start[rows].tolist(), end[rows].tolist(), strict=True):
        while ends and (ends[-1] <= begins or number != last_track):
            ends.pop()
        lane = above = len(ends)
        while above and ends[above - 1] < until:
            above -= 1
            lane = above if ends[above] <= begins else lane
        ends[lane : lane + 1], last_track = [until], number
        own.append(lane)
        deepest.append(len(ends) - 1)
    lanes = np.zeros(len(around), np.int32)
    lanes[rows] = deepest
    lanes = lookup(lanes, nearest(around, rows), 0) + _depths(np.where(is_placed, -1, around))
    lanes[rows] = own
    return lanes


def _depths(around: Array) -> Array:
    depth, above = (around >= 0).astype(np.int32), around.copy()
    while len(rows := np.flatnonzero(above >= 0)):  # each round doubles the reach
        depth[rows] += depth[above[rows]]
        above[rows] = above[above[rows]]
    return depth


def stream_lanes(start: Array, end: Array) -> Array:
    """For work that overlaps without nesting. Most overlaps nothing, and is not looked at."""
    order, lanes = np.argsort(start, kind="stable"), np.zeros(len(start), np.int32)
    is_late = np.append(False, start[order][1:] < np.maximum.accumulate(end[order])[:-1])
    rows = order[is_late | np.roll(is_late, -1)]
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for row, begins, ends in zip(rows.tolist(), start[rows].tolist(), end[rows].tolist(), strict=True):
        while busy and busy[0][0] <= begins:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes[row] = lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (ends, lane))
    return lanes
