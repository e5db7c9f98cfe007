"""What was slow to work out, kept on the analyst's disk. Losing any of it costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import pathlib
import time
import zlib
from collections.abc import Callable
from typing import BinaryIO

VARIABLE = "TRAINPROBE_CACHE"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 10 << 30
_CHECKSUM_BYTES = 4
_SUFFIXES = (".parquet", ".summary", ".lanes", ".answer", ".partial")


def cache_folder() -> pathlib.Path | None:
    chosen = os.environ.get(VARIABLE)
    if chosen is not None and chosen.lower() == "off":
        return None
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainprobe")
    return pathlib.Path(chosen or usual, "traces")


@functools.cache
def code_version(package: str) -> list[int]:
    """Changes with any file of that part of trainprobe."""
    return sorted(path.stat().st_mtime_ns for path in (pathlib.Path(__file__).parents[1] / package).rglob("*.py"))


def path_for(key: object, suffix: str) -> pathlib.Path | None:
    digest = hashlib.sha256(repr(key).encode(errors="replace")).hexdigest()
    return (folder := cache_folder()) and folder / f"{digest[:32]}{suffix}"


def keep(path: pathlib.Path | None, write: Callable[[pathlib.Path], object]) -> None:
    if path is None:
        return
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write(partial)
        with open(partial, "r+b") as file:
            file.write(_checksum(file, partial.stat().st_size))
        partial.replace(path)
    except (OSError, UnicodeError, OverflowError):
        with contextlib.suppress(OSError):
            partial.unlink()


def kept(path: pathlib.Path | None) -> memoryview | None:
    """What `keep` wrote, mapped from the disk. None if it is absent or has changed."""
    if path is not None:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            if size > 0 and _checksum(file, size) == file.read():
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    return None


def _checksum(file: BinaryIO, size: int) -> bytes:
    """It follows the content. Read, and not mapped: a pass through the map would count as this process's memory."""
    checksum = 0
    while block := file.read(min(1 << 20, size - file.tell())):
        checksum = zlib.crc32(block, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def prune() -> None:
    """The oldest go first."""
    folder, total = cache_folder(), 0
    with contextlib.suppress(OSError):
        files = [(path.stat(), path) for path in folder.iterdir()] if folder else []
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            is_ours = path.suffix in _SUFFIXES and len(path.name.partition(".")[0]) == 32
            if is_ours and (total > _KEPT_BYTES or time.time() - status.st_mtime > _KEPT_SECONDS):
                path.unlink()
