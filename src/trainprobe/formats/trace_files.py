"""The files that a profiler wrote, local or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from isal import isal_zlib as zlib  # twice as fast

from trainprobe.common.decoding import as_utf8, decode
from trainprobe.common.progress import bar
from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.store.folder import RemoteFolder, open_folder

MAX_FILES = 1_000_000
MAX_SIDE_FILE_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 18  # what is parsed from a larger one no longer fits the processor's cache
_RAW_FOLDERS = ("FRAMEWORK", "host", "logs", "mindstudio_profiler_log", "__MACOSX", "cluster_analysis_output")


class File(NamedTuple):
    path: str
    size: int
    changed: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2].lower()

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]


def list_files(location: str | os.PathLike[str]) -> list[File]:
    folder = open_folder(location)
    try:
        if isinstance(folder, RemoteFolder):
            return [File(*entry) for entry in folder.find()]
        return sorted(_walk(os.path.abspath(folder.path)))
    except FileNotFoundError as error:
        raise TrainprobeError(f"{folder.path} does not exist; name a trace, or a folder of traces") from error
    except OSError as error:
        raise TrainprobeError(f"cannot read {folder.path}: {error.strerror or error}; check the path") from error


def _walk(root: str) -> Iterator[File]:
    def described(path: str) -> File:
        status = os.stat(path)
        return File(path, status.st_size, str(status.st_mtime_ns))

    if not os.path.isdir(root):
        file = described(root)
        if os.path.isfile(root):  # a pipe could be read only once
            yield file
        return
    count, visited = 0, set()
    for folder, inner, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        inner[:] = [
            name
            for name in inner
            if name not in _RAW_FOLDERS
            and not name.startswith((".", "device_"))
            and os.path.realpath(os.path.join(folder, name)) not in visited
        ]
        count += len(names)
        if count > MAX_FILES:
            raise TrainprobeError(f"{root} holds more than {MAX_FILES:,} files; name the folder of the profile")
        paths = (os.path.join(folder, name) for name in names if not name.startswith("."))
        yield from (described(path) for path in paths if os.path.isfile(path))


@contextlib.contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    with os_errors(f"cannot read {path}", "check the file"):
        if "://" in path:
            import fsspec

            with fsspec.open(path, "rb", expand=False) as remote:
                yield remote
        else:
            with open(path, "rb") as file:
                yield file


@contextlib.contextmanager
def on_local_disk(path: str) -> Iterator[str]:
    if "://" not in path:
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="trainprobe-") as copy:
        with opened(path) as source:
            shutil.copyfileobj(source, copy)
        copy.flush()
        yield copy.name


def text_blocks(path: str) -> Iterator[bytes]:
    """As UTF-8, unpacked and without a BOM. A damaged archive gives what it can."""
    with opened(path) as file, bar(file.seek(0, os.SEEK_END) >> 20, "MiB") as draw:
        for block in _decoded_blocks(file):
            draw(file.tell() >> 20)
            yield block


def _decoded_blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    first = file.read(_BLOCK_BYTES)
    return as_utf8(_unpacked(first, file) if first.startswith(b"\x1f\x8b") else _plain(first, file))


def _plain(block: bytes, file: BinaryIO) -> Iterator[bytes]:
    while block:
        yield block
        block = file.read(_BLOCK_BYTES)


def _unpacked(packed: bytes, file: BinaryIO) -> Iterator[bytes]:
    unpacker = zlib.decompressobj(31)
    with contextlib.suppress(zlib.IsalError):  # type: ignore[arg-type]  # its stub calls it an instance
        while block := unpacker.decompress(packed, _BLOCK_BYTES) or packed:
            if block is not packed:
                yield block
            if unpacker.eof:
                packed, unpacker = unpacker.unused_data, zlib.decompressobj(31)
            else:
                packed = unpacker.unconsumed_tail
            packed = packed or file.read(_BLOCK_BYTES >> 3)


def read_object(file: File) -> dict[str, Any]:
    """One of the small JSON files beside a trace. Raises ValueError."""
    text = bytearray()
    for block in text_blocks(file.path):
        text += block
        if len(text) > MAX_SIDE_FILE_BYTES:
            raise ValueError("larger than 256 MB")
    try:
        content = json.loads(decode(bytes(text)))
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    if not isinstance(content, dict):
        raise ValueError("not a JSON object")
    return content
