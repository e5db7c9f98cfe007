"""Reading a log as a stream, and taking its lines apart: the platform's prefix, the rank, the time, and progress."""

from __future__ import annotations

import collections
import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.common.decoding import as_utf8, decode
from trainprobe.errors import TrainprobeError

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\[[0-9;]{1,8}m")  # a web page's copy has lost the escapes
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = (
    rf"\d{{4}}[-/]\d\d[-/]\d\d[T _-]{_CLOCK}(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?"
    rf"|(?:[A-Z][a-z]{{2}} ){{1,2}} ?\d\d? {_CLOCK}(?: (?:[A-Z]{{3,4}} )?\d{{4}})?"
    rf"|(?:\d\d[-/]\d\d(?:[-/]\d{{2,4}})? )?{_CLOCK}|1\d{{9}}(?:\d{{3}}|\.\d+)?"
)
_LABELS = (
    r" *\d{1,7}:(?: |$)",  # srun --label
    r"(?=[a-z.-]*\d)[a-z0-9][a-z0-9.-]{0,80}:(?: |$)",  # pdsh
    r"\[[\w,:.-]{1,80}\]<std\w+>: ?|\[\d{1,7}\](?: |$)",  # mpirun, horovodrun and mpiexec
    r"\[pod/[^\]]{1,300}\] ?",  # kubectl logs --prefix
    r"[\w.-]{1,253}(?= +\d+/\d+ +OOMKilled)",  # kubectl get pods
    r"\([^()]{0,120}\bpid=\d+[^()]{0,80}\) ?",  # Ray, SkyPilot and vLLM
    r"[\w.-]{0,80}\d +\|(?: |$)",  # Docker Compose
    r"[\w.-]{1,80} [\w./@-]{1,80}\[\d+\]:(?: |$)",  # syslog and journald
)
_PART = re.compile(
    r"\[rank(?P<rank>\d{1,7})\]: ?|\[(?!rank\d)[a-z_]+(?P<local>\d{1,7})(?:\|\d+)?\]:"  # PyTorch; torchrun --tee
    rf"|\[?(?:{_STAMP})\]?:?(?:[ \t]|$)|std(?:out|err) [FP](?: |$)|(?P<label>{'|'.join(_LABELS)})"
)
_MOST_PARTS = 8
_RECORD = re.compile(  # JSON, or logfmt
    r'\{(?:"[^\n]{0,600}?[,{] ?)??"(?:log|message|MESSAGE|msg|textPayload)": ?"|(?:\w+=(?:"[^"]*"|[^" ]*) ){1,12}?msg="'
)
_JSON_STRING = re.compile(r'(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*')
_RAY_REPEATS = re.compile(r" \[repeated \d+x across cluster\].*")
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
LONG_AFTER = 10  # lines of one process
_NO_PROGRESS = re.compile(r'\[INFO\] [A-Z_]+\(|  File "|    [a-z_^~]|.*(Error|ERROR|srun: |slurmstepd)')
_IN_TRACEBACK = re.compile(rb'(?:\[rank\d+\]: )?(?:  File "|    [a-z_^~])')  # the usual case, and quick to tell
_PROGRESS = re.compile(
    rb"(?i)\b(?:step|iter|iteration|epoch|loss)\W{1,6}\d|\d+/\d+ \["
    rb"|(?:training|train) (?:is )?(?:finished|complete|done)"
)
_FINISHED = re.compile(
    rb"(?i)(?:training|train) (?:is )?(?:finished|complete|done)|finished training|after training is done"
    rb"|\b(?:step|iter|iteration):? +(\d+) ?/ *\1\b|train_runtime|exits successfully|Successfully completed"
    rb"|max_(?:steps|epochs)=\d+` reached|worker group successfully finished|Job '[^']*' succeeded"
)


class Line(NamedTuple):
    process: str  # the same for all lines of one process
    rank: int | None  # only one that PyTorch or torchrun gave
    text: str


def unescaped(text: str) -> str:
    """The rest of a JSON string, as far as it is there."""
    match = _JSON_STRING.match(text)
    return str(json.loads(f'"{match[0] if match else ""}"', strict=False))


def split_prefix(line: str) -> Line:
    if record := _RECORD.match(line):  # as Docker and log collectors store a line
        line = unescaped(line[record.end() :])
    if "\x1b" in line or "[0m" in line:
        line = _COLOURS.sub("", line)
    found = _split_from(line, 0)
    if not found.process.startswith("[rank") and (late := line.rfind("[rank")) > 0:  # as after a progress bar
        later = _split_from(line, late)
        found = later if later.rank is not None else found
    return found


def _split_from(line: str, place: int) -> Line:
    labels, rank, local = [], None, None
    for _ in range(_MOST_PARTS):
        if (part := _PART.match(line, place)) is None:
            break
        place, rank, local = part.end(), part["rank"] or rank, part["local"] or local
        if part["label"] or part["local"]:
            labels.append(part[0].strip())
    text = line[place:].rstrip()
    text = _RAY_REPEATS.sub("", text) if " [repeated " in text else text
    if rank:
        return Line(f"[rank{rank}]", int(rank), text)
    return Line(" ".join(labels), int(local) if local else None, text)


def patterns_for(lead: str) -> list[re.Pattern[str]]:
    """For a prefix that is not known here: with any time in it, and failing that, with any numbers."""
    between_times = [re.escape(part) for part in re.split(_STAMP, lead.rstrip())]
    between_numbers = [re.escape(part) for part in re.split(r" *\d+", lead.rstrip())]
    gap = f"(?:{re.escape(lead[len(lead.rstrip()) :])}|$)"
    forms = (f"(?:{_STAMP})".join(between_times), r" *\d+".join(between_numbers))
    return [re.compile(form + gap) for form in dict.fromkeys(forms)]


def without_times(lead: str) -> str:
    return re.sub(_STAMP, "", lead).strip()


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


def shows_the_end(tail: bytes) -> bool:
    """Of the whole training: the last step of an epoch is not, if more steps follow."""
    ends = [match.end() for match in _FINISHED.finditer(tail)]
    return bool(ends) and not any(map(_PROGRESS.search, tail[ends[-1] :].splitlines()[1:]))


def last_progress(data: bytes, start: int, base: int) -> dict[str, list[int]]:
    """For each process, the offsets of its last such lines, from the end, until one process has LONG_AFTER."""
    found: dict[str, list[int]] = collections.defaultdict(list)
    end = len(data)
    while end > start:
        begin = max(data.rfind(b"\n", start, end - 1) + 1, start)
        line, end = data[begin:end], begin
        if _IN_TRACEBACK.match(line) or not _PROGRESS.search(line):
            continue
        process, _, text = split_prefix(line[:2000].decode(errors="replace"))
        if not _NO_PROGRESS.match(text):
            count = len(_PROGRESS.findall(line)) if b"\r" in line[:-2] else 1
            found[process] += [base + begin] * min(count, LONG_AFTER)
            if len(found[process]) >= LONG_AFTER:
                break
    return dict(found)
