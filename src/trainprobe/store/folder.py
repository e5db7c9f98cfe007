"""A folder of files, local or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, BinaryIO

from trainprobe.errors import TrainprobeError

_BLOCK_BYTES = 16 << 20
MAX_FILE_BYTES = 3 << 30  # of one that is read at once; a step's largest table has about 2 GiB


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise OSError(errno.EFBIG, f"larger than {limit >> 20:,} MiB")


class Folder:
    """A local folder. Files appear by rename, so a reader never sees half of one."""

    def __init__(self, path: str) -> None:
        self.path = path

    def child(self, name: str) -> Folder:
        return Folder(os.path.join(self.path, name))

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def read(self, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
        path = os.path.join(self.path, name)
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device has no end
            raise OSError(errno.EINVAL, "not a regular file")
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, limit)
            try:
                return file.read()
            except MemoryError as error:
                raise OSError(errno.ENOMEM, "too large for this machine's memory") from error

    def write(self, name: str, data: bytes, *, is_private: bool = False) -> None:
        os.makedirs(self.path, exist_ok=True)
        partial = os.path.join(self.path, f".{name}.{os.getpid()}.partial")
        try:
            mode = 0o600 if is_private else 0o666
            with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as file:
                file.write(data)
            os.replace(partial, os.path.join(self.path, name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise

    def claim(self) -> bool:
        """Create the folder; false if another process has."""
        try:
            os.makedirs(self.path)
        except FileExistsError:
            return False
        return True

    def make_private(self) -> bool:
        """False where that cannot be done, as in another user's folder."""
        with contextlib.suppress(OSError):
            os.chmod(self.path, 0o700)
            return True
        return False

    def move(self, destination: Folder) -> None:
        os.replace(self.path, destination.path)

    def remove(self) -> None:
        if os.path.isfile(self.path):
            os.unlink(self.path)
        else:
            shutil.rmtree(self.path)


class RemoteFolder(Folder):
    """An object store shows a file only once it is whole, so no rename is needed."""

    def __init__(self, url: str, filesystem: Any) -> None:
        super().__init__(url.rstrip("/"))
        self._filesystem = filesystem

    def child(self, name: str) -> Folder:
        return RemoteFolder(f"{self.path}/{name}", self._filesystem)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(lambda: getattr(self._filesystem, method)(*args, **kwargs))

    def _guarded(self, request: Callable[[], Any]) -> Any:
        try:
            self._filesystem.invalidate_cache()
            return request()
        except OSError:
            raise
        except Exception as error:  # each back end has its own errors for credentials and networks
            raise OSError(str(error)) from error

    def exists(self) -> bool:
        return bool(self._call("exists", self.path))

    def names(self) -> list[str]:
        return sorted(path.rstrip("/").rpartition("/")[2] for path in self._call("ls", self.path, detail=False))

    def read(self, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
        _check_size(self._call("size", f"{self.path}/{name}") or 0, limit)
        return bytes(self._call("cat_file", f"{self.path}/{name}"))

    def write(self, name: str, data: bytes, *, is_private: bool = False) -> None:
        self._call("makedirs", self.path, exist_ok=True)
        self._call("pipe_file", f"{self.path}/{name}", data)

    def claim(self) -> bool:
        return not self.exists()

    def make_private(self) -> bool:
        return False

    def move(self, destination: Folder) -> None:
        for url, _, _ in self.find():  # a recursive copy would nest folders differently on each back end
            target = destination.path + url.removeprefix(self.path)
            self._call("makedirs", target.rpartition("/")[0], exist_ok=True)
            self._call("cp_file", url, target)
        self.remove()

    def remove(self) -> None:
        self._call("rm", self.path, recursive=True)

    def upload(self, name: str, source: BinaryIO, size: int, on_progress: Callable[[], None]) -> None:
        """The first `size` bytes: a log goes on growing while it is sent."""

        def copy() -> None:
            with self._filesystem.open(f"{self.path}/{name}", "wb", block_size=_BLOCK_BYTES) as target:
                while block := source.read(min(_BLOCK_BYTES, size - source.tell())):
                    target.write(block)
                    on_progress()

        self._guarded(copy)

    def find(self) -> list[tuple[str, int, str]]:
        """The URL, size and version of each file at or below this path."""
        if not self.exists():
            raise FileNotFoundError(self.path)
        root = self._filesystem._strip_protocol(self.path)
        found = []
        for key, entry in sorted(self._call("find", self.path, detail=True).items()):
            version = [entry.get(name) for name in ("ETag", "etag", "mtime", "LastModified", "created")]
            found.append((self.path + key.removeprefix(root), int(entry.get("size") or 0), str(version)))
        return found

    def download(self, destination: str, is_wanted: Callable[[str], bool]) -> None:
        root = self._filesystem._strip_protocol(self.path)
        for key in self._call("find", self.path):
            name = os.path.normpath(key.removeprefix(root).lstrip("/") or os.path.basename(key))
            if is_wanted(name) and not name.startswith(".."):  # a key may be any text
                os.makedirs(os.path.dirname(os.path.join(destination, name)), exist_ok=True)
                self._call("get_file", key, os.path.join(destination, name))


def open_folder(location: str | os.PathLike[str]) -> Folder:
    path = os.fspath(location)
    if not path:
        raise TrainprobeError("the path of a run is empty; name a folder")
    if "://" not in path:
        return Folder(os.path.expanduser(path))
    import fsspec  # slow to import, and most runs are local

    protocol = path.partition("://")[0]
    try:
        return RemoteFolder(path, fsspec.filesystem(protocol))
    except (ImportError, ValueError, TypeError) as error:
        remedy = "pip install s3fs" if protocol == "s3" else "install its fsspec back end, or use a folder"
        raise TrainprobeError(f"cannot open {path}: no support for {protocol}://; {remedy}") from error
