"""A trace laid out for drawing: lanes in which events follow each other, so that any window is a few searches away."""

from __future__ import annotations

import contextlib
import functools
import heapq
import pathlib
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, Detail, Events, Kind
from trainprobe.analysis.profile.trace.intervals import Array, enclosing, lookup
from trainprobe.store.cache import keep, kept

MAX_DEPTH = 200  # what lies deeper shares the last lane
DRAWN = [kind for kind in Kind if kind not in (Kind.IGNORED, Kind.SAMPLE, Kind.ALLOCATION)]
_COPIED = ("start", "duration", "name", "kind", "phase", "step", "module", "site", "detail")


class Track(msgspec.Struct):
    title: str
    is_device: bool
    bounds: list[int]  # the first row of each lane, and the end of the last


class Legend(msgspec.Struct):
    tracks: list[Track]
    strings: list[str]
    details: list[Detail]


class Lanes:
    """Rows are sorted by track, lane and start. `around` and `link` are rows too, or -1.

    A kernel's link is its launch, and a launch's is one of its kernels.
    """

    def __init__(self, legend: Legend, columns: dict[str, Array]) -> None:
        self.legend, self.columns = legend, columns
        self.start, self.duration, self.name = columns["start"], columns["duration"], columns["name"]

    @functools.cached_property
    def _lanes(self) -> Array:
        """The first row, the track and the depth of each."""
        tracks = enumerate(self.legend.tracks)
        return np.array([(row, n, depth) for n, track in tracks for depth, row in enumerate(track.bounds[:-1])]).T

    def places(self, rows: Array) -> Array:
        """Their tracks, and their depths."""
        return np.asarray(self._lanes[1:, np.searchsorted(self._lanes[0], rows, "right") - 1])

    def extent(self) -> tuple[int, int]:
        firsts = self._lanes[0]
        lasts = np.append(firsts[1:], len(self.start)) - 1
        return int(self.start[firsts].min()), int((self.start[lasts] + self.duration[lasts]).max())

    def within(self, track: int, depth: int, start: int, end: int) -> tuple[int, int]:
        """The first row of a lane that reaches into the window, and the end of those that do."""
        first, stop = self.legend.tracks[track].bounds[depth : depth + 2]
        low, high = (first + np.searchsorted(self.start[first:stop], [start, end])).tolist()
        return low - (low > first and int(self.start[low - 1] + self.duration[low - 1]) > start), high

    def slices(self, track: int, depth: int, edges: Array) -> tuple[Array, Array]:
        """The first rows and the counts of what to draw. Events too narrow to see are one slice between two edges."""
        low, high = self.within(track, depth, int(edges[0]), int(edges[-1]))
        if high - low <= len(edges):
            return np.arange(low, high), np.ones(high - low, np.int64)
        cuts = low + np.searchsorted(self.start[low:high], edges)
        # Only the last one before an edge can be wider than the space between two.
        last = cuts[cuts > low] - 1
        wide = last[self.duration[last] >= edges[1] - edges[0]]
        cuts = np.sort(np.concatenate([[low], cuts, wide]))
        counts = np.diff(cuts)
        return cuts[:-1][counts > 0], counts[counts > 0]

    def totals(self, start: int, end: int) -> dict[tuple[str, bool], tuple[int, int, int]]:
        """By name, and whether on a device: the calls, their time in the window, and that without the calls inside."""
        found: dict[tuple[str, bool], tuple[int, int, int]] = {}
        strings = self.legend.strings
        for is_device in (False, True):
            sums = np.zeros((3, len(strings)))
            for number, track in enumerate(self.legend.tracks):
                for depth in range(len(track.bounds) - 1) if track.is_device == is_device else ():
                    rows = slice(*self.within(number, depth, start, end))
                    starts, names, around = self.start[rows], self.name[rows], self.columns["around"][rows]
                    times = (np.minimum(starts + self.duration[rows], end) - np.maximum(starts, start)).clip(min=0)
                    sums[0] += np.bincount(names, minlength=len(strings))
                    sums[1:] += np.bincount(names, times, len(strings))
                    sums[2] -= np.bincount(lookup(self.name, around, -1) + 1, times, len(strings) + 1)[1:]
            for name in np.flatnonzero(sums[0]).tolist():
                calls, time, own = sums[:, name].astype(np.int64).tolist()
                found[strings[name], is_device] = calls, time, max(own, 0)
        return found

    def search(self, text: str) -> Array:
        """The rows whose names hold the text, in either case."""
        wanted = text.casefold()
        return np.flatnonzero(np.array([wanted in name.casefold() for name in self.legend.strings]).take(self.name))


def track_title(events: Events, track: int, *, is_device: bool) -> str:
    process, thread = events.tracks[track]
    title = f"{'stream' if is_device and events.facts.device != 'cpu' else 'thread'} {thread}"
    return {"HCCL": "collectives", "CANN": f"runtime {thread}"}.get(process, title)


def _depths(around: Array) -> Array:
    depth, above = (around >= 0).astype(np.int32), around.copy()
    while len(rows := np.flatnonzero(above >= 0)):  # each round doubles the reach
        depth[rows] += depth[above[rows]]
        above[rows] = above[above[rows]]
    return depth


def _first_free_lanes(start: Array, end: Array) -> Array:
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


def lay_out(events: Events) -> Lanes:
    rows = events.rows(*DRAWN)
    track, start, duration = events.track[rows], events.start[rows], events.duration[rows]
    around = enclosing(track, start, duration)
    depth = _depths(around)
    on_host = np.bincount(track[~events.is_a(*DEVICE_WORK)[rows]], minlength=len(events.tracks))
    for stream in np.flatnonzero(on_host == 0).tolist():
        own = np.flatnonzero(track == stream)
        around[own], depth[own] = -1, _first_free_lanes(start[own], start[own] + duration[own]) if len(own) else 0
    lane = track.astype(np.int64) * MAX_DEPTH + depth.clip(max=MAX_DEPTH - 1)
    order = np.lexsort((duration, start, lane))
    rows, lane = rows[order], lane[order]
    new_row = np.full(len(events.kind), -1, np.int32)
    new_row[rows] = np.arange(len(rows))
    columns = {name: getattr(events, name)[rows] for name in _COPIED}
    columns["around"] = lookup(np.argsort(order).astype(np.int32), around[order], -1)
    link = columns["link"] = lookup(new_row, events.launch[rows], -1)
    launched = np.flatnonzero(link >= 0)
    link[link[launched]] = launched
    firsts = np.flatnonzero(np.diff(lane, prepend=-1))
    tracks: dict[int, Track] = {}
    for first, stop in zip(firsts.tolist(), [*firsts[1:].tolist(), len(rows)], strict=False):
        if (number := int(lane[first]) // MAX_DEPTH) not in tracks:
            is_device = not on_host[number]
            tracks[number] = Track(track_title(events, number, is_device=is_device), is_device, [first])
        tracks[number].bounds.append(stop)
    return Lanes(Legend(list(tracks.values()), events.strings, events.details), columns)


def load_lanes(source: Source) -> Lanes:
    """The cached ones are mapped, so only the pages of a window take memory."""
    path = cache.path_of(source, ".lanes")
    if content := kept(path):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, msgspec.MsgspecError):
            return _mapped(content)
    lanes = lay_out(cache.load_events(source))
    keep(path, lambda partial: _write(lanes, partial))
    return lanes


def _write(lanes: Lanes, path: pathlib.Path) -> None:
    columns = [cache.as_arrow(column) for column in lanes.columns.values()]
    metadata = {"legend": msgspec.json.encode(lanes.legend)}
    batch = pa.RecordBatch.from_arrays(columns, list(lanes.columns), metadata=metadata)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def _mapped(content: memoryview) -> Lanes:
    batch: Any = pa.ipc.open_file(pa.BufferReader(content)).get_batch(0)
    columns = {
        name: np.frombuffer(column.buffers()[1], str(column.type), len(column))
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }
    return Lanes(msgspec.json.decode(batch.schema.metadata[b"legend"], type=Legend), columns)
