"""Each source's events as Parquet, and its summaries beside them. Losing any of it costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import pathlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from trainprobe.profiling.facts import Facts
from trainprobe.profiling.readers.sources import Source
from trainprobe.profiling.summary import Summary
from trainprobe.spans import Spans

if TYPE_CHECKING:
    from trainprobe.profiling.events import Events

VARIABLE = "TRAINPROBE_CACHE"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 10 << 30
_ROWS_AT_ONCE = 1 << 19


def cache_folder() -> pathlib.Path | None:
    chosen = os.environ.get(VARIABLE)
    if chosen is not None and chosen.lower() == "off":
        return None
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainprobe")
    return pathlib.Path(chosen or usual, "traces")


@functools.cache
def _code_version() -> list[int]:
    return sorted(path.stat().st_mtime_ns for path in pathlib.Path(__file__).parent.rglob("*.py"))


def _path(source: Source, suffix: str, *query: object) -> pathlib.Path | None:
    key = hashlib.sha256(repr((source.path, source.files, _code_version(), query)).encode(errors="replace"))
    return (folder := cache_folder()) and folder / f"{key.hexdigest()[:32]}{suffix}"


def _store(path: pathlib.Path | None, write: Callable[[pathlib.Path], object]) -> None:
    if path is None:
        return
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write(partial)
        partial.replace(path)
    except (OSError, UnicodeError, OverflowError):
        with contextlib.suppress(OSError):
            partial.unlink()


def has_summary(source: Source, steps: Spans | None) -> bool:
    return (path := _path(source, ".summary", steps)) is not None and os.path.exists(path)


def cached_summary(source: Source, steps: Spans | None) -> Summary | None:
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        if path := _path(source, ".summary", steps):
            return msgspec.msgpack.decode(path.read_bytes(), type=Summary)
    return None


def keep_summary(source: Source, steps: Spans | None, summary: Summary) -> None:
    _store(_path(source, ".summary", steps), lambda path: path.write_bytes(msgspec.msgpack.encode(summary)))


def import_readers() -> None:
    """They are slow to import, and a query that the cache answers needs none of them."""
    for name in ("trainprobe.profiling.readers.reading", "trainprobe.profiling.summarising", "pyarrow.parquet"):
        importlib.import_module(name)


def load_events(source: Source) -> Events:
    from trainprobe.profiling.readers.reading import read_source

    path = _path(source, ".parquet")
    if path is not None and os.path.exists(path):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, msgspec.MsgspecError):
            return _read_events(path)
    events = read_source(source)
    _store(path, lambda partial: _write_events(events, partial))
    return events


def _write_events(events: Events, path: pathlib.Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from trainprobe.profiling.events import DERIVED_COLUMNS, READ_COLUMNS

    def as_arrow(column: Any) -> Any:  # pyarrow.array would import pandas where it finds it
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(column)])

    names = [*READ_COLUMNS, *DERIVED_COLUMNS]
    rest = msgspec.json.encode((events.facts, events.strings, events.details, events.tracks))
    table = pa.Table.from_arrays([as_arrow(getattr(events, name)) for name in names], names, metadata={"rest": rest})
    pq.write_table(
        table, path, row_group_size=_ROWS_AT_ONCE, use_dictionary=False, compression="lz4", write_statistics=False
    )


def _read_events(path: pathlib.Path) -> Events:
    import numpy as np
    import pyarrow.parquet as pq

    from trainprobe.profiling.events import DERIVED_COLUMNS, READ_COLUMNS, Detail, Events

    file = pq.ParquetFile(path)

    def column(name: str) -> Any:
        whole = file.read([name], use_threads=False).column(0).combine_chunks()
        return np.frombuffer(whole.buffers()[1], str(whole.type), len(whole)).copy()

    shape = tuple[Facts, list[str], list[Detail], list[tuple[str, str]]]
    rest = msgspec.json.decode(file.schema_arrow.metadata[b"rest"], type=shape)
    events = Events(*rest, **{name: column(name) for name in READ_COLUMNS})
    for name in DERIVED_COLUMNS:
        setattr(events, name, column(name))
    return events


def prune() -> None:
    """The oldest go first."""
    folder, total = cache_folder(), 0
    with contextlib.suppress(OSError):
        files = [(path.stat(), path) for path in folder.iterdir()] if folder else []
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            is_ours = path.suffix in (".parquet", ".summary", ".partial") and len(path.name.partition(".")[0]) == 32
            if is_ours and (total > _KEPT_BYTES or time.time() - status.st_mtime > _KEPT_SECONDS):
                path.unlink()
