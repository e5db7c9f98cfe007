"""Writing and reading whole tensors, with no framework."""

from __future__ import annotations

import json
import math
import mmap
import re
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.store import checksums
from trainprobe.store.folder import Folder, RemoteFolder
from trainprobe.store.run.manifest import damaged

if TYPE_CHECKING:
    from trainprobe.store.steps.step import Step

_NUMPY_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?", "BF16": "<u2",
}  # fmt: skip
_FILE_BYTES = 128 << 20
_FILES_IN_MEMORY = 3
_MAX_REMOTE_BYTES = 64 << 30  # one tensor may be as large as a device


def _split(data: memoryview) -> tuple[dict[str, Any], memoryview]:
    end = 8 + int.from_bytes(data[:8], "little")
    if end > len(data):
        raise ValueError("it ends early")
    return json.loads(bytes(data[8:end])), data[end:]


def _checksum(key: str, entry: dict[str, Any], data: memoryview) -> str:
    start, stop = entry["data_offsets"]
    return str(zlib.crc32(data[start:stop], zlib.crc32(f"{key}{entry['dtype']}{entry['shape']}".encode())))


def with_checksums(file: bytes) -> bytes:
    """A safetensors file is read a tensor at a time, so its metadata gets a checksum for each."""
    header, data = _split(memoryview(file))
    metadata = {f"crc32.{key}": _checksum(key, entry, data) for key, entry in header.items()}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, data])


class WholeFiles:
    """Takes copies in host memory, and writes them out whenever a file's worth has gathered."""

    def __init__(self, write: Callable[[str, bytes], None], serialise: Callable[[dict[str, Any]], bytes]) -> None:
        self.kept_any = False
        self._write = write
        self._serialise = serialise
        self._waiting: dict[str, Any] = {}
        self._bytes = 0
        self._files = 0

    def add(self, number: int, copy: Any, size: int) -> str:
        """Returns the name of the file that will hold it."""
        self.kept_any, name = True, self._name
        self._waiting[str(number)] = copy
        self._bytes += size
        if self._bytes >= _FILE_BYTES:
            self.flush()
        return name

    @property
    def _name(self) -> str:
        return f"whole{self._files}.safetensors"

    def flush(self) -> None:
        if self._waiting:
            self._write(self._name, with_checksums(self._serialise(self._waiting)))
            self._waiting, self._bytes = {}, 0
            self._files += 1


class WholeFolder:
    """A step's files of whole tensors. A local one is mapped, so that only what is asked for is read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, tuple[dict[str, Any], memoryview]] = {}

    def read(self, name: str, tensor: int) -> NDArray[Any]:
        """bfloat16 comes back as float32, which holds it exactly."""
        try:
            header, data = self._load(name)
            entry = header[str(tensor)]
            stated = header.get("__metadata__", {}).get(f"crc32.{tensor}")
            if stated is not None and stated != _checksum(str(tensor), entry, data):
                raise ValueError(checksums.WRONG)
            (start, stop), shape = entry["data_offsets"], entry["shape"]
            values = np.frombuffer(data[start:stop], _NUMPY_TYPES[entry["dtype"]])
            if values.size != math.prod(shape):
                raise ValueError("it ends early")
            if entry["dtype"] == "BF16":
                values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
            return values.reshape(shape)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(self._folder, name, error) from error

    def _load(self, name: str) -> tuple[dict[str, Any], memoryview]:
        if not re.fullmatch(r"whole\d+\.safetensors", name):
            raise ValueError("not a file of this step")
        self._files[name] = content = self._files.pop(name, None) or self._open(name)
        if len(self._files) > _FILES_IN_MEMORY:
            del self._files[next(iter(self._files))]
        return content

    def _open(self, name: str) -> tuple[dict[str, Any], memoryview]:
        if isinstance(self._folder, RemoteFolder):
            return _split(memoryview(self._folder.read(name, _MAX_REMOTE_BYTES)))
        with open(self._folder.child(name).path, "rb") as file:
            return _split(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))


class WholeTensors:
    """The tensors that `--tensors`, a pre-check or `trainprobe.save` kept in one step."""

    def __init__(self, step: Step) -> None:
        self._names = step.tensors.whole
        self._files = WholeFolder(step.folder)

    def get(self, tensor: int) -> NDArray[Any] | None:
        return self._files.read(self._names[tensor], tensor) if self._names[tensor] else None
