"""Copying the logs to an object store while the job runs. They stay on the disk as well.

Secrets are masked in the copy, in which every line keeps its place and its length.
"""

from __future__ import annotations

import bisect
import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from trainprobe.common.redaction import REDACTED, Redactor
from trainprobe.store.folder import RemoteFolder

_BLOCK_BYTES = 1 << 20
_KEY_BOUNDARY = re.compile(rb"-----(BEGIN|END) [A-Z ]*PRIVATE KEY")
_KEY_LINE = re.compile(rb"[A-Za-z0-9+/=]{16,}|[A-Za-z0-9+/]*=+(?=\s*$)")

ROUND_SECONDS = 5.0
PATIENCE_SECONDS = 20.0  # at the end, without a byte sent
_OWN_RECORD = re.compile(r"/(node_\d+|rank_\d+/(state|exception|record|flight_recorder))\.json$")
_SHARE_OF_TIME = 0.05  # an object cannot be appended to, so a large log is sent less often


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


def spool_for(url: str) -> str:
    parts = (re.sub(r"[^\w.-]|^\.+$", "_", part) for part in url.partition("://")[2].split("/") if part)
    return os.path.join("output", "spool", *parts)


class Uploader:
    def __init__(
        self,
        remote: RemoteFolder,
        root: str,
        paths: Callable[[], list[str]],
        say: Callable[[str], None],
        redactor: Redactor,
    ) -> None:
        self._remote, self._root, self._paths, self._say = remote, root, paths, say
        self._redactor = redactor
        self._masks: dict[tuple[str, int], Masks] = {}  # by path and inode
        self._sent: dict[str, tuple[int, int]] = {}
        self._not_before: dict[str, float] = {}
        self._problem = ""
        self._last_progress = 0.0
        self._is_complete = False
        self._is_last = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> bool:
        self._note_progress()
        self._is_last.set()
        while self._thread.is_alive() and time.monotonic() < self._last_progress + PATIENCE_SECONDS:
            self._thread.join(0.2)
        if not self._is_complete:
            problem = self._problem or "no answer"
            self._say(f"the logs did not all reach {self._remote.path} ({problem}); they are in {self._root}")
        return self._is_complete

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_last.wait(ROUND_SECONDS)
            try:
                for path in self._files():
                    self._send(path, is_last)
            except OSError as error:
                problem = " ".join(str(error).split())[:200]
                if not self._problem and not is_last:
                    self._say(
                        f"cannot upload to {self._remote.path} ({problem}); "
                        f"the job continues, and its logs are in {self._root}"
                    )
                self._problem = problem
            else:
                self._problem, self._is_complete = "", is_last

    def _files(self) -> Iterator[str]:
        # The node's file goes last: its ending tells a reader that the rest is there.
        for path in sorted(self._paths(), key=lambda path: path.endswith(".json")):
            if os.path.isfile(path):
                yield path
            for parent, _, names in os.walk(path):
                files = (os.path.join(parent, name) for name in names if not name.startswith("."))
                yield from (file for file in files if not os.path.islink(file))

    def _send(self, path: str, is_last: bool) -> None:
        began = time.monotonic()
        try:
            file = MaskedFile(io.FileIO(path))
        except OSError:
            return  # rotated, or set aside for a restart
        with file:
            status = os.fstat(file.fileno())
            version, size, is_large = (status.st_size, status.st_mtime_ns), status.st_size, status.st_size > 1 << 20
            if self._sent.get(path) == version or (not is_last and began < self._not_before.get(path, 0)):
                return
            # Our own records hold no secret, and have a checksum. A dump is no text.
            if not _OWN_RECORD.search(path) and (path.endswith((".log", ".txt")) or b"\0" not in file.read(1024)):
                masks = self._masks.get((path, status.st_ino))
                if masks is None or masks.size > size or not (is_large and path.endswith((".log", ".txt"))):
                    masks = self._masks[path, status.st_ino] = Masks(self._redactor)
                masks.search(file, size, self._note_progress, is_final=is_last)
                file.masks, size = masks, masks.size
            file.seek(0)
            self._remote.upload(os.path.relpath(path, self._root), file, size, self._note_progress)
        self._note_progress()
        self._sent[path] = size, status.st_mtime_ns
        self._not_before[path] = began + (time.monotonic() - began) / _SHARE_OF_TIME if is_large else 0
