"""The whole weights of a reference that is sharded itself: its ranks' sketches and samples, added up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.store.folder import Folder
from trainprobe.store.steps.sharding import ShardedStep

_TENSORS = ("weight", "gradient")


@dataclasses.dataclass
class Whole:
    shape: tuple[int, ...]
    size: int  # of the shards that have been added
    values: dict[str, NDArray[np.float32]]  # as a shard's `placed`
    squares: dict[str, float]


Wholes = dict[str, Whole]
Shards = dict[tuple[str, tuple[int, ...]], Whole]  # by name and start


def read_shards(folder: Folder) -> Shards:
    step, found = ShardedStep(folder), {}
    tensors = step.tensors
    for call, shard in step.shards.items():
        own = step.calls.inputs[call][:2]
        if shard.whole and not shard.is_partial and shard.placed.keys() >= set(_TENSORS):
            values = {name: tensors.sketch[tensor].copy() for name, tensor in shard.placed.items()}
            squares = {name: tensors.norm[tensor] ** 2 for name, tensor in zip(_TENSORS, own, strict=True)}
            whole = Whole(tuple(shard.whole), tensors.size[own[0]], values, squares)
            found[tensors.name[own[0]], tuple(shard.start)] = whole
    return found


def assemble(ranks: Iterable[Shards]) -> Wholes:
    """Replicas count once. A weight of which a shard is missing is left out."""
    wholes: Wholes = {}
    seen: set[int] = set()
    for shards in ranks:
        for key, shard in shards.items():
            if hash(key) not in seen and (whole := wholes.setdefault(key[0], shard)) is not shard:
                whole.size += shard.size
                whole.values = {
                    name: v + shard.values[name] for name, v in whole.values.items() if name in shard.values
                }
                whole.squares = {name: total + shard.squares[name] for name, total in whole.squares.items()}
            seen.add(hash(key))
    return {name: whole for name, whole in wholes.items() if whole.size == math.prod(whole.shape)}


def make_whole(step: ShardedStep, update: int, whole: Whole) -> None:
    """The update's tensors then read as those of a rank that holds the whole weight."""
    calls, tensors = step.calls, step.tensors
    named = [*zip(calls.input_names[update], calls.inputs[update], strict=True)]
    for name, tensor in [*named, ("sample.update", calls.outputs[update][0])]:
        if name in whole.values:
            tensors.sketch[tensor] = whole.values[name]
            tensors.shape[tensor] = whole.shape if name in _TENSORS else (min(whole.size, SKETCH),)
            tensors.size[tensor] = math.prod(tensors.shape[tensor])
            tensors.norm[tensor] = math.sqrt(whole.squares.get(name, whole.values[name] @ whole.values[name]))
            step.forget_marginals(tensor)
