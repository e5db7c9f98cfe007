"""The documents of text and JSONL files, one at a time."""

from __future__ import annotations

import dataclasses
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator

from trainprobe.common.decoding import UNICODE, encoding_of
from trainprobe.errors import TrainprobeError

MAX_DOCUMENT = 64 << 20  # characters


def is_text(path: str) -> bool:
    return bool(re.search(r"(?i)\.(txt|text|md|rst|json|jsonl|ndjson)(\.gz)?$", path))


@dataclasses.dataclass
class Dropped:
    """The rows of JSONL that have no text, and the files that have none."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place

    def __str__(self) -> str:
        return f"{self.count:,} row(s) or file(s) without text, the first at {self.first}"


def read_documents(path: str, key: str, unit: str, dropped: Dropped | None = None) -> Iterator[str]:
    """`unit` says what a document of plain text is: a line, a paragraph or the file."""
    dropped, has_rows = dropped or Dropped(), False
    texts: Iterator[tuple[str, str]]
    if re.search(r"(?i)\.(json|jsonl|ndjson)(\.gz)?$", path):
        rows = ((f"{path}:{number}", line) for number, line in _lines(path) if line.strip())
        texts = ((place, _text_of(line, key, place)) for place, line in rows)
    else:
        texts = ((path, text) for text in _joined(path, unit) if text.strip())
    for place, text in texts:
        has_rows = True
        if text.strip():
            yield text
        else:
            dropped.add(place)
    if not has_rows:
        dropped.add(path)


def _lines(path: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            # Only Unicode: a wrong guess at another encoding would garble the training data unseen.
            text = io.TextIOWrapper(file, encoding_of(file.peek(4)[:4], UNICODE), "surrogateescape")
            while line := text.readline(MAX_DOCUMENT + 1):
                number += 1
                if len(line) > MAX_DOCUMENT:
                    raise TrainprobeError(f"{path}:{number} is longer than {MAX_DOCUMENT:,} characters; split it")
                if re.search("[\0\udc80-\udcff]", line):
                    raise UnicodeError
                yield number, line.removeprefix("\ufeff")  # files that were joined have one in the middle
    except UnicodeError as error:
        raise TrainprobeError(f"{path}:{max(number, 1)} is not UTF-8 text; convert the file, as with iconv") from error
    except (OSError, EOFError, zlib.error) as error:
        raise TrainprobeError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}; check the file"
        ) from error


def _joined(path: str, unit: str) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for number, line in _lines(path):
        if line.strip() or unit == "file":
            held.append(line)
            size += len(line)
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield "".join(held).rstrip("\n")
            held, size = [], 0
        if size > MAX_DOCUMENT:
            raise TrainprobeError(
                f"{path}:{number}: a {unit} is longer than {MAX_DOCUMENT:,} characters; use `--documents line`"
            )
    yield "".join(held).rstrip("\n")


def _text_of(line: str, key: str, place: str) -> str:
    try:
        row = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise TrainprobeError(
            f"{place} is not JSON ({getattr(error, 'msg', 'too deep')}); write one object on each line"
        ) from error
    if not isinstance(row, dict):
        raise TrainprobeError(f'{place} is not a JSON object; write {{"{key}": "..."}} on each line')
    name = key if key in row else next((name for name in row if name.strip().lower() == key.lower()), None)
    if name is None or not isinstance(row[name], str | None):
        raise TrainprobeError(
            f"{place} has no text under {key!r} (its keys are {list(row)[:8]}); name the key with `--json-key`"
        )
    return re.sub("[\ud800-\udfff]", "\ufffd", row[name] or "")  # half of a pair, which JSON allows and UTF-8 does not
