"""Megatron's pair of files: tokens in .bin, and in .idx where each document lies."""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.errors import TrainprobeError
from trainprobe.store.checkpoint import flush

Array = NDArray[Any]
CHUNK = 1 << 18  # elements held in memory at once
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document marks
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_REMEDY = "copy it again, or tokenize again"


def chunks(start: int, stop: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


class TokenFile:
    """What Megatron calls a sequence is a document here, as it is in its GPTDataset."""

    def __init__(self, prefix: str, name: str = "") -> None:
        self.prefix, self.name = prefix, name or f"{prefix}.bin"
        index, tokens = _mapped(f"{prefix}.idx"), _mapped(f"{prefix}.bin")
        if index[: len(_MAGIC)].tobytes() != _MAGIC[: len(index)]:
            raise TrainprobeError(f"{prefix}.idx is not a Megatron index; make one with `trainprobe tokenize`")
        if len(index) < _HEADER.size:
            raise TrainprobeError(f"{prefix}.idx is truncated to {len(index)} bytes; {_REMEDY}")
        _, version, code, count, marks = _HEADER.unpack(index[: _HEADER.size].tobytes())
        if version != 1 or code not in _TYPES:
            raise TrainprobeError(
                f"{prefix}.idx has version {version} and token type {code}, which a text data set does not use; "
                f"{_REMEDY}"
            )
        _check_size(f"{prefix}.idx", len(index), _HEADER.size + 12 * count + 8 * marks, "its header")
        if not 0 < count < 1 << 31:
            raise TrainprobeError(f"{prefix}.idx lists {count:,} documents; a file needs 1 to {(1 << 31) - 1:,}")
        self.dtype = np.dtype(_TYPES[code])
        self.lengths: Array = np.frombuffer(index, "<i4", count, _HEADER.size)
        self._starts: Array = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)
        size = int(self._starts[-1]) + int(self.lengths[-1]) * self.dtype.itemsize
        _check_size(f"{prefix}.bin", len(tokens), size, "its index")
        self._tokens: Array = np.frombuffer(tokens, self.dtype, size // self.dtype.itemsize)
        self.token_count = len(self._tokens)
        self.checksum = 0  # of the content, once all of it has been checked
        self.identity = [
            os.path.realpath(prefix),
            size,
            *(os.stat(prefix + end).st_mtime_ns for end in (".idx", ".bin")),
        ]

    def document(self, number: int) -> Array:
        start = int(self._starts[number]) // self.dtype.itemsize
        return self._tokens[start : start + int(self.lengths[number])]

    def check_index(self) -> int:
        """Like `check_tokens`, it returns a checksum of what it has read."""
        position = checksum = 0
        for part in chunks(0, len(self.lengths)):
            sizes = self.lengths[part].astype(np.int64) * self.dtype.itemsize
            ends = position + np.cumsum(sizes)
            wrong = np.flatnonzero((sizes < 0) | (self._starts[part] != ends - sizes))
            if len(wrong):
                raise TrainprobeError(f"{self.prefix}.idx is damaged at document {part.start + wrong[0]}; {_REMEDY}")
            position, checksum = int(ends[-1]), zlib.crc32(self.lengths[part].tobytes(), checksum)
        return checksum

    def check_tokens(self, part: slice, vocabulary: int, pad: int) -> int:
        checksum = 0
        # Read, not mapped: a scan through the map would count as this process's memory.
        with open(f"{self.prefix}.bin", "rb") as file:
            file.seek(part.start * self.dtype.itemsize)
            for piece in chunks(part.start, part.stop):
                tokens = np.frombuffer(file.read((piece.stop - piece.start) * self.dtype.itemsize), self.dtype)
                checksum = zlib.crc32(tokens.data, checksum)
                if int(tokens.min()) >= 0 and int(tokens.max()) < vocabulary:
                    continue
                wide = tokens.astype(np.int64)
                for place in np.flatnonzero(((wide < 0) | (wide >= vocabulary)) & (wide != pad))[:1]:
                    document = np.searchsorted(self._starts, (piece.start + place) * self.dtype.itemsize, "right") - 1
                    raise TrainprobeError(
                        f"{self.name} holds token {wide[place]} in document {document}, outside the vocabulary "
                        f"of {vocabulary}; increase `model.vocab_size`, or tokenize with the model's tokenizer"
                    )
        return checksum


def _mapped(path: str) -> Array:
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if os.path.getsize(path) else np.empty(0, np.uint8)
    except FileNotFoundError:
        raise TrainprobeError(
            f"{path} does not exist; correct `data_path`, or make it with `trainprobe tokenize`"
        ) from None
    except OSError as error:
        raise TrainprobeError(f"cannot read {path}: {error.strerror}; check its permissions") from error


def _check_size(path: str, size: int, expected: int, source: str) -> None:
    if size != expected:
        problem = "is truncated" if size < expected else "is too long"
        raise TrainprobeError(f"{path} {problem}: it has {size:,} bytes, and {source} says {expected:,}; {_REMEDY}")


def write_token_file(prefix: str, documents: Iterable[Array], vocabulary: int) -> tuple[int, int]:
    """Returns the numbers of documents and tokens. The files appear only when they are whole."""
    code = 8 if vocabulary < 65500 else 4  # where Megatron draws the line
    dtype, count, total = np.dtype(_TYPES[code]), 0, 0
    folder = os.path.dirname(prefix) or "."
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder) as scratch, contextlib.ExitStack() as stack:
        tokens, index, starts = (
            stack.enter_context(open(f"{scratch}/{name}", "w+b")) for name in ("bin", "idx", "starts")
        )
        index.seek(_HEADER.size)
        for document in documents:
            index.write(struct.pack("<i", len(document)))
            starts.write(struct.pack("<q", total * dtype.itemsize))
            tokens.write(document.astype(dtype).tobytes())
            count, total = count + 1, total + len(document)
        starts.seek(0)
        shutil.copyfileobj(starts, index)
        for part in chunks(0, count + 1):
            index.write(np.arange(part.start, part.stop, dtype="<i8").tobytes())
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
        stack.close()
        _put_in_place(scratch, prefix)
    return count, total


def _put_in_place(scratch: str, prefix: str) -> None:
    """Two files cannot be replaced at once. No index is there in between, so no reader pairs old with new."""
    for name in ("bin", "idx"):
        flush(f"{scratch}/{name}")
    moves = [(f"{prefix}.{name}", f"{scratch}/old.{name}") for name in ("idx", "bin")]
    for old, _ in moves:
        if os.path.isdir(old):
            raise TrainprobeError(f"{old} is a folder; choose another name for the output")
    moves = [(old, aside) for old, aside in moves if os.path.lexists(old)]
    moves += [(f"{scratch}/{name}", f"{prefix}.{name}") for name in ("bin", "idx")]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
