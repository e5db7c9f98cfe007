"""A log without its secrets, for another machine. Every line keeps its place and its length."""

from __future__ import annotations

import bisect
import io
import re
from collections.abc import Callable, Sequence
from typing import BinaryIO

from trainprobe.common.redaction import REDACTED, Redactor

_BLOCK_BYTES = 1 << 20
_KEY_BOUNDARY = re.compile(rb"-----(BEGIN|END) [A-Z ]*PRIVATE KEY")
_KEY_LINE = re.compile(rb"[A-Za-z0-9+/=]{16,}|[A-Za-z0-9+/]*=+(?=\s*$)")


def redactor_for(command: Sequence[str]) -> Redactor:
    """A script may print a secret that its command gave it, without the name."""
    redactor = Redactor()
    for before, word in zip(["", *command], command, strict=False):
        redactor.learn(*word.partition("=")[::2])
        if before.startswith("-") and "=" not in before:
            redactor.learn(before, word)
    return redactor


class Masks:
    """The places of the secrets in a file that only grows, so that each line is searched once."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._lines: list[tuple[int, bytes]] = []  # the offset of each that changes, and what it becomes
        self._is_in_key = False
        self.size = 0  # searched so far

    def search(self, file: BinaryIO, size: int, on_progress: Callable[[], None], *, is_final: bool) -> None:
        """An unfinished line waits: half of a secret would not be known as one."""
        while self.size < size:
            file.seek(self.size)
            block = file.read(min(_BLOCK_BYTES, size - self.size))
            end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
            if len(block) == _BLOCK_BYTES:
                end = end or block.rfind(b" ") + 1 or len(block)
            elif is_final:
                end = len(block)
            if not end:
                return
            for line in block[:end].splitlines(keepends=True):
                if (masked := self._masked(line)) != line:
                    self._lines.append((self.size, masked))
                self.size += len(line)
            on_progress()

    def _masked(self, line: bytes) -> bytes:
        body = line.rstrip(b"\r\n")
        text = body.decode(errors="surrogateescape")
        if (redacted := self._redactor.text(text)) != text:
            forms = (form.encode(errors="surrogateescape") for form in (redacted, redacted.replace(REDACTED, "*")))
            body = next((form for form in forms if len(form) <= len(body)), b"").ljust(len(body))
        if self._is_in_key:
            body = _KEY_LINE.sub(lambda match: b"*" * len(match[0]), body)
        if boundaries := _KEY_BOUNDARY.findall(line):
            self._is_in_key = boundaries[-1] == b"BEGIN"
        return body + line[len(body) :]

    def applied(self, start: int, data: bytes) -> bytes:
        """To the bytes that the file has from `start` on."""
        result = bytearray(data)
        first = max(bisect.bisect(self._lines, (start, b"")) - 1, 0)
        for offset, line in self._lines[first : bisect.bisect(self._lines, (start + len(data), b""))]:
            part, place = line[max(start - offset, 0) : start + len(data) - offset], max(offset - start, 0)
            result[place : place + len(part)] = part
        return bytes(result)


class MaskedFile(io.BufferedReader):
    masks: Masks | None = None

    def read(self, size: int | None = -1) -> bytes:
        start, data = self.tell(), super().read(size)
        return self.masks.applied(start, data) if self.masks else data
