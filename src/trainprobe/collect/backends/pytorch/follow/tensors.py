"""Reading and overwriting PyTorch's tensors for a leader or a follower."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from trainprobe.collect.backends.pytorch.fingerprints.arrays import from_numpy, to_numpy
from trainprobe.collect.backends.pytorch.internals import undisturbed
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name, local, readable, values_of
from trainprobe.collect.follow.party import Tensors as BaseTensors
from trainprobe.collect.follow.party import Values, within_range
from trainprobe.store.run.schema import Role

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def to_device(values: Values, like: torch.Tensor) -> torch.Tensor:
    dtype = like.dtype
    if not values.size:
        return torch.empty(values.shape, dtype=dtype, device=like.device)
    return from_numpy(np.asarray(within_range(values, dtype_name(dtype)))).to(dtype).to(like.device)


class Tensors(BaseTensors):
    def __init__(self, call_graph: CallGraph) -> None:
        super().__init__(call_graph, call_graph.registry.rows)
        self._call_graph, self._registry = call_graph, call_graph.registry

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        data = local(tensor)
        memory = self._registry.memory(data) if readable(data) and not data.is_complex() else None
        return None if memory is None or memory.is_arriving or memory.is_void else tuple(data.shape)

    def read(self, tensor: torch.Tensor) -> Values | None:
        if self.shape(tensor) is None or (data := values_of(local(tensor))) is None:
            return None
        with undisturbed():
            copy = data.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return to_numpy(copy.float() if copy.is_floating_point() and copy.dtype not in _IN_NUMPY else copy)

    def dtype(self, tensor: torch.Tensor) -> str:
        return dtype_name(tensor.dtype)

    def write(self, tensor: torch.Tensor, values: Values) -> bool:
        data = local(tensor)
        is_expanded = any(not stride and length > 1 for stride, length in zip(data.stride(), data.shape, strict=True))
        if self.shape(data) is None or data.numel() != values.size or is_expanded:
            return False
        with undisturbed(), torch.inference_mode(data.is_inference()), torch.no_grad():
            data.data.copy_(to_device(values.reshape(tuple(data.shape)), data))
        if (memory := self._registry.memory(data)) is not None:
            memory.fingerprints.clear()
        return True

    def swap(self, tensor: torch.Tensor, values: Values) -> None:
        data = local(tensor)
        with undisturbed(), torch.inference_mode(data.is_inference()), torch.no_grad():
            taken = to_device(values, data)
            data.data = torch.empty_like(data).copy_(taken) if taken.shape == data.shape else taken.clone()

    def number(self, tensor: torch.Tensor) -> int:
        return self._registry.peek(tensor)

    def read_again(self, number: int, tensor: torch.Tensor) -> int:
        memory, rows, scaled = self._registry.memory(tensor), self.rows, self._call_graph.gradients.scaled
        assert memory is not None
        taken, fingerprint = len(rows), self._registry.read_again(tensor, memory)
        rows.append(
            dataclasses.replace(rows[number], role=Role.CARRIED, fingerprint=fingerprint, call=-1, name="", whole="")
        )
        self._call_graph.hidden_writes.replaced(number, memory, fingerprint)
        if number in scaled:
            scaled[taken] = scaled[number]
        return taken

    def weight_name(self, tensor: torch.Tensor) -> str:
        return (self._call_graph.names.weight(tensor) or (None, ""))[1]

    def stored_number(self, number: int) -> int:
        return self._call_graph.hidden_writes.stored_number(number)
