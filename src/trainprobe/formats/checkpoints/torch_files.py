"""What PyTorch saves.

torch.save writes a zip file, or before PyTorch 1.6 a row of pickles and storages. torch.distributed.checkpoint writes a
folder: an index, and each shard as torch.save would write it.
"""

from __future__ import annotations

import functools
import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.pickles import Reader, View
from trainprobe.formats.checkpoints.stored import (
    MAX_ENTRIES,
    MAX_INDEX_BYTES,
    Array,
    Tensors,
    decode,
    read_span,
    reading,
    stored,
    width,
)

MAX_DEPTH = 64
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_Span = tuple[int, int, int]  # a storage's start, size and CRC, which is 0 if it has none

DISTRIBUTED_INDEX = ".metadata"
_Chunk = tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]  # its offsets, its sizes, and where it is stored


def read_torch(path: str, content: bytes | None = None) -> Tensors:
    """A tensor's name is its keys, joined by dots. `content` stands for the file, where that is part of another."""

    def opened() -> IO[bytes]:
        return open(path, "rb") if content is None else io.BytesIO(content)

    with opened() as file:
        is_zip = read_span(file, 0, 2) == b"PK"
        file.seek(0)
        root, spans = (_read_zip if is_zip else _read_legacy)(file, path)
    tensors = {}
    for name, view in _views(root):
        if name in tensors:
            raise ValueError(f"two tensors are named {name}")
        read = functools.partial(_read_view, opened, view, spans[view.storage.key], width(view.dtype, path))
        tensors[name] = stored(path, view.shape, view.dtype, read)
    return tensors


def _read_zip(file: IO[bytes], path: str) -> tuple[Any, dict[str, _Span]]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short, or is no zip file") from error
    if "data.pkl" not in members or any(member.compress_type for member in members.values()):
        raise TrainprobeError(f"{path} is a zip file, but not as torch.save writes one; name a checkpoint")

    def span(name: str) -> _Span:
        member = members[name]
        lengths = struct.unpack("<HH", read_span(file, member.header_offset + 26, 4))
        return member.header_offset + 30 + sum(lengths), member.file_size, member.CRC

    if "byteorder" in members and _read_checked(file, span("byteorder")) == b"big":
        raise TrainprobeError(f"{path} is big-endian; load and save it on a little-endian machine")
    if members["data.pkl"].file_size > MAX_INDEX_BYTES:
        raise ValueError(f"its pickle is larger than {MAX_INDEX_BYTES >> 20} MiB")
    reader = Reader(io.BytesIO(_read_checked(file, span("data.pkl"))), path)
    return reader.next_object(), {key: span(f"data/{key}") for key in reader.storages}


def _read_checked(file: IO[bytes], span: _Span) -> bytes:
    data = read_span(file, *span[:2])
    if span[2] and zlib.crc32(data) != span[2]:
        raise ValueError("it has changed since it was written")
    return data


def _read_legacy(file: IO[bytes], path: str) -> tuple[Any, dict[str, _Span]]:
    reader = Reader(file, path)
    if reader.next_object() != _LEGACY_MAGIC:
        raise TrainprobeError(f"{path} is a pickle, but not one of torch.save's; name a checkpoint")
    _, _, root, keys = (reader.next_object() for _ in range(4))
    spans, start = {}, file.tell()
    for storage in map(reader.storages.__getitem__, keys):
        size = int(storage.count) * width(storage.dtype, path)
        spans[storage.key], start = (start + 8, size, 0), start + 8 + size
    read_span(file, start, 0)
    return root, spans


def _views(root: Any) -> Iterator[tuple[str, View]]:
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    for _ in range(MAX_ENTRIES):
        if not pending:
            return
        keys, value = pending.pop()
        if len(keys) > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        if isinstance(value, View):
            yield ".".join(keys) or "tensor", value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = [((*keys, str(key)), item) for key, item in items if isinstance(item, View | dict | list | tuple)]
            pending += reversed(inner)
    raise ValueError(f"it has over {MAX_ENTRIES:,} entries")


def _read_view(opened: Callable[[], IO[bytes]], view: View, span: _Span, size: int) -> Array:
    """Only the stretch that the view covers: one storage may hold a whole model."""
    if 0 in view.shape:
        return decode(b"", view.dtype)
    count = 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
    if min((view.offset, *view.strides)) < 0 or (view.offset + count) * size > span[1]:
        raise ValueError("a tensor reaches past its storage")
    with opened() as file:
        part = span if count * size == span[1] else (span[0] + view.offset * size, count * size, 0)
        values = decode(_read_checked(file, part), view.dtype)
    strides = [stride * values.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(values, view.shape, strides, writeable=False)


def read_distributed(folder: str) -> Tensors:
    path = os.path.join(folder, DISTRIBUTED_INDEX)
    with reading(path), open(path, "rb") as file:
        if os.path.getsize(path) > MAX_INDEX_BYTES:
            raise ValueError(f"it is larger than {MAX_INDEX_BYTES >> 20} MiB")
        index = Reader(file, path).next_object().state
        places = {(key.state["fqn"], key.state.get("offset")): at.state for key, at in index["storage_data"].items()}
        if any(place.get("transform_descriptors") for place in places.values()):
            raise TrainprobeError(f"{folder} is compressed or transformed; save it with no stream extension")
        tensors = {}
        for name, entry in index["state_dict_metadata"].items():
            if "chunks" in (entry.state or ()):  # the others are pickled objects
                shape, properties = entry.state["size"], entry.state["properties"].state
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                bounds = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]]
                chunks = [(start, sizes, places[name, start]) for start, sizes in bounds if 0 not in sizes]
                if sum(math.prod(sizes) for _, sizes, _ in chunks) != math.prod(shape):
                    raise ValueError(f"its shards do not cover {name}")
                tensors[str(name)] = stored(
                    path, shape, dtype, functools.partial(_assemble, folder, shape, dtype, chunks)
                )
        return tensors


def _assemble(folder: str, shape: tuple[int, ...], dtype: str, chunks: list[_Chunk]) -> Array:
    values = np.zeros(shape, decode(b"", dtype).dtype)
    for offsets, sizes, place in chunks:
        if os.path.basename(place["relative_path"]) != place["relative_path"]:
            raise ValueError("a shard lies outside its folder")
        path = os.path.join(folder, place["relative_path"])
        with reading(path), open(path, "rb") as file:
            (shard,) = read_torch(path, read_span(file, place["offset"], place["length"])).values()
            region = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            values[region] = shard.read().reshape(sizes)
    return values
