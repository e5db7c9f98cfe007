"""FSDP: a cell's weights are whole only while it works. The gradient of that gather is the reduce-scatter."""

from __future__ import annotations

import contextlib
import types
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from trainprobe.train.mindspore.world import Group, in_place


@dataclass(frozen=True)
class Sharded:
    """A weight of which this rank holds some rows."""

    owner: nn.Cell
    attribute: str
    shape: tuple[int, ...]  # once it is gathered


class Gatherer:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._latest: tuple[object, list[Tensor]] = (None, [])  # gathered again for the backward pass of one call

    def apply(self, cell: nn.Cell, weights: list[Sharded], *, frees: bool) -> None:
        """With `frees`, autograd does not keep the whole weights: the backward pass gathers them again."""
        construct = cell.construct

        def with_whole_weights(cell: nn.Cell, *inputs: Any) -> Any:
            shards = [getattr(weight.owner, weight.attribute) for weight in weights]
            wholes = self._gather(weights, shards)
            for weight, whole in zip(weights, wholes, strict=True):
                vars(weight.owner)[weight.attribute] = whole  # it hides the parameter
            try:
                with self._not_saving(weights, shards, wholes) if frees else contextlib.nullcontext():
                    return construct(*inputs)
            finally:
                for weight in weights:
                    del vars(weight.owner)[weight.attribute]

        cell.construct = types.MethodType(with_whole_weights, cell)  # recomputation takes only a method

    def forget(self) -> None:
        self._latest = (None, [])

    def _gather(self, weights: list[Sharded], shards: list[Tensor]) -> list[Tensor]:
        """In one collective."""
        placed = [
            in_place(shard, 0, self._group.own(weight.shape[0]), weight.shape[0]).reshape(-1)
            for weight, shard in zip(weights, shards, strict=True)
        ]
        flat = ops.split(self._group.add_up(mint.cat(placed)), [part.size for part in placed])
        # Each gets memory of its own, by which it is recognised: a kernel would copy a view, and save the copy.
        return [part.reshape(weight.shape) * 1.0 for weight, part in zip(weights, flat, strict=True)]

    def _not_saving(self, weights: list[Sharded], shards: list[Tensor], wholes: list[Tensor]) -> Any:
        call, numbers = object(), {(whole.data_ptr(), whole.shape): number for number, whole in enumerate(wholes)}

        def pack(tensor: Tensor) -> Tensor | int:
            return numbers.get((tensor.data_ptr(), tensor.shape), tensor) if tensor.is_contiguous() else tensor

        def unpack(saved: Tensor | int) -> Tensor:
            if not isinstance(saved, int):
                return saved
            if self._latest[0] is not call:
                self.forget()
                self._latest = call, self._gather(weights, [ops.stop_gradient(shard) for shard in shards])
            return self._latest[1][saved]

        return ms.saved_tensors_hooks(pack, unpack)
