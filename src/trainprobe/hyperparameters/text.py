"""Reading a text file as people save it."""

from __future__ import annotations

import codecs
import os

from trainprobe.errors import TrainprobeError

MAX_BYTES = 2 << 20


def read_text(path: str) -> str:
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise TrainprobeError(f"{path} {problem}; check the path")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TrainprobeError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if len(data) > MAX_BYTES:
        raise TrainprobeError(f"{path} is larger than {MAX_BYTES >> 20} MiB; pass the file that holds the settings")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        lines = data.decode("utf-16", "replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    else:
        lines = [_decoded(line) for line in data.removeprefix(codecs.BOM_UTF8).splitlines()]
    text = "\n".join(lines) + "\n"
    if "\0" in text:
        raise TrainprobeError(f"{path} is not a text file; save it as UTF-8")
    return text


def _decoded(line: bytes) -> str:
    """Line by line, since a file that two editors have touched may hold both encodings."""
    for encoding in ("utf-8", "gb18030"):
        try:
            return line.decode(encoding)
        except UnicodeDecodeError:
            continue
    return line.decode("cp1252", "replace")
