"""A file's text, such that what no edit touches is written back byte for byte."""

from __future__ import annotations

import bisect
import contextlib
import re
import tokenize
from typing import NamedTuple

from trainprobe.common.decoding import encoding_of

LINE_END = re.compile(r"\r\n|\r|\n")


class Encoding(NamedTuple):
    mark: str
    name: str

    def encode(self, text: str) -> bytes:
        return (self.mark + text).encode(self.name)


def decode(data: bytes) -> tuple[str, Encoding]:
    """The text, and an encoding under which it gives the same bytes again."""
    found = encoding_of(data)
    names = [found, f"{found}-be"]  # Python writes UTF-16 and UTF-32 in this machine's byte order
    with contextlib.suppress(SyntaxError):
        # It takes the line itself for UTF-8, which the interpreter does not.
        head = (line.decode("ascii", "ignore").encode() for line in data[:4096].splitlines())
        if (declared := tokenize.detect_encoding(head.__next__)[0]) != "utf-8":
            names.insert(0, declared)
    for name in names:
        with contextlib.suppress(ValueError, LookupError):
            if (text := data.decode(name)).encode(name) == data:
                mark = "\ufeff" if text.startswith("\ufeff") else ""
                return text.removeprefix(mark), Encoding(mark, name)
    return data.decode("latin-1"), Encoding("", "latin-1")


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
