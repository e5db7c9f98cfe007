"""Finding and reading a text file as people save it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from trainprobe.common.decoding import decode
from trainprobe.errors import TrainprobeError, os_errors

MAX_BYTES = 2 << 20


def locate(path: str, folders: Sequence[str]) -> str | None:
    """In one of `folders`, or else in a folder above the last."""
    if "\0" in path:
        return None
    tried = list(folders)
    while tried[-1] != (parent := os.path.dirname(tried[-1])):
        tried.append(parent)
    places = (os.path.normpath(os.path.join(folder, os.path.expanduser(path))) for folder in tried)
    return next((place for place in places if os.path.exists(place)), None)


def read_text(path: str) -> str:
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise TrainprobeError(f"{path} {problem}; check the path")
    with os_errors(f"cannot read {path}", "check its permissions"), open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise TrainprobeError(f"{path} is larger than {MAX_BYTES >> 20} MiB; pass the file that holds the settings")
    text = decode(data).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n"
    if "\0" in text:
        raise TrainprobeError(f"{path} is not a text file; save it as UTF-8")
    return text
