"""Work on a data set that is done once, by whichever rank comes first, and kept on disk."""

from __future__ import annotations

import hashlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.errors import TrainprobeError, notify, os_errors
from trainprobe.store import checksums
from trainprobe.store.checkpoint import flush
from trainprobe.train.data.indexed import Array
from trainprobe.train.locks import locked

_VERSION = 2
_CHECKSUMS = "checksums.json"


class Cache:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._verified: set[str] = set()

    def entry(self, kind: str, depends_on: Any, build: Callable[[str], object]) -> str:
        """A folder that `build` has filled. One that is damaged is built again."""
        digest = hashlib.sha256(json.dumps([_VERSION, depends_on]).encode()).hexdigest()[:24]
        path = os.path.join(self._folder, f"{kind}-{digest}")
        if path not in self._verified and not _is_whole(path):
            with os_errors(f"cannot write to {self._folder}", "choose another `output_dir` or `path_to_cache`"):
                os.makedirs(self._folder, exist_ok=True)
                with locked(f"{path}.lock"):  # it only saves work
                    if not _is_whole(path):
                        self._build(path, build)
        self._verified.add(path)
        return path

    def _build(self, path: str, build: Callable[[str], object]) -> None:
        with tempfile.TemporaryDirectory(".partial", ".", self._folder) as scratch:
            os.mkdir(built := os.path.join(scratch, "entry"))
            build(built)
            stated = {name: checksums.of_file(os.path.join(built, name)) for name in os.listdir(built)}
            pathlib.Path(built, _CHECKSUMS).write_text(json.dumps(stated))
            for name in os.listdir(built):
                flush(os.path.join(built, name))
            try:
                if os.path.lexists(path) and not _is_whole(path):
                    notify(f"the cache entry {path} was damaged, and has been built again")
                    os.rename(path, os.path.join(scratch, "damaged"))
                os.rename(built, path)
            except OSError:
                if not _is_whole(path):  # where there are no locks, another rank may have been faster
                    raise


def _is_whole(folder: str) -> bool:
    try:
        stated = dict(json.loads(pathlib.Path(folder, _CHECKSUMS).read_bytes()))
        return all(checksums.of_file(os.path.join(folder, name)) == stated[name] for name in stated)
    except (OSError, ValueError, TypeError):
        return False


def new_array(folder: str, name: str, dtype: str, length: int) -> Array:
    """An array in a file. A map on a full disk would end in SIGBUS, so the space is checked first."""
    size = length * np.dtype(dtype).itemsize
    if size > shutil.disk_usage(folder).free:
        raise OSError(0, f"an index of the data set needs {size:,} bytes")
    return np.asarray(np.lib.format.open_memmap(os.path.join(folder, f"{name}.npy"), "w+", dtype, (length,)))


def stored_array(folder: str, name: str) -> Array:
    try:
        return np.asarray(np.load(os.path.join(folder, f"{name}.npy"), mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise TrainprobeError(f"the cached index in {folder} is damaged; delete that folder") from error
