"""The checksums that stored files carry. A file of format version 1 may have none, and is then taken as it is."""

from __future__ import annotations

import json
import zlib
from typing import Any

import msgspec

KEY = "checksum"
_PREFIX, _BLANK = b"trainprobe crc32:", b"00000000"
# For the metadata of a Parquet file, an Arrow batch or a safetensors file. `seal` fills it in.
UNSEALED = {KEY: (_PREFIX + _BLANK).decode()}
WRONG = "cut short or changed: its checksum is wrong"


def _crc_around(data: bytes, start: int) -> bytes:
    view = memoryview(data)
    return b"%08x" % zlib.crc32(view[start + len(_BLANK) :], zlib.crc32(view[:start]))


def seal(data: bytes) -> bytes:
    """Puts the checksum of all other bytes in the place that `UNSEALED` has left, so other programs still read it."""
    start = data.rindex(_PREFIX) + len(_PREFIX)
    return data[:start] + _crc_around(data, start) + data[start + len(_BLANK) :]


def checked(data: bytes) -> bytes:
    """Raises ValueError if sealed bytes have changed."""
    start = data.rfind(_PREFIX) + len(_PREFIX)
    if start >= len(_PREFIX) and data[start : start + len(_BLANK)] != _crc_around(data, start):
        raise ValueError(WRONG)
    return data


def of_file(path: str) -> int:
    """Read in blocks, and not mapped: a pass through a map would count as this process's memory."""
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def count_seals(data: bytes) -> int:
    return data.count(_PREFIX)


def _crc_of_json(content: dict[str, Any]) -> int:
    """Of the values and not of the text, which an editor or git may give a BOM or other line ends."""
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())


def sealed_json(content: dict[str, Any]) -> bytes:
    sealed = {**content, KEY: _crc_of_json(content)}
    try:  # Python's own encoder is ten times slower if it has to indent
        return msgspec.json.format(json.dumps(sealed).encode(), indent=1)
    except msgspec.DecodeError:  # NaN or infinity
        return json.dumps(sealed, indent=1).encode()


def check_json(content: dict[str, Any]) -> None:
    """Takes the checksum out. Raises ValueError if the rest has changed."""
    if KEY in content and content.pop(KEY) != _crc_of_json(content):
        raise ValueError(f"its `{KEY}` is wrong; remove that key if you edited the file")
