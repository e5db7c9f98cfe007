"""Bytes to text. Every reader of other people's files asks here, so that all read the same text."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
# With more candidates, a short line such as `# café` is taken for Cyrillic or Hebrew.
_USUAL = (*UNICODE, "cp1252", "gb18030")
_ASCII_LINE = re.compile(rb"(?m)^[\t\r -~]*\n")


def encoding_of(data: bytes, among: Iterable[str] = _USUAL) -> str:
    import chardet  # not on every command's start

    # Lines of plain ASCII are no evidence, and would outweigh one Chinese comment in a long script.
    sample = _ASCII_LINE.sub(b"", data)
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=among, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] or "utf-8"


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace")


def as_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """A stream, for searching as bytes. Only UTF-16 and UTF-32 are converted: `decode` the lines that are found."""
    rest = iter(blocks)
    first = next(rest, b"")
    encoding = json.detect_encoding(first)  # by the BOM; chardet would double the memory of each reading process
    if encoding not in ("utf-16", "utf-32"):
        converted: Iterable[bytes] = itertools.chain([first.removeprefix(codecs.BOM_UTF8)], rest)
    else:
        converted = (text.encode() for text in codecs.iterdecode(itertools.chain([first], rest), encoding, "replace"))
    yield from filter(None, converted)
