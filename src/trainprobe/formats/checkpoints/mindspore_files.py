"""MindSpore's .ckpt: a row of protocol buffers, each a name and all or part of a tensor's bytes."""

from __future__ import annotations

import functools
import math
import os
import zlib
from collections.abc import Iterator
from typing import IO

from trainprobe.formats.checkpoints.stored import MAX_ENTRIES, Array, Tensors, check_size, decode, read_span, stored

_CRC_MARK, _CRC_BYTES = b"crc_num", 10
_MAX_TEXT = 1 << 16
_Span = tuple[int, int]  # start and stop


def read_mindspore(path: str) -> Tensors:
    found: dict[str, tuple[list[int], str, list[_Span]]] = {}
    with open(path, "rb") as file:
        for count, (_, entry) in enumerate(_fields(file, (0, _checked_end(file)))):
            if count > MAX_ENTRIES:
                raise ValueError(f"it has over {MAX_ENTRIES:,} entries")
            value = dict(_fields(file, entry))
            if 3 in value:  # a hash table of embeddings
                continue
            fields = list(_fields(file, value[2]))
            shape = [size for number, span in fields if number == 1 for size in _numbers(file, span)]
            dtype = _text(file, dict(fields)[2]).lower()
            if dtype != "str":
                found.setdefault(_text(file, value[1]), (shape, dtype, []))[2].append(dict(fields)[3])
    tensors = {}
    for name, (shape, dtype, spans) in found.items():
        size = sum(stop - start for start, stop in spans)
        shape = [] if shape == [0] and size else shape  # that is how it writes a scalar
        check_size(shape, dtype, size, path)
        tensors[name] = stored(path, shape, dtype, functools.partial(_read, path, spans, dtype))
    return tensors


def _checked_end(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    end = size - len(_CRC_MARK) - _CRC_BYTES
    if end < 0 or read_span(file, end, len(_CRC_MARK)) != _CRC_MARK:
        return size
    written, crc, block = int.from_bytes(file.read(), "big"), 0, 1 << 24
    for number in range(math.ceil(end / block)):
        crc = zlib.crc32(read_span(file, number * block, min(block, end - number * block)), crc)
    if crc != written:
        raise ValueError("it has changed since it was written")
    return end


def _varint(file: IO[bytes], place: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    file.seek(place)
    value = 0
    for count, byte in enumerate(file.read(10)):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, place + count + 1
    raise ValueError("it ends early")


def _fields(file: IO[bytes], message: _Span) -> Iterator[tuple[int, _Span]]:
    place, end = message
    while place < end:
        key, start = _varint(file, place)
        value, place = _varint(file, start)
        if key & 7 == 2:
            start, place = place, place + value
        if key & 7 not in (0, 2) or place > end:
            raise ValueError("it ends early, or is encrypted")
        yield key >> 3, (start, place)


def _numbers(file: IO[bytes], span: _Span) -> Iterator[int]:
    place, end = span
    while place < end:
        value, place = _varint(file, place)
        yield value


def _text(file: IO[bytes], span: _Span) -> str:
    return read_span(file, span[0], min(span[1] - span[0], _MAX_TEXT)).decode()


def _read(path: str, spans: list[_Span], dtype: str) -> Array:
    with open(path, "rb") as file:
        return decode(b"".join(read_span(file, start, stop - start) for start, stop in spans), dtype)
