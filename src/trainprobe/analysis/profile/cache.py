"""Each source's events as Parquet, and its summaries beside them."""

from __future__ import annotations

import contextlib
import importlib
import os
import pathlib
from typing import TYPE_CHECKING, Any

import msgspec

from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.summary import Summary
from trainprobe.analysis.profile.trace.facts import Facts
from trainprobe.common.spans import Spans
from trainprobe.store.cache import code_version, keep, kept, path_for

if TYPE_CHECKING:
    from trainprobe.analysis.profile.trace.events import Events

_ROWS_AT_ONCE = 1 << 19


def path_of(source: Source, suffix: str, *query: object) -> pathlib.Path | None:
    return path_for((source.path, source.files, source.communication, code_version("analysis/profile"), query), suffix)


def has_summary(source: Source, steps: Spans | None) -> bool:
    return (path := path_of(source, ".summary", steps)) is not None and os.path.exists(path)


def cached_summary(source: Source, steps: Spans | None) -> Summary | None:
    with contextlib.suppress(msgspec.MsgspecError):
        if content := kept(path_of(source, ".summary", steps)):
            return msgspec.msgpack.decode(content, type=Summary)
    return None


def keep_summary(source: Source, steps: Spans | None, summary: Summary) -> None:
    keep(path_of(source, ".summary", steps), lambda path: path.write_bytes(msgspec.msgpack.encode(summary)))


def import_readers() -> None:
    """They are slow to import, and a query that the cache answers needs none of them."""
    for name in (
        "trainprobe.analysis.profile.readers.reading",
        "trainprobe.analysis.profile.readers.traces",
        "trainprobe.analysis.profile.readers.ascend_tables",
        "trainprobe.analysis.profile.summarising",
        "pyarrow.parquet",
    ):
        importlib.import_module(name)


def load_events(source: Source) -> Events:
    from trainprobe.analysis.profile.readers.reading import read_source

    path = path_of(source, ".parquet")
    if content := kept(path):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, msgspec.MsgspecError):
            return _read_events(content)
    events = read_source(source)
    keep(path, lambda partial: _write_events(events, partial))
    return events


def as_arrow(column: Any) -> Any:
    """pyarrow.array would import pandas where it finds it."""
    import pyarrow as pa

    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(column)])


def _write_events(events: Events, path: pathlib.Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from trainprobe.analysis.profile.trace.events import DERIVED_COLUMNS, READ_COLUMNS

    names = [*READ_COLUMNS, *DERIVED_COLUMNS]
    rest = msgspec.json.encode((events.facts, events.strings, events.details, events.tracks))
    table = pa.Table.from_arrays([as_arrow(getattr(events, name)) for name in names], names, metadata={"rest": rest})
    pq.write_table(
        table, path, row_group_size=_ROWS_AT_ONCE, use_dictionary=False, compression="lz4", write_statistics=False
    )


def _read_events(content: memoryview) -> Events:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from trainprobe.analysis.profile.trace.events import DERIVED_COLUMNS, READ_COLUMNS, Detail, Events

    file = pq.ParquetFile(pa.BufferReader(content))

    def column(name: str) -> Any:
        whole = file.read([name], use_threads=False).column(0).combine_chunks()
        return np.frombuffer(whole.buffers()[1], str(whole.type), len(whole)).copy()

    shape = tuple[Facts, list[str], list[Detail], list[tuple[str, str]]]
    rest = msgspec.json.decode(file.schema_arrow.metadata[b"rest"], type=shape)
    events = Events(*rest, **{name: column(name) for name in READ_COLUMNS})
    for name in DERIVED_COLUMNS:
        setattr(events, name, column(name))
    return events
