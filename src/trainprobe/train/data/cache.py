"""Work on a data set that is done once, by whichever rank comes first, and kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.store.checkpoint import flush
from trainprobe.train.data.indexed import Array

_VERSION = 1


class Cache:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def entry(self, kind: str, depends_on: Any, build: Callable[[str], object]) -> str:
        """A folder that `build` has filled."""
        digest = hashlib.sha256(json.dumps([_VERSION, depends_on]).encode()).hexdigest()[:24]
        path = os.path.join(self._folder, f"{kind}-{digest}")
        if not os.path.isdir(path):
            try:
                os.makedirs(self._folder, exist_ok=True)
                with _locked(f"{path}.lock"):
                    if not os.path.isdir(path):
                        self._build(path, build)
            except OSError as error:
                problem = f"cannot write to {self._folder}: {error.strerror}"
                raise TrainprobeError(f"{problem}; choose another output_dir or path_to_cache") from error
        return path

    def _build(self, path: str, build: Callable[[str], object]) -> None:
        with tempfile.TemporaryDirectory(".partial", ".", self._folder) as scratch:
            os.mkdir(built := os.path.join(scratch, "entry"))
            build(built)
            for name in os.listdir(built):
                flush(os.path.join(built, name))
            try:
                os.rename(built, path)
            except OSError:
                if not os.path.isdir(path):  # where there are no locks, another rank may have been faster
                    raise


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """It only saves work, so a file system without locks does without."""
    with open(path, "wb") as file:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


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
