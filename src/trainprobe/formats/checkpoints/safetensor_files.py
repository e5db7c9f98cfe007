"""A safetensors file. Its own library gives NumPy no bfloat16."""

from __future__ import annotations

import functools
import json
import os
import re

from trainprobe.formats.checkpoints.stored import MAX_INDEX_BYTES, Array, Tensors, check_size, decode, read_span, stored

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_NAMED = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def read_safetensors(path: str) -> Tensors:
    with open(path, "rb") as file:
        length = int.from_bytes(read_span(file, 0, 8), "little")
        if length > MAX_INDEX_BYTES:
            raise ValueError(f"its header is larger than {MAX_INDEX_BYTES >> 20} MiB")
        header = json.loads(read_span(file, 8, length))
    header.pop("__metadata__", None)
    tensors, data_size = {}, os.path.getsize(path) - 8 - length
    for name, entry in header.items():
        dtype, (start, stop) = _dtype(entry["dtype"]), entry["data_offsets"]
        tensors[name] = stored(
            path, entry["shape"], dtype, functools.partial(_read, path, 8 + length + start, stop - start, dtype)
        )
        check_size(entry["shape"], dtype, stop - start, path)
        if start < 0 or stop > data_size:
            raise ValueError("it ends early")
    return tensors


def _dtype(code: str) -> str:
    match = re.fullmatch(r"(BF|[FIUC])(\d+)", code)
    return _KINDS[match[1]] + match[2] if match else _NAMED.get(code, code)


def _read(path: str, start: int, size: int, dtype: str) -> Array:
    with open(path, "rb") as file:
        return decode(read_span(file, start, size), dtype)
