"""Keeping whole tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from safetensors.torch import save

from trainprobe.collect.pytorch.fingerprints import undisturbed
from trainprobe.collect.pytorch.ledger import local
from trainprobe.store.schema import Role, TensorRow

_FILE_BYTES = 128 << 20


class WholeWriter:
    """Copies tensors to the host, and writes them out whenever a file's worth has gathered."""

    def __init__(self, write: Callable[[str, bytes], None]) -> None:
        self.kept_any = False
        self._write = write
        self._waiting: dict[str, torch.Tensor] = {}
        self._bytes = 0
        self._files = 0

    def keep(self, number: int, row: TensorRow, tensor: torch.Tensor, scale: torch.Tensor | None) -> None:
        if row.whole or row.role is Role.UNREAD or tensor.is_complex():
            return
        with undisturbed():
            copy = local(tensor).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            if scale is not None:
                copy = copy.float() / scale.cpu()
            elif copy.is_floating_point() and copy.element_size() == 1:
                copy = copy.float()
        self.kept_any = True
        self._waiting[str(number)] = copy
        self._bytes += copy.numel() * copy.element_size()
        row.whole = f"whole{self._files}.safetensors"
        if self._bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            with undisturbed():
                data = save(self._waiting)
            self._write(f"whole{self._files}.safetensors", data)
            self._waiting, self._bytes = {}, 0
            self._files += 1
