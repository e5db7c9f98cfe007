"""MindSpore's MindRecord files, read without MindSpore.

A file is a JSON header and then pages of equal size. A row has two parts, each behind its length: its arrays in a
"blob" page, and its scalars, as MessagePack, in a "raw" page. The rows of one blob page are a group.
The `.db` file beside it only repeats where the rows lie, and is not read.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainprobe.errors import TrainprobeError, os_errors, printable

Array = NDArray[Any]
_LARGEST = 1 << 28  # no header and no page that MindSpore writes is larger
_TYPES = {"int32": "<i4", "int64": "<i8", "float32": "<f4", "float64": "<f8"}
_SCALARS = msgspec.msgpack.Decoder(dict[str, Any])
# A byte of codes describes four compressed integers, of 1, 2, 4 or 8 bytes each.
_WIDTHS = 1 << (np.arange(256)[:, None] >> np.array([6, 4, 2, 0]) & 3)
_REMEDY = "copy it again, or write it again"


def find_files(places: Sequence[str]) -> list[str]:
    """MindSpore Transformers sees only names that end in `.mindrecord`. Where it sees none, shards count too."""
    named = {os.path.abspath(place) for place in places}
    files = []
    for place in places:
        if os.path.isdir(place):
            files += _in_folder(place)
        elif place.endswith(".mindrecord") and os.path.exists(place):
            files.append(place)
        else:
            shards = _shard_set(place)
            # Whoever names several shards of a set has chosen among them.
            files += [place] if len(named & set(map(os.path.abspath, shards))) > 1 else shards
    return files


def _in_folder(folder: str) -> list[str]:
    # Not sorted: MindSpore Transformers takes them as the file system lists them.
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    found = [path for path in paths if path.endswith(".mindrecord")]
    found = found or sorted(path for path in paths if re.search(r"\.mindrecord\d+$", path))
    if not found:
        raise TrainprobeError(f"{folder} holds no .mindrecord file; correct `dataset_files`")
    return found


def _shard_set(place: str) -> list[str]:
    """The set to which a shard belongs, or which was written under this name."""
    names = (place + "0" * digits for digits in range(4))
    path = next(filter(os.path.exists, names), place)
    with _reading(path) as file:
        shards = [os.path.basename(name) for name in _header(path, file)["shard_addresses"]]
    if os.path.basename(path) not in shards:  # it was renamed
        return [path]
    return [os.path.join(os.path.dirname(path), name) for name in shards]


class _Group(NamedTuple):
    path: str
    rows: int
    arrays: range  # of bytes in the file
    scalars: range


class MindRecords:
    """The rows of the files, one file after another. No file stays open, so it can be forked or pickled."""

    def __init__(self, paths: Sequence[str]) -> None:
        if not paths:
            raise TrainprobeError("no MindRecord file is named; set `dataset_files`")
        self._groups: list[_Group] = []
        schemas = []
        for path in paths:
            with _reading(path) as file:
                header = _header(path, file)
                self._groups += _groups(path, header, os.fstat(file).st_size)
                schemas.append(_schema(header))
            if schemas[-1] != schemas[0]:
                raise TrainprobeError(f"{path} has other columns than {paths[0]}; name files of one data set only")
        self._path = paths[0]
        self._types, self._shapes = schemas[0]
        self.columns = list(self._types)
        self._firsts = [0, *itertools.accumulate(group.rows for group in self._groups)]
        self._bounds: dict[tuple[str, range], Array] = {}

    def __len__(self) -> int:
        return self._firsts[-1]

    def row(self, index: int, columns: Sequence[str]) -> dict[str, Array]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        for name in columns:
            if self._types.get(name) not in _TYPES:
                numeric = printable(", ".join(name for name, kind in self._types.items() if kind in _TYPES))
                raise TrainprobeError(
                    f"{self._path} has no column of numbers named {name!r}; choose among those it has: {numeric}"
                )
        number = bisect.bisect_right(self._firsts, index) - 1
        group, place = self._groups[number], index - self._firsts[number]
        with _reading(group.path, f"near row {index:,} of the data set") as file:
            stored: dict[str, Any] = {}
            if any(name in self._shapes for name in columns):
                stored |= _split(self._part(file, group, group.arrays, place), list(self._shapes))
            if any(name not in self._shapes for name in columns):
                stored |= _SCALARS.decode(self._part(file, group, group.scalars, place))
            return {name: self._array(name, stored[name]) for name in columns}

    def _part(self, file: int, group: _Group, span: range, place: int) -> bytes:
        if (group.path, span) not in self._bounds:
            self._bounds[group.path, span] = _bounds(file, span, group.rows)
        start, stop = self._bounds[group.path, span][place : place + 2].tolist()
        return _read(file, span.start + start + 8, stop - start - 8)

    def _array(self, name: str, stored: Any) -> Array:
        dtype = np.dtype(_TYPES[self._types[name]])
        if name not in self._shapes:
            with np.errstate(over="ignore"):  # a float32 is stored as the float64 it was given as
                return np.array(stored, dtype)
        values = _decompress(stored) if dtype.kind == "i" else np.frombuffer(stored, dtype)
        return values.astype(dtype).reshape(self._shapes[name])


@contextlib.contextmanager
def _reading(path: str, where: str = "in its header") -> Iterator[int]:
    """Any value in a file may be wrong. The errors that Python raises for that become one message here."""
    with os_errors(f"cannot read {printable(path)}", "check `dataset_files` and the file's permissions"):
        try:
            with open(path, "rb", buffering=0) as file:
                yield file.fileno()
        except (
            ValueError,
            TypeError,
            LookupError,
            OverflowError,
            RecursionError,
            struct.error,
            msgspec.DecodeError,
        ) as error:
            raise TrainprobeError(f"{printable(path)} is damaged {where}; {_REMEDY}") from error


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the file contradicts itself")


def _read(file: int, start: int, size: int) -> bytes:
    data = os.pread(file, size, start)
    _require(len(data) == size)
    return data


def _header(path: str, file: int) -> Any:
    size, start = os.fstat(file).st_size, os.pread(file, 10, 0)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b'{"' or length > _LARGEST:
        if os.pread(file, 7, max(size - 7, 0)) == b"ENCRYPT":
            raise TrainprobeError(f"{path} is encrypted; write it again without `set_enc_key`")
        raise TrainprobeError(f"{path} is not a MindRecord file; name one that MindSpore's FileWriter wrote")
    _check_size(path, size, 8 + length)
    header = json.loads(_read(file, 8, length))
    if header["version"] != "3.0":
        raise TrainprobeError(
            f"{path} has MindRecord version {header['version']!r}, not '3.0'; write it again with a current MindSpore"
        )
    _require(8 + length <= header["header_size"] <= _LARGEST and 0 < header["page_size"] <= _LARGEST)
    return header


def _check_size(path: str, size: int, needed: int) -> None:
    if size < needed:
        raise TrainprobeError(f"{path} is truncated: it has {size:,} bytes, and its header says {needed:,}; {_REMEDY}")


def _schema(header: Any) -> tuple[dict[str, str], dict[str, list[int]]]:
    """The type of each column, and the shapes of those in blob pages, in their order there."""
    [schema] = header["schema"]
    fields = dict(schema["schema"])
    types = {name: str(field["type"]) for name, field in sorted(fields.items())}
    return types, {name: dict(fields[name]).get("shape", [-1]) for name in schema["blob_fields"]}


def _groups(path: str, header: Any, size: int) -> list[_Group]:
    arrays, scalars = [], {}
    for page in header["page"] or []:
        _require(page["page_id"] >= 0 and 0 <= page["page_size"] <= header["page_size"])
        start = header["header_size"] + page["page_id"] * header["page_size"]
        span = range(start, start + page["page_size"])
        _check_size(path, size, span.stop)
        if page["page_type"] == "BLOB_DATA":
            arrays.append((range(page["start_row_id"], page["end_row_id"]), page["page_type_id"], span))
        else:
            marks = page["row_group_ids"]
            for mark, following in itertools.pairwise([*marks, {"offset": len(span)}]):
                scalars[mark["id"]] = span[mark["offset"] : following["offset"]]
    groups, count = [], 0
    for rows, number, span in arrays:
        _require(rows.start == count <= rows.stop and 8 * len(rows) <= len(span))
        count = rows.stop
        if rows:
            groups.append(_Group(path, len(rows), span, scalars[number]))
    return groups


def _bounds(file: int, span: range, rows: int) -> Array:
    """Where each row of a group starts, and where the last ends. Only the lengths are read."""
    bounds, position = np.zeros(rows + 1, np.uint32), 0
    for row in range(1, rows + 1):
        position += 8 + int.from_bytes(_read(file, span.start + position, 8), "little")
        _require(position <= len(span))
        bounds[row] = position
    _require(position == len(span))
    return bounds


def _split(data: bytes, names: list[str]) -> dict[str, bytes]:
    if len(names) == 1:  # a lone column has no length of its own
        return {names[0]: data}
    parts, stop = {}, 0
    for name in names:
        start = stop + 8
        stop = start + struct.unpack_from(">Q", data, stop)[0]
        parts[name] = data[start:stop]
    _require(stop == len(data))
    return parts


def _decompress(data: bytes) -> Array:
    """The count, then two bits for the width of each integer, then the integers."""
    count = struct.unpack_from(">I", data)[0]
    codes = np.frombuffer(data, np.uint8, (count + 3) // 4, 4)
    widths = _WIDTHS.take(codes, axis=0).ravel()[:count]
    _require(4 + len(codes) + int(widths.sum()) == len(data))
    # Take the eight bytes that end with each integer. The shift drops those before it and keeps its sign.
    words = np.ndarray(len(data) + 1, "<i8", bytes(8) + data, strides=(1,))
    values: Array = words[4 + len(codes) + np.cumsum(widths)] >> (64 - 8 * widths)
    return values
