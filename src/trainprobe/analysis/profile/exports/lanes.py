"""A trace laid out for drawing: lanes in which events follow each other, so that any window is a few searches away."""

from __future__ import annotations

import contextlib
import functools
import pathlib
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.exports.packing import stream_lanes, thread_lanes
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, Detail, Events, Kind
from trainprobe.analysis.profile.trace.intervals import Array, covered_until, enclosing, largest_of_each, lookup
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


class Sum(NamedTuple):
    """The calls of one name in a window."""

    calls: int
    time: int  # a recursive call adds nothing to the one around it
    own: int  # in which no call that began later was under way on its thread
    longest: int  # its row


class Lanes:
    """Rows are sorted by track, lane and start. The column `around` holds rows too, or -1.

    So do a kernel's `caller`, `launch` and `unit`: the call that asked for it, the runtime's, and the script's.
    `alone` is the moment from which no call of the same name is around a row.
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

    def totals(self, start: int, end: int, *, is_device: bool) -> dict[str, Sum]:
        """By name. The own times of a thread's calls add up to the time in which it is in any call."""
        strings = self.legend.strings
        calls, times, own, inner = np.zeros((4, len(strings)))
        candidates = [np.zeros(0, np.int64)]
        for number, track in enumerate(self.legend.tracks):
            for depth in range(len(track.bounds) - 1) if track.is_device == is_device else ():
                rows = slice(*self.within(number, depth, start, end))
                names, durations = self.name[rows], self.duration[rows]
                starts, ends = self.start[rows].clip(start, end), (self.start[rows] + durations).clip(start, end)
                calls += np.bincount(names, minlength=len(strings))
                times += np.bincount(names, ends - self.columns["alone"][rows].clip(starts, ends), len(strings))
                own += np.bincount(names, ends - starts, len(strings))
                self._add_to_outer(inner, self.columns["around"][rows], starts, ends)
                candidates.append(rows.start + largest_of_each(names, durations))
        longest = np.concatenate(candidates)
        longest = longest[largest_of_each(self.name[longest], self.duration[longest])]
        names = self.name[longest]
        sums = np.array([calls, times, (own - inner).clip(min=0)], np.int64)[:, names].tolist()
        return dict(zip([strings[name] for name in names.tolist()], map(Sum, *sums, longest.tolist()), strict=True))

    def _add_to_outer(self, sums: Array, around: Array, starts: Array, ends: Array) -> None:
        """Adds each moment of these calls to the name of the call that is around them at that moment.

        A call can outlast the one in which it began: in a trace with Python stacks, a range begins in `__enter__`.
        """
        while (is_left := (around >= 0) & (starts < ends)).any():
            around, starts, ends = around[is_left], starts[is_left], ends[is_left]
            until = (self.start[around] + self.duration[around]).clip(starts, ends)
            sums += np.bincount(self.name[around], until - starts, len(sums))
            around, starts = self.columns["around"][around], until

    def callers(self, row: int) -> list[int]:
        """The calls that led to a kernel, from the script's operator to the runtime's launch."""
        caller, launch, unit = (int(self.columns[name][row]) for name in ("caller", "launch", "unit"))
        found = [launch] if launch != caller else []
        while caller >= 0 and unit >= 0 and self.start[caller] >= self.start[unit] and caller != unit:
            if caller == launch or self.columns["kind"][caller] == Kind.OPERATOR:
                found.append(caller)
            caller = int(self.columns["around"][caller])
        return [own for own in (unit if unit >= 0 else caller, *reversed(found)) if own >= 0]

    def launched(self, row: int) -> Array:
        """The kernels that a call on the host asked for, itself or through the calls inside it."""
        caller = self.columns["caller"]
        track, depth = self.places(np.array([row]))[:, 0].tolist()
        bounds = self.legend.tracks[track].bounds
        rows = np.flatnonzero((caller >= bounds[depth]) & (caller < bounds[-1]))
        after = self.start[caller[rows]] - self.start[row]
        is_inside = (caller[rows] == row) | ((after >= 0) & (after < self.duration[row]))
        return np.union1d(rows[is_inside], np.flatnonzero(self.columns["launch"] == row))

    def find(self, start: int, duration: int) -> int | None:
        rows = np.flatnonzero(self.start == start)
        return next(iter(rows[self.duration[rows] == duration].tolist()), None)

    def search(self, text: str) -> Array:
        """The rows whose names hold the text, in either case."""
        wanted = text.casefold()
        return np.flatnonzero(np.array([wanted in name.casefold() for name in self.legend.strings]).take(self.name))


def track_title(events: Events, track: int, *, is_device: bool) -> str:
    process, thread = events.tracks[track]
    title = f"{'stream' if is_device and events.facts.device != 'cpu' else 'thread'} {thread}"
    return {"HCCL": "collectives", "CANN": f"runtime {thread}"}.get(process, title)


def _joined_tracks(events: Events) -> Array:
    """Ascend files the runtime's calls under a process of their own. They belong inside their thread's operators."""
    with_operators = np.flatnonzero(np.bincount(events.track[events.rows(Kind.OPERATOR)])).tolist()
    threads = {("CANN", events.tracks[track][1]): track for track in with_operators}
    return np.array([threads.get(name, track) for track, name in enumerate(events.tracks)], np.int32)


def lay_out(events: Events) -> Lanes:
    rows = events.rows(*DRAWN)
    track, start, duration = _joined_tracks(events)[events.track[rows]], events.start[rows], events.duration[rows]
    around = enclosing(track, start, duration)
    on_host = np.bincount(track[~events.is_a(*DEVICE_WORK)[rows]], minlength=len(events.tracks))
    around[on_host[track] == 0] = -1
    depth = thread_lanes(track, start, start + duration, around)
    for stream in np.flatnonzero(on_host == 0).tolist():
        own = np.flatnonzero(track == stream)
        depth[own] = stream_lanes(start[own], start[own] + duration[own]) if len(own) else 0
    lane = track.astype(np.int64) * MAX_DEPTH + depth.clip(max=MAX_DEPTH - 1)
    order = np.lexsort((duration, start, lane))
    rows, lane, track, start, duration = (column[order] for column in (rows, lane, track, start, duration))
    new_row = np.full(len(events.kind), -1, np.int32)
    new_row[rows] = np.arange(len(rows))
    columns = {name: getattr(events, name)[rows] for name in _COPIED}
    columns["around"] = lookup(np.argsort(order).astype(np.int32), around[order], -1)
    of_name = track.astype(np.int64) * len(events.strings) + events.name[rows]
    columns["alone"] = np.where(on_host[track] > 0, covered_until(of_name, start, duration), start)
    is_work = events.is_a(*DEVICE_WORK)[rows]
    for name, others in (("caller", events.parent), ("launch", events.launch), ("unit", events.unit)):
        columns[name] = lookup(new_row, np.where(is_work & (others[rows] != rows), others[rows], -1), -1)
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
