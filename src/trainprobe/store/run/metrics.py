"""The monitor's metrics: a frame for each step, many frames to a file.

A frame is appended to an Arrow stream as its step ends, so a killed job loses none. A full stream becomes Parquet.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.errors import os_errors
from trainprobe.store import checksums, parquet
from trainprobe.store.folder import Folder, RemoteFolder
from trainprobe.store.run.manifest import RANK_FOLDER, damaged

FOLDER = "metrics"
MAX_ROWS_IN_A_FILE = 5_000_000
_ROWS, _FRAMES = 100_000, 1000  # either fills a file
_UPLOAD_SECONDS = 60  # an object store cannot append
_SCHEMA = pa.schema({"step": pa.int64(), "metric": pa.string(), "name": pa.string(), "value": pa.float64()})
_STREAM_START = _SCHEMA.serialize().to_pybytes()
Values = NDArray[np.float64]


class Series(NamedTuple):
    """One metric in one step, for each layer, weight or collective."""

    names: tuple[str, ...]
    values: Values


_NOTHING = Series((), np.zeros(0))


@dataclasses.dataclass
class Frame:
    step: int
    metrics: dict[str, Series]

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric, _NOTHING)

    def named(self, metric: str) -> dict[str, float]:
        names, values = self.series(metric)
        return dict(zip(names, values.tolist(), strict=True))

    def number(self, metric: str, default: float = math.nan) -> float:
        values = self.series(metric).values
        return float(values[0]) if len(values) else default

    @property
    def is_sample(self) -> bool:
        return "sampled" in self.metrics


@functools.lru_cache(maxsize=8)
def _labels(layout: tuple[tuple[str, tuple[str, ...]], ...]) -> list[Any]:
    names = [name.encode(errors="replace").decode() for _, names in layout for name in names]
    return [pa.array([metric for metric, names in layout for _ in names], pa.string()), pa.array(names, pa.string())]


def _sealed_batch(batch: Any) -> bytes:
    sink = pa.BufferOutputStream()
    writer = pa.ipc.new_stream(sink, _SCHEMA)
    writer.write_batch(batch, checksums.UNSEALED)
    return checksums.seal(sink.getvalue().to_pybytes()[len(_STREAM_START) :])


class MetricsWriter:
    def __init__(self, worker: Folder) -> None:
        self._folder = worker.child(FOLDER)
        self._part = 0
        self._batches: list[Any] = []
        self._rows = 0
        self._began = time.monotonic()

    def append(self, frame: Frame) -> None:
        values = np.concatenate([series.values for series in frame.metrics.values()])
        labels = _labels(tuple((metric, series.names) for metric, series in frame.metrics.items()))
        steps = pa.array(np.full(len(values), frame.step, np.int64))
        self._batches.append(pa.record_batch([steps, *labels, pa.array(values)], schema=_SCHEMA))
        self._rows += len(values)
        is_remote = isinstance(self._folder, RemoteFolder)
        if not is_remote:
            if len(self._batches) == 1:
                self._folder.write(f"{self._part}.arrow", _STREAM_START)
            with open(self._stream_path(), "ab") as stream:
                stream.write(_sealed_batch(self._batches[-1]))
        is_due = is_remote and time.monotonic() > self._began + _UPLOAD_SECONDS
        if is_due or self._rows >= _ROWS or len(self._batches) >= _FRAMES:
            self.flush()

    def _stream_path(self) -> str:
        return self._folder.child(f"{self._part}.arrow").path

    def flush(self) -> None:
        if not self._batches:
            return
        table = pa.Table.from_batches(self._batches).combine_chunks()
        parquet.write_table(self._folder, f"{self._part}.parquet", table, use_dictionary=["step", "metric", "name"])
        if not isinstance(self._folder, RemoteFolder):
            os.unlink(self._stream_path())
        self._part, self._batches, self._rows, self._began = self._part + 1, [], 0, time.monotonic()


class MetricsReader:
    """Each call of `frames` goes on where the last one stopped, so it can follow a running job."""

    def __init__(self, worker: Folder) -> None:
        self._folder = worker.child(FOLDER)
        self._part = 0
        self._step = -1

    def frames(self) -> Iterator[Frame]:
        try:
            names = self._folder.names() if self._folder.exists() else []
        except OSError as error:
            raise damaged(self._folder, "", error) from error
        parts = {int(match[1]) for name in names if (match := re.fullmatch(r"(\d{1,9})\.(arrow|parquet)", name))}
        # A listing may miss the file that the job is just closing.
        for part in sorted(set(range(len(parts))) - parts)[:1]:
            if not self._folder.child(f"{part}.parquet").exists():
                raise damaged(self._folder, f"{part}.parquet", "it is missing")
            parts.add(part)
        for self._part in sorted(part for part in parts if part >= self._part):
            for frame in self._read(self._part, is_closed=f"{self._part}.parquet" in names):
                if frame.step > self._step:
                    self._step = frame.step
                    yield frame

    def _read(self, part: int, *, is_closed: bool) -> Iterator[Frame]:
        name = f"{part}.arrow"
        try:
            table = None
            if not is_closed:
                with contextlib.suppress(FileNotFoundError):  # the job has just closed it
                    table = _read_stream(self._folder.read(name))
            if table is None:
                name = f"{part}.parquet"
                table = parquet.read_table(self._folder, name, MAX_ROWS_IN_A_FILE)
            table = table.select(_SCHEMA.names).cast(_SCHEMA)
            table.validate(full=True)
            if any(column.null_count for column in table.columns):
                raise ValueError("empty cells")
        except (OSError, EOFError, ValueError, KeyError, pa.ArrowException) as error:
            raise damaged(self._folder, name, error) from error
        return _frames_of(table)


def _read_stream(data: bytes) -> Any:
    source, batches = pa.BufferReader(data), list[Any]()
    if pa.ipc.read_schema(pa.ipc.read_message(source)) != _SCHEMA:
        raise ValueError("it has other columns")
    while True:
        start = source.tell()
        try:
            message = pa.ipc.read_message(source)
        except (OSError, EOFError, pa.ArrowInvalid):  # a kill can cut the last frame short, but no other
            if checksums.count_seals(data[start:]) > 1:
                raise ValueError(checksums.WRONG) from None
            return pa.Table.from_batches(batches, _SCHEMA)
        checksums.checked(data[start : source.tell()])
        batches.append(pa.ipc.read_record_batch(message, _SCHEMA))


def _frames_of(table: Any) -> Iterator[Frame]:
    if not table.num_rows:
        return
    steps, values = table["step"].to_numpy(), table["value"].to_numpy()
    metrics, names = (table[column].combine_chunks().dictionary_encode() for column in ("metric", "name"))
    metric_codes, name_codes = metrics.indices.to_numpy(), names.indices.to_numpy()
    metric_texts, name_texts = metrics.dictionary.to_pylist(), names.dictionary.to_pylist()
    cuts = np.flatnonzero((np.diff(steps) != 0) | (np.diff(metric_codes) != 0)) + 1
    known: dict[bytes, tuple[str, ...]] = {}
    spans = itertools.pairwise([0, *cuts.tolist(), len(steps)])
    for step, own in itertools.groupby(spans, lambda span: int(steps[span[0]])):
        frame = Frame(step, {})
        for start, stop in own:
            codes = name_codes[start:stop]
            if (key := codes.tobytes()) not in known:
                known[key] = tuple(name_texts[code] for code in codes.tolist())
            frame.metrics[metric_texts[metric_codes[start]]] = Series(known[key], values[start:stop])
        yield frame


def find_attempts(run: Folder) -> dict[int, dict[int, Folder]]:
    """The workers' folders, by attempt and rank. Each restart of a job is an attempt, with steps from 0."""
    attempts: dict[int, dict[int, Folder]] = {}
    with os_errors(f"cannot read {run.path}", "copy the run again"):
        matches = [match for name in run.names() if (match := re.fullmatch(RANK_FOLDER, name))]
    for match in sorted(matches, key=lambda match: (int(match[2] or 0), int(match[1]))):
        attempts.setdefault(int(match[2] or 0), {})[int(match[1])] = run.child(match[0])
    return attempts
