"""Keeping whole tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from safetensors.torch import save

from trainprobe.collect.backends.pytorch.internals import undisturbed
from trainprobe.collect.backends.pytorch.record.tensor_registry import local
from trainprobe.collect.record.whole import WholeFiles
from trainprobe.store.run.schema import Role, TensorRow


def _serialise(tensors: dict[str, torch.Tensor]) -> bytes:
    with undisturbed():
        return save(tensors)


class WholeWriter(WholeFiles):
    def __init__(self, write: Callable[[str, bytes], None]) -> None:
        super().__init__(write, _serialise)

    def keep(self, number: int, row: TensorRow, tensor: torch.Tensor, scale: torch.Tensor | None) -> None:
        if row.whole or row.role is Role.UNREAD or tensor.is_complex():
            return
        with undisturbed():
            copy = local(tensor).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            if scale is not None:
                copy = copy.float() / scale.cpu()
            elif copy.is_floating_point() and copy.element_size() == 1:
                copy = copy.float()
        self.add(number, row, copy, copy.numel() * copy.element_size())
