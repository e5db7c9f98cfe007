"""A file's text, such that what no edit touches is written back byte for byte."""

from __future__ import annotations

import bisect
import codecs
import contextlib
import re
from typing import NamedTuple

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_DECLARATION = re.compile(rb"(?:[^\r\n]*\r?\n)??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")
LINE_END = re.compile(r"\r\n|\r|\n")


class Encoding(NamedTuple):
    mark: bytes
    name: str

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.name)


def decode(data: bytes) -> tuple[str, Encoding]:
    candidates = [Encoding(mark, name) for mark, name in _MARKS if data.startswith(mark)]
    if declared := _DECLARATION.match(data):
        candidates.append(Encoding(b"", declared[1].decode()))
    for encoding in (*candidates, Encoding(b"", "utf-8"), Encoding(b"", "gb18030")):
        with contextlib.suppress(ValueError, LookupError):
            text = data[len(encoding.mark) :].decode(encoding.name)
            # A lone Western letter and the ASCII after it also make a valid Chinese character.
            is_guess = encoding.name == "gb18030" and encoding not in candidates
            if encoding.encode(text) == data and not (is_guess and not re.search(rb"[\x81-\xfe]{2}", data)):
                return text, encoding
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    return data[len(mark) :].decode("latin-1"), Encoding(mark, "latin-1")


class Lines:
    def __init__(self, text: str) -> None:
        self.text = text
        self.starts = [0, *(end.end() for end in LINE_END.finditer(text))]
        first = LINE_END.search(text)
        self.newline = first[0] if first else "\n"

    def number(self, offset: int) -> int:
        return bisect.bisect_right(self.starts, offset)

    def start_of(self, offset: int) -> int:
        return self.starts[self.number(offset) - 1]

    def end_of(self, offset: int) -> int:
        """Before the line's end."""
        end = LINE_END.search(self.text, offset)
        return end.start() if end else len(self.text)

    def around(self, offset: int) -> str:
        return self.text[self.start_of(offset) : self.end_of(offset)]
