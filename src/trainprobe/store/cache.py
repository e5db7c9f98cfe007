"""What was slow to work out, kept on the analyst's disk. Losing any of it costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pathlib
import time
from collections.abc import Callable

VARIABLE = "TRAINPROBE_CACHE"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 10 << 30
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
        partial.replace(path)
    except (OSError, UnicodeError, OverflowError):
        with contextlib.suppress(OSError):
            partial.unlink()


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
