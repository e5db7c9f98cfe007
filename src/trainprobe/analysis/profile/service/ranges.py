"""The ranges of a profile that tell of requests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.profile.readers.ascend_database import open_database
from trainprobe.analysis.profile.service.names import PREFIXES, Meaning, meaning_of
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, Events, Kind
from trainprobe.analysis.profile.trace.intervals import Array


class Range(NamedTuple):
    start: int
    end: int
    meaning: Meaning


def ranges_of(events: Events) -> list[Range]:
    """Goes by the distinct names, so a trace without such ranges costs no pass over its events."""
    meanings = {
        number: meaning
        for number, name in enumerate(events.strings)
        if name.startswith(PREFIXES) and (meaning := meaning_of(name))
    }
    if not meanings:
        return []
    rows = events.rows(Kind.RANGE, Kind.MARK, Kind.OPERATOR)  # Ascend files ranges under operators
    rows = rows[np.isin(events.name[rows], list(meanings))]
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    found = [meanings[name] for name in events.name[rows].tolist()]
    starts, ends = events.start[rows], events.end(rows)
    is_batch = np.array([meaning.kind is not None for meaning in found], bool)
    for thread in np.unique(events.track[rows[is_batch]]).tolist():
        own = is_batch & (events.track[rows] == thread)
        starts[own], ends[own] = _on_device(events, thread, starts[own], ends[own])
    return list(map(Range, starts.tolist(), ends.tolist(), found))


def _on_device(events: Events, thread: int, starts: Array, ends: Array) -> tuple[Array, Array]:
    """The host runs ahead: a batch lasts until its last kernel ends, and the next cannot begin before."""
    work = events.rows(*DEVICE_WORK)
    work = work[events.parent[work] >= 0]
    work = work[events.track[events.parent[work]] == thread]
    launched = events.start[events.parent[work]]
    batch = np.searchsorted(starts, launched, "right") - 1
    is_inside = (batch >= 0) & (launched < ends[batch])
    done = np.zeros_like(ends)
    np.maximum.at(done, batch[is_inside], events.end(work[is_inside]))
    ends = np.maximum(ends, done)
    return np.clip(np.append(0, done[:-1]), starts, ends), ends


def mstx_ranges(database: str) -> Iterator[Range]:
    """The event table does not hold them."""
    with open_database(database) as tables:
        joined = "ON STRING_IDS.id = message ORDER BY startNs"
        for start, end, name in tables.select("startNs, endNs, value", "MSTX_EVENTS", "STRING_IDS", joined):
            if meaning := meaning_of(str(name)):
                yield Range(int(start), max(int(start), int(end or 0)), meaning)
