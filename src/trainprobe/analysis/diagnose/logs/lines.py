"""Reading a log as a stream, and taking apart the lines that matter."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator

from trainprobe.analysis.diagnose.logs.prefixes import split_prefix
from trainprobe.common.decoding import as_utf8, decode
from trainprobe.errors import TrainprobeError

BLOCK_BYTES = 1 << 20
_LAST_BYTES = 64 << 10
_FRAMEWORK_LINE = re.compile(r"\[[IW]\d* |\[[A-Z]+\] ?[A-Z_]+\(\d|.{,80} NCCL INFO ")
_BINARY = bytes([*range(7), *range(14, 27)])
_RANK_IN_TEXT = re.compile(r"[\[ ]Rank (\d+)\]|RankID: ?(\d+)|rankNum\[\d+\], rank\[(\d+)\]")
_TIME = re.compile(r"(?:\d{4}-(\d\d)-(\d\d)[ T_-]|\b[IWEF](\d\d?)(\d\d) )(\d\d):(\d\d):(\d\d(?:\.\d{1,6})?)")
FRAMEWORK_CHATTER = re.compile(
    r"(?:\[rank\d+\]:)?(?:\[(?:INFO|DEBUG|EVENT|TRACE)\] ?[A-Z_]+\(\d+[,:]|\[I\d* [^\]]*\.(?:cpp|cc|hpp):\d+\])"
    r"|.{,80} NCCL INFO "
)


def blocks_of(path: str, limit: int | None = None) -> Iterator[bytes]:
    """As UTF-8, whether the file is compressed or UTF-16. Nothing of a binary file."""
    try:
        with open(path, "rb") as raw:
            file: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if os.pread(raw.fileno(), 2, 0) == b"\x1f\x8b" else raw
            blocks = as_utf8(_raw_blocks(file, limit))
            first = next(blocks, b"")
            head = first[:1024].lstrip(b"\0")  # a log that was truncated in use begins with zeros
            if first and len(head) - len(head.translate(None, _BINARY)) <= len(head) / 50 + 1:
                yield first
                yield from blocks
    except (OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise TrainprobeError(f"cannot read {path} ({reason}); copy it again, or move it away") from error


def _raw_blocks(file: io.BufferedIOBase, limit: int | None) -> Iterator[bytes]:
    done = 0
    while block := _read(file, None if limit is None else limit - done):
        done += len(block)
        yield block


def _read(file: io.BufferedIOBase, limit: int | None) -> bytes:
    pieces, missing = [], BLOCK_BYTES if limit is None else min(BLOCK_BYTES, limit)
    with contextlib.suppress(EOFError):  # a compressed log whose writer was killed
        while missing and (piece := file.read1(missing)):
            pieces.append(piece)
            missing -= len(piece)
    return b"".join(pieces)


def line_number(path: str, offset: int) -> int:
    number = 1
    for block in blocks_of(path):
        number += block.count(b"\n", 0, offset)
        offset -= len(block)
        if offset <= 0:
            break
    return number


def last_words(path: str, size: int) -> tuple[int, str]:
    """The offset and text of the last line before `size` that is not a framework's own."""
    with open(path, "rb") as file:
        file.seek(start := max(size - _LAST_BYTES, 0))
        lines = file.read(size - start).splitlines(keepends=True)
    for raw in reversed(lines):
        size -= len(raw)
        text = split_prefix(decode(raw)).text.strip()
        if text and not _FRAMEWORK_LINE.match(text):
            return max(size, 0), text[:300]
    return 0, ""


def rank_in(text: str) -> int | None:
    match = _RANK_IN_TEXT.search(text)
    digits = match[match.lastindex or 0] if match else ""
    return int(digits) if 0 < len(digits) < 8 else None


def time_in(text: str) -> float | None:
    """Seconds that only order lines: some formats have no year."""
    if not (match := _TIME.search(text, 0, 200)):
        return None
    month, day, hour, minute, second = (float(part) for part in match.groups() if part is not None)
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second
