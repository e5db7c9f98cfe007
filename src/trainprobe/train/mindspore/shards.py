"""Which part of each whole weight this rank holds, and FSDP, which gathers those parts while a cell works."""

from __future__ import annotations

import contextlib
import functools
import types
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, mint, nn, ops

from trainprobe.store.checkpoint import Region, shape_of, whole
from trainprobe.train.mindspore.collectives import Group, first_of, padded
from trainprobe.train.mindspore.decoder import Decoder
from trainprobe.train.mindspore.world import World
from trainprobe.train.weights import EMBEDDING, HEAD, Shapes, Weights, is_expert, is_trained, split_axis


@dataclass(frozen=True)
class Cut:
    group: Group
    axis: int
    length: int  # before the cut


@dataclass(frozen=True)
class WeightShard:
    name: str
    parameter: Parameter
    region: Region
    cuts: tuple[Cut, ...]  # in the order in which they were made
    replicas: Group  # the ranks of its stage that hold this region; each has a part of its gradient
    is_original: bool  # true on one of the ranks that hold this region: that one counts it and saves it


@dataclass(frozen=True)
class Sharded:
    """A weight of which this rank holds some rows."""

    owner: nn.Cell
    attribute: str
    rows: int  # once it is gathered


def cell_at(decoder: Decoder, path: str) -> nn.Cell:
    return functools.reduce(getattr, path.split("."), decoder)


def fill(
    decoder: Decoder, shapes: Shapes, world: World, weights: Weights
) -> tuple[list[WeightShard], dict[str, Sharded]]:
    """Returns all of this rank's weights, and by name those that FSDP must gather."""
    shards, sharded, is_tied = [], {}, decoder.model.settings.tie_word_embeddings
    for own_name, _ in list(decoder.parameters_and_names()):
        name = EMBEDDING if own_name == HEAD and is_tied else own_name
        path, _, attribute = own_name.rpartition(".")
        shape, is_spread = shapes[name], is_expert(name) and world.layout.ep > 1
        splitters, axis, sharers = (
            (world.expert, 0, world.expert_shard) if is_spread else (world.tensor, split_axis(name), world.shard)
        )
        region, cuts = list(whole(shape)), []
        if axis is not None and splitters.size > 1:
            region[axis] = splitters.own(shape[axis])
            cuts.append(Cut(splitters, axis, shape[axis]))
        # Vectors stay whole, and so does a matrix that would leave a rank empty. All ranks must agree on that.
        parts = {splitters.longest_part(shape[0]), _last_part(shape[0], splitters)} if axis == 0 else {shape[0]}
        if is_sharded := sharers.size > 1 and len(shape) > 1 and all(_last_part(part, sharers) > 0 for part in parts):
            rows = shape_of(tuple(region))[0]
            sharded[own_name], own = Sharded(cell_at(decoder, path), attribute, rows), sharers.own(rows)
            region[0] = slice(region[0].start + own.start, region[0].start + own.stop)
            cuts.append(Cut(sharers, 0, rows))
        parameter = Parameter(Tensor(weights.read(name, tuple(region))), own_name, requires_grad=is_trained(name))
        setattr(cell_at(decoder, path), attribute, parameter)
        replicas = world.replicas(
            splitters.size if axis is not None else 1, splitters.size, sharers.size if is_sharded else 1
        )
        is_copy = name == EMBEDDING and decoder.model.own.start > 0
        shards.append(
            WeightShard(name, parameter, tuple(region), tuple(cuts), replicas, not (replicas.place or is_copy))
        )
    decoder.tie_weights()
    if is_tied and EMBEDDING in sharded and decoder.lm_head is not None:
        sharded[HEAD] = Sharded(decoder.lm_head, "weight", sharded[EMBEDDING].rows)
    return shards, sharded


def _last_part(length: int, group: Group) -> int:
    return length - group.longest_part(length) * (group.size - 1)


class Gatherer:
    """FSDP: a cell's weights are whole only while it works. The gradient of that gather is the reduce-scatter."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._latest: tuple[object, list[Tensor]] = (None, [])  # gathered again for the backward pass of one call

    def apply(self, cell: nn.Cell, weights: list[Sharded], *, frees: bool) -> None:
        """With `frees`, autograd does not keep the whole weights: the backward pass gathers them again."""
        construct = cell.construct

        def with_whole_weights(cell: nn.Cell, *inputs: Any) -> Any:
            shards = [getattr(weight.owner, weight.attribute) for weight in weights]
            wholes = self._gather(weights, shards)
            for weight, gathered in zip(weights, wholes, strict=True):
                vars(weight.owner)[weight.attribute] = gathered  # it hides the parameter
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
        equal = [padded(s, 0, 0, self._group.longest_part(w.rows)) for w, s in zip(weights, shards, strict=True)]
        stacked = self._group.stacked(mint.cat([part.reshape(-1) for part in equal]))
        each = zip(weights, shards, ops.split(stacked, [part.size for part in equal], 1), strict=True)
        # Each gets memory of its own, by which it is recognised: a kernel would copy a view, and save the copy.
        return [first_of(parts.reshape(-1, *shard.shape[1:]), 0, weight.rows) * 1.0 for weight, shard, parts in each]

    def _not_saving(self, weights: list[Sharded], shards: list[Tensor], wholes: list[Tensor]) -> Any:
        call, numbers = object(), {(each.data_ptr(), each.shape): number for number, each in enumerate(wholes)}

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
