"""One recorded step in memory, column by column."""

from __future__ import annotations

import array
import functools
import itertools
import json
import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint, onebit
from trainprobe.numerics.dtypes import is_float
from trainprobe.store import checksums
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.schema import Role

T = TypeVar("T")
_BATCH_ROWS = 32_768
READ_ERRORS = (OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError, pa.ArrowException)


class _Table:
    """Decodes one column at a time, so that a large step is never in memory twice."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.num_rows: int = file.metadata.num_rows

    def __getitem__(self, name: str) -> Any:
        return self.file.read([name], use_threads=False)[name]


def open_table(folder: Folder, name: str, checksum: int) -> _Table:
    data = folder.read(name)
    if zlib.crc32(data) != checksum:
        raise ValueError(checksums.WRONG)
    fields = pq.ParquetFile(pa.BufferReader(data)).schema_arrow
    texts = [field.name for field in fields if field.type == pa.string()]
    return _Table(pq.ParquetFile(pa.BufferReader(data), read_dictionary=texts))


class Lists:
    """A column of lists of numbers. Slicing on demand keeps a million calls small."""

    def __init__(self, column: Any, dtype: type[np.generic] = np.int32) -> None:
        lists = column.combine_chunks()
        self._values = _compact(_numbers(lists.values, dtype))
        self.flat = np.asarray(self._values)
        self._offsets = _compact(_numbers(lists.offsets, np.int32))

    def __getitem__(self, row: int) -> Sequence[int]:
        return self._values[self._offsets[row] : self._offsets[row + 1]]

    def arrays(self) -> list[NDArray[Any]]:
        return [self.flat[start:stop] for start, stop in itertools.pairwise(self._offsets)]


def _numbers(column: Any, dtype: type[np.generic]) -> NDArray[Any]:
    # Not to_numpy(): that imports pandas, which takes longer than most comparisons.
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if values.type != pa.from_numpy_dtype(dtype) or values.null_count:
        raise ValueError("a column has the wrong type")
    if not len(values):
        return np.zeros(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * np.dtype(dtype).itemsize)


def _compact(values: NDArray[Any]) -> array.array[Any]:
    """As quick to index as a list, and a tenth of its size."""
    return array.array(values.dtype.char, values.tobytes())


def _decoded(column: Any, convert: Callable[[str], T]) -> list[T]:
    """Rows that hold the same text share one object."""
    rows: list[T] = []
    for chunk in column.chunks:
        distinct = [convert(text) for text in chunk.dictionary.to_pylist()]
        rows += [distinct[index] for index in _numbers(chunk.indices, np.int32).tolist()]
    return rows


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(text.split(",")) if text else ()


def _split_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x"))) if text else ()


def _checked_arguments(text: str) -> str:
    parse_arguments(text)
    return text


@functools.lru_cache(maxsize=4096)
def parse_arguments(text: str) -> dict[str, Any]:
    arguments = json.loads(text)
    if not isinstance(arguments, dict):
        raise ValueError("arguments are not an object")
    return arguments


class Calls:
    def __init__(self, table: _Table) -> None:
        self.count: int = table.num_rows
        self.kind = _decoded(table["kind"], str)
        self.phase = _decoded(table["phase"], str)
        self.op = _decoded(table["op"], str)
        self.module = _decoded(table["module"], str)
        self.file = _decoded(table["file"], str)
        self.source = _decoded(table["source"], str)
        self.args = _decoded(table["args"], _checked_arguments)
        self.replay = _decoded(table["replay"], str)
        self.input_names = _decoded(table["input_names"], _split_names)
        self.output_names = _decoded(table["output_names"], _split_names)
        self.line = _compact(_numbers(table["line"], np.int32))
        self.parent = _compact(_numbers(table["parent"], np.int32))
        self.forward = _compact(_numbers(table["forward"], np.int32))
        self.micro_step = _compact(_numbers(table["micro_step"], np.int32))
        self.random_state = _compact(_numbers(table["random_state"], np.int64))
        self.inputs = Lists(table["inputs"])
        self.outputs = Lists(table["outputs"])

    def is_left_over(self, call: int) -> bool:
        """It stands for an earlier step's result that the script only reads, such as the loss that it logs."""
        return self.op[call] == schema.SCRIPT and self.forward[call] < 0 and call not in self.forward


class Tensors:
    def __init__(self, table: _Table) -> None:
        self.count: int = table.num_rows
        self.role = _decoded(table["role"], lambda text: Role[text.upper()])
        self.name = _decoded(table["name"], str)
        self.dtype = _decoded(table["dtype"], str)
        self.whole = _decoded(table["whole"], str)
        self.shape = _decoded(table["shape"], _split_shape)
        self.size = _decoded(table["shape"], lambda text: math.prod(_split_shape(text)))
        self.call = _compact(_numbers(table["call"], np.int32))
        self.requires_grad = _compact(_numbers(table["requires_grad"], np.int8))
        self.digest = _compact(_numbers(table["digest"], np.int64))
        self.norm = _compact(_numbers(table["norm"], np.float32))
        self.absmax = _compact(_numbers(table["absmax"], np.float32))
        self.nans = _compact(_numbers(table["nans"], np.float32))
        self.infs = _compact(_numbers(table["infs"], np.float32))
        self.extremes = _compact(_numbers(table["extremes"], np.float32))
        self.pattern = _compact(_numbers(table["pattern"], np.float32))
        self.sketch = _read_sketches(table.file)
        has_bits = "coded" in table.file.schema_arrow.names
        self.is_coded = _compact(_numbers(table["coded"], np.int8) if has_bits else np.zeros(self.count, np.int8))
        has_digests = "bits" in table.file.schema_arrow.names
        self.bit_digest = _compact(_numbers(table["bits"], np.int64) if has_digests else np.zeros(self.count, np.int64))
        self.salt = 0  # of the small tensors' digests
        self.is_from_accelerator = False

    def overwrite(self, tensor: int, source: int) -> None:
        """From here on, it reads as if it had that one's values."""
        for name in ("sketch", "digest", "bit_digest", "norm", "absmax", "nans", "infs", "extremes", "pattern"):
            getattr(self, name)[tensor] = getattr(self, name)[source]

    def identity(self, tensor: int) -> Hashable:
        """Equal for equal tensors. On an accelerator, a sketch's rounding depends on what was read with it."""
        if not is_float(self.dtype[tensor]) and self.size[tensor] > fingerprint.SKETCH:
            return int(self.digest[tensor])
        return self.bit_digest[tensor] or (self.sketch[tensor].tobytes(), self.pattern[tensor], self.digest[tensor])

    def bits(self, tensor: int) -> NDArray[Any] | None:
        """The sketch of its `onebit.code`. None if that cannot be had from what is stored."""
        sketch: NDArray[np.float32] = self.sketch[tensor]
        if self.is_coded[tensor] or self.absmax[tensor] <= 1:
            return sketch
        is_whole = self.size[tensor] <= fingerprint.SKETCH and not (sketch % 1).any()
        return onebit.code(sketch) if is_whole else None

    def use_bits(self, tensor: int) -> bool:
        """From here on, it reads as if it had been stored that way. False if it cannot."""
        if (bits := self.bits(tensor)) is not None and self.size[tensor] <= fingerprint.SKETCH:
            self.sketch[tensor], self.norm[tensor], self.is_coded[tensor] = bits, np.linalg.norm(bits), 1
        return bits is not None


class Step:
    """The calls and tensors of one rank in one step."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.marker = marker = read_json(folder, schema.MARKER)
        name = schema.MARKER
        try:
            self.complete = bool(marker["complete"])
            self.notes = [str(note) for note in marker["notes"]]
            self.unreadable = [str(name) for name in marker.get("unreadable", ())]  # classes of tensors
            self.sees_hidden_writes = bool(marker.get("sees_hidden_writes"))
            self.has_digests = bool(marker.get("has_digests"))  # of the bits of every float tensor
            self.device = str(marker["device"])
            self.level = str(marker["level"])
            self.autocast = str(marker["autocast"] or "float32")
            self.loss_scale = float(marker["loss_scale"] or 1.0)
            self.update_skipped = bool(marker["update_skipped"])
            self.reduced_precision = {name: marker["reduced_precision"][name] for name in ("matmul", "conv")}
            self.module_settings = {path: dict(found) for path, found in marker.get("module_settings", {}).items()}
            self.directions = {int(gradient): int(sample) for gradient, sample in marker.get("directions", ())}
            if marker["calls"] > 2 * schema.MAX_CALLS_PER_STEP:
                raise ValueError(f"more than {schema.MAX_CALLS_PER_STEP:,} calls")
            crcs = {table: int(marker["crc32"][table]) for table in (schema.CALLS, schema.TENSORS)}
            name = schema.CALLS
            self.calls = Calls(open_table(folder, name, crcs[name]))
            name = schema.TENSORS
            self.tensors = Tensors(open_table(folder, name, crcs[name]))
            pa.default_memory_pool().release_unused()
            self._check_references()
            self.tensors.is_from_accelerator = self.device != "cpu"
            self.tensors.salt = int(marker["salt"]) if "salt" in marker else self._hide_digests()
        except READ_ERRORS as error:
            raise damaged(folder, name, error) from error

    @functools.cached_property
    def is_mindspore(self) -> bool:
        return any(op.startswith("mindspore.") for op in set(self.calls.op))

    def _hide_digests(self) -> int:
        """Version 1 stored them as they were computed."""
        calls, tensors = self.calls, self.tensors
        exact = (
            n for n, dtype in enumerate(tensors.dtype) if not is_float(dtype) and tensors.role[n] is not Role.UNREAD
        )
        order = sorted(range(calls.count), key=lambda call: calls.kind[call] not in schema.TAKE_BATCHES)
        arguments = (calls.inputs[call] for call in order)
        return onebit.hide_digests(tensors.digest, {n: tensors.size[n] for n in exact}, tensors.absmax, arguments)

    def _check_references(self) -> None:
        calls, order = self.calls, np.arange(self.calls.count)
        for tensors in (calls.inputs.flat, calls.outputs.flat):
            if len(tensors) and not 0 <= tensors.min() <= tensors.max() < self.tensors.count:
                raise ValueError("a call names a tensor that is not there")
        if np.any(np.asarray(calls.parent) >= order) or np.any(np.asarray(calls.forward) >= order):
            raise ValueError("calls are out of order")
        if not all(0 <= tensor < self.tensors.count for pair in self.directions.items() for tensor in pair):
            raise ValueError("a sample names a tensor that is not there")
        if max(self.tensors.call, default=-1) >= calls.count:
            raise ValueError("a tensor names a call that is not there")


def _read_sketches(file: Any) -> NDArray[np.float32]:
    # In batches, because Arrow needs several times a list column's size to decode it.
    sketch = np.empty((file.metadata.num_rows, fingerprint.SKETCH), np.float32)
    start = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=["sketch"], use_threads=False):
        values = _numbers(batch.column(0).values, np.float32)
        sketch[start : start + batch.num_rows] = values.reshape(batch.num_rows, fingerprint.SKETCH)
        start += batch.num_rows
    return sketch
