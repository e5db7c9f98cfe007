"""Reading and overwriting MindSpore's tensors for a leader or a follower."""

from __future__ import annotations

import numpy as np
from mindspore import Tensor

from trainprobe.collect.backends.mindspore.internals import no_grad
from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.values import dtype_name, is_readable, to_numpy
from trainprobe.collect.follow.party import Tensors as BaseTensors
from trainprobe.collect.follow.party import Values, within_range


def to_tensor(values: Values, like: Tensor) -> Tensor:
    with no_grad():
        return Tensor(np.array(within_range(values, dtype_name(like.dtype)), order="C")).astype(like.dtype)


class Tensors(BaseTensors):
    def __init__(self, call_graph: CallGraph) -> None:
        super().__init__(call_graph, call_graph.registry.rows)
        self._registry, self._names = call_graph.registry, call_graph.names

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """A parameter may still wait for its initialiser, which its first use would run."""
        if tensor.has_init:
            tensor.init_data()
        return tuple(tensor.shape) if is_readable(tensor) and "complex" not in self.dtype(tensor) else None

    def read(self, tensor: Tensor) -> Values | None:
        return None if self.shape(tensor) is None else np.array(to_numpy(tensor), order="C")

    def dtype(self, tensor: Tensor) -> str:
        return dtype_name(tensor.dtype)

    def write(self, tensor: Tensor, values: Values) -> bool:
        is_expanded = any(not step and length > 1 for step, length in zip(tensor.stride(), tensor.shape, strict=False))
        if self.shape(tensor) is None or tensor.size != values.size or is_expanded:
            return False
        with no_grad():
            tensor.data.copy_(to_tensor(values.reshape(tensor.shape), tensor))
        return True

    def swap(self, tensor: Tensor, values: Values) -> None:
        tensor.data = to_tensor(values, tensor)

    def number(self, tensor: Tensor) -> int:
        entry = self._registry.entry(tensor)
        return -1 if entry is None or self._registry.writes_since(entry) else entry.number

    def read_again(self, number: int, tensor: Tensor) -> int:
        return self._registry.add_replacement(number, tensor)

    def weight_name(self, tensor: Tensor) -> str:
        return (self._names.weight(tensor) or (None, ""))[1]
