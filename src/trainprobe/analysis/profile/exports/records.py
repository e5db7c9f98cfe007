"""Events one by one, for tools that people build themselves."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator

import numpy as np

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.readers.discovery import NotATrace, Source, find_sources
from trainprobe.analysis.profile.trace.events import PHASES, Events, Kind
from trainprobe.errors import TrainprobeError

KINDS = {
    "operator": (Kind.OPERATOR,),
    "kernel": (Kind.KERNEL,),
    "communication": (Kind.COLLECTIVE,),
    "memory": (Kind.COPY, Kind.ALLOCATION),
    "marker": (Kind.RANGE, Kind.MARK),
    "runtime": (Kind.RUNTIME, Kind.SYNC),
    "module": (Kind.MODULE,),
    "step": (Kind.STEP,),
}
_KIND_NAMES = {kind: name for name, kinds in KINDS.items() for kind in kinds}
_AT_ONCE = 50_000


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One event of a profile. What the trace does not tell is None.

    Attributes:
        kind: One of operator, kernel, communication, memory, marker, runtime, module and step.
        name, rank, step, phase, module: What it is called, and where in the training it happened.
        start_ns, duration_ns: Its start, since 1970 by the profiler's clock, and its duration.
        track: The thread or the stream.
        id, parent: Its number, and that of the record around it. A kernel's parent is the call that launched it.
        file, line: The place in the source code.
        op: The type of a collective, or of a kernel on Ascend.
        shapes, dtypes: Those of its inputs.
        bytes: The bytes that it moved or allocated. Freed bytes are negative.
    """

    kind: str
    name: str
    rank: int
    step: int | None
    start_ns: int
    duration_ns: int
    track: str
    id: int
    parent: int | None
    phase: str
    module: str | None
    file: str | None
    line: int | None
    op: str | None
    shapes: str | None
    dtypes: str | None
    bytes: int | None


def chosen_kinds(kinds: str | Iterable[str] | None) -> list[Kind]:
    """The kinds of event that the user's names in `kinds` stand for; all of them for None."""
    wanted = list(KINDS if kinds is None else [kinds] if isinstance(kinds, str) else kinds)
    if unknown := [name for name in wanted if name not in KINDS]:
        raise TrainprobeError(f"unknown kind of record {unknown[0]!r}; choose from {', '.join(KINDS)}")
    return [kind for name in wanted for kind in KINDS[name]]


def read_records(location: str | os.PathLike[str], kinds: list[Kind]) -> Iterator[Record]:
    """The records of these `kinds` in the profile at `location`, one trace after another."""
    sources = find_sources(location)  # not lazily, so that a wrong path fails where it is given
    return (record for events in each_table(sources) for record in records_of(events, kinds))


def each_table(sources: list[Source]) -> Iterator[Events]:
    refusals = []
    for source in sources:
        try:
            yield cache.load_events(source)
        except NotATrace as error:
            refusals.append(error)
    if len(refusals) == len(sources):
        raise refusals[0]


def records_of(events: Events, kinds: list[Kind]) -> Iterator[Record]:
    """The `events` of these `kinds`, in the order of their starts."""
    rows = events.rows(*kinds)
    rows = rows[np.lexsort((-events.duration[rows], events.start[rows]))]
    strings, rank = events.strings, events.facts.rank or 0
    tracks = [" ".join(track) for track in events.tracks]
    columns = "kind name step start duration track parent phase module site detail number".split()
    for first in range(0, len(rows), _AT_ONCE):
        part = rows[first : first + _AT_ONCE]
        for row, kind, name, step, start, duration, track, parent, phase, module, site, detail, number in zip(
            part.tolist(), *(getattr(events, column)[part].tolist() for column in columns), strict=True
        ):
            file, _, line = strings[site].rpartition(":")
            described = events.details[detail]
            yield Record(
                _KIND_NAMES[kind], strings[name], rank, None if step < 0 else step, start, duration, tracks[track],
                row, None if parent < 0 else parent, PHASES[phase], strings[module] or None, file or None,
                int(line) if line else None, described.op or None, described.shapes or None, described.dtypes or None,
                number if kind == Kind.ALLOCATION else described.size or None,
            )  # fmt: skip
