"""trainprobe.records and trainprobe.subscribe"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator

from trainprobe.analysis.profile.exports.records import Record, chosen_kinds, read_records, records_of
from trainprobe.analysis.profile.readers.discovery import find_sources
from trainprobe.analysis.profile.readers.reading import read_source
from trainprobe.analysis.profile.trace.events import Kind
from trainprobe.api.collecting import Location, Selection, collecting
from trainprobe.collect import attach
from trainprobe.collect.settings import ProfileOptions, Settings
from trainprobe.common.spans import parse_spans
from trainprobe.errors import TrainprobeError

_subscribers: list[tuple[Callable[[Record], object], list[Kind]]] = []


def records(traces: Location, kinds: str | Iterable[str] | None = None) -> Iterator[Record]:
    """The records of a profile, trace by trace, in the order of their starts.

    Args:
        traces: A profile, in any form that `trainprobe.analyze` takes.
        kinds: Any of operator, kernel, communication, memory, marker, runtime, module and step.
    """
    return read_records(traces, chosen_kinds(kinds))


@contextlib.contextmanager
def subscribe(
    callback: Callable[[Record], object], kinds: str | Iterable[str] | None = None, *, steps: Selection = "all"
) -> Iterator[None]:
    """Call `callback` with each record of the training inside the `with` block, as each step ends.

    Args:
        callback: It runs on the training thread, outside the trace. If it raises, only the subscription ends.
        kinds: The kinds of record, as for `trainprobe.records`.
        steps: The steps to profile, counted from the start of the block.
    """
    wanted = chosen_kinds(kinds)
    if attach.recording is not None:
        raise TrainprobeError("this process is being recorded already; run it without, or use trainprobe.records")
    options = ProfileOptions(memory=Kind.ALLOCATION in wanted, window=1, listener=f"{__name__}:deliver")
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as folder:
        _subscribers.append((callback, wanted))
        try:
            settings = Settings(folder, parse_spans(steps, "steps"), parse_spans("all", "ranks"), profile=options)
            with collecting("subscribe", settings, overwrite=False):
                yield
        finally:
            _subscribers.pop()


def deliver(window: str) -> None:
    callback, kinds = _subscribers[-1]
    try:
        for events in map(read_source, find_sources(window.rpartition("/")[0])):
            if events.facts.steps:
                for record in records_of(events, kinds):
                    callback(record)
    finally:
        shutil.rmtree(window, ignore_errors=True)
