"""A JSON object with a checksum of its content, which an editor's spacing or encoding does not change."""

from __future__ import annotations

import json
import zlib
from typing import Any

_KEY = "crc32"


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({name: content[name] for name in content if name != _KEY}, sort_keys=True).encode())


def with_checksum(content: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(content, default=vars))
    return json.dumps(plain | {_KEY: _checksum(plain)})


def verify(content: dict[str, Any], *, is_required: bool) -> None:
    if (is_required or _KEY in content) and content.get(_KEY) != _checksum(content):
        raise ValueError("it has changed since it was written")
