"""FSDP: a cell's weights are whole only while it works. The gradient of that gather is the reduce-scatter."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Callable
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
        return [part.reshape(weight.shape) for weight, part in zip(weights, flat, strict=True)]

    def _not_saving(self, weights: list[Sharded], shards: list[Tensor], wholes: list[Tensor]) -> Any:
        call, places = object(), [(whole.data_ptr(), whole.size) for whole in wholes]

        def again(number: int, start: int, shape: tuple[int, ...]) -> Callable[[], Tensor]:
            def read() -> Tensor:
                if self._latest[0] is not call:
                    self.forget()
                    self._latest = call, self._gather(weights, [ops.stop_gradient(shard) for shard in shards])
                return ops.narrow(self._latest[1][number].reshape(-1), 0, start, math.prod(shape)).reshape(shape)

            return read

        def pack(tensor: Tensor) -> Any:
            if tensor.dtype == ms.float32 and tensor.is_contiguous():
                for number, (address, size) in enumerate(places):
                    if 0 <= (start := (tensor.data_ptr() - address) // 4) <= size - tensor.size:
                        return again(number, start, tensor.shape)
            return tensor

        return ms.saved_tensors_hooks(pack, lambda saved: saved if isinstance(saved, Tensor) else saved())
