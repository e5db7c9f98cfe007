"""PyTorch's part in saving a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy
from trainprobe.collect.backends.pytorch.internals import SAVED_TARGET
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name, local
from trainprobe.collect.monitor.batches import Raw

_END_OF_MODEL = "trainprobe.model"
_NODES_OF_A_LOSS = 64


class Copier:
    tensor_type = torch.Tensor

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        part = local(tensor).detach()
        return part.clone(memory_format=torch.contiguous_format) if part.layout is torch.strided else part

    def to_raw(self, tensor: torch.Tensor) -> Raw:
        description = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "device": tensor.device.type}
        if not tensor.numel():
            return description, np.zeros(0, np.uint8)
        return description, to_numpy(tensor.to_dense().cpu().reshape(-1).view(torch.uint8))

    def from_raw(self, raw: Raw) -> torch.Tensor:
        description, data = raw
        if not isinstance(dtype := vars(torch).get(description["dtype"]), torch.dtype):
            raise ValueError("an unknown dtype")
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if len(data) else torch.zeros(0, dtype=dtype)
        device = description["device"]
        known = (accelerator.torch_module() for accelerator in devices.ACCELERATORS if accelerator.type == device)
        is_at_hand = any(module is not None and module.is_available() for module in known)
        return flat.reshape(description["shape"]).to(device if is_at_hand else "cpu")

    def generators(self) -> dict[str, Any]:
        return {"cpu": torch.get_rng_state()} | {name: own.get_rng_state() for name, own in devices.started().items()}

    def set_generators(self, states: dict[str, Any]) -> None:
        for name, backend in ({"cpu": torch} | devices.started()).items():
            if name in states:
                backend.set_rng_state(states[name])


def mark_results(results: list[torch.Tensor]) -> None:
    for node in filter(None, (tensor.grad_fn for tensor in results)):
        node.metadata[_END_OF_MODEL] = True


def targets_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """PyTorch's losses save their labels for the backward pass. The search stops at the model's results."""
    nodes = [loss.grad_fn] if loss.grad_fn is not None else []
    for node in nodes:
        if len(nodes) > _NODES_OF_A_LOSS:
            return
        if _END_OF_MODEL not in node.metadata:
            if SAVED_TARGET in dir(type(node)):
                yield getattr(node, SAVED_TARGET)
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in nodes]
