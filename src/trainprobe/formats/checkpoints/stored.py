"""A tensor that is still on disk, and its bytes as NumPy values."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.errors import TrainprobeError

Array = NDArray[Any]
MAX_INDEX_BYTES = 256 << 20  # of what lists a file's tensors
MAX_ENTRIES = 2_000_000
_NATIVE = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()
_STORED_AS = {name: name for name in _NATIVE} | {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]  # a float type that NumPy lacks comes as one that holds it exactly


Tensors = dict[str, Stored]


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Whatever a file's content makes a parser raise, it becomes one line."""
    try:
        yield
    except OSError as error:
        reason = f"cannot read {error.filename or path}: {error.strerror or error}"
        raise TrainprobeError(f"{reason}; check the path, or copy it again") from error
    except MemoryError as error:
        raise TrainprobeError(f"{path} has a tensor that does not fit in memory; use a larger machine") from error
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        EOFError,
        RuntimeError,
        struct.error,
    ) as error:
        reason = " ".join(str(error).split())[:120] or "it ends early"
        raise TrainprobeError(f"{path} is damaged ({reason}); copy or save it again") from error


def stored(path: str, shape: Sequence[int], dtype: str, read: Callable[[], Array]) -> Stored:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape is not made of sizes")
    width(dtype, path)

    def guarded() -> Array:
        with reading(path):
            return read().reshape(shape)

    return Stored(tuple(shape), dtype, guarded)


def width(dtype: str, path: str) -> int:
    if dtype not in _STORED_AS:
        raise TrainprobeError(f"{path} has a tensor of type {dtype[:40]}, which is not supported; save it as floats")
    return np.dtype(_STORED_AS[dtype]).itemsize


def check_size(shape: Sequence[int], dtype: str, size: int, path: str) -> None:
    if math.prod(shape) * width(dtype, path) != size:
        raise ValueError("a tensor's bytes do not fit its shape")


def read_span(file: IO[bytes], start: int, size: int) -> bytes:
    if min(start, size) < 0 or start + size > file.seek(0, os.SEEK_END):
        raise ValueError("it ends early")
    file.seek(start)
    return file.read(size)


def decode(data: bytes, dtype: str) -> Array:
    raw: Array = np.frombuffer(data, np.dtype(_STORED_AS[dtype]).newbyteorder("<"))
    if dtype == "bfloat16":
        return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    if dtype == "float8_e5m2":
        return np.left_shift(raw, 8, dtype=np.uint16).view(np.float16)
    if dtype == "float8_e4m3fn":
        codes = np.arange(128)
        magnitudes = np.where(codes < 8, codes * 2.0**-9, (8 + codes % 8) * 2.0 ** (codes // 8 - 10))
        magnitudes[-1] = np.nan
        return np.concatenate([magnitudes, -magnitudes]).astype(np.float16)[raw]
    return raw
