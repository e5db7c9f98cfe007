"""Gathering whole tensors into files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainprobe.store.run.schema import TensorRow
from trainprobe.store.steps.whole import with_checksums

_FILE_BYTES = 128 << 20


class WholeFiles:
    """Takes copies in host memory, and writes them out whenever a file's worth has gathered."""

    def __init__(self, write: Callable[[str, bytes], None], serialise: Callable[[dict[str, Any]], bytes]) -> None:
        self.kept_any = False
        self._write = write
        self._serialise = serialise
        self._waiting: dict[str, Any] = {}
        self._bytes = 0
        self._files = 0

    def add(self, number: int, row: TensorRow, copy: Any, size: int) -> None:
        self.kept_any = True
        self._waiting[str(number)] = copy
        self._bytes += size
        row.whole = f"whole{self._files}.safetensors"
        if self._bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._write(f"whole{self._files}.safetensors", with_checksums(self._serialise(self._waiting)))
            self._waiting, self._bytes = {}, 0
            self._files += 1
