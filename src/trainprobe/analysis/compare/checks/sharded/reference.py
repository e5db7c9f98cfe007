"""The step against which the other run's ranks are laid: that of the run that holds its tensors whole."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.schema import MARKER, Kind, Phase, Role
from trainprobe.store.steps.sharding import ShardedStep, read_outline

_TENSORS = ("weight", "gradient")


@dataclasses.dataclass
class Whole:
    """A whole weight of a reference that is sharded itself: its ranks' sketches and samples, added up."""

    shape: tuple[int, ...]
    size: int  # of the shards that have been added
    values: dict[str, NDArray[np.float32]]  # as a shard's `placed`
    squares: dict[str, float]


Wholes = dict[str, Whole]
Shards = dict[tuple[str, tuple[int, ...]], Whole]  # by name and start


@dataclasses.dataclass
class Weight:
    tensor: int
    update: int = -1  # the optimizer's call, if there is one


class Model:
    """A step's module calls and weights."""

    def __init__(self, step: ShardedStep) -> None:
        self.step = step
        calls, tensors = step.calls, step.tensors
        self.roots: dict[int, list[int]] = {}  # each outermost module call, with itself and all inside it
        self.backward: dict[int, int] = {}  # by module call
        self.weights: dict[str, Weight] = {}
        self.used_by: dict[str, dict[str, None]] = collections.defaultdict(dict)  # a module's weights, in order
        self.uses: dict[str, set[int]] = collections.defaultdict(set)  # FSDP gathers a weight anew for each use
        self.losses: list[int] = []
        # What is a buffer in PyTorch is commonly a frozen parameter in MindSpore.
        self.buffers = {name for name, role in zip(tensors.name, tensors.role, strict=True) if role is Role.BUFFER}
        root_of: dict[int, int] = {}
        for call in range(calls.count):
            kind, parent = calls.kind[call], calls.parent[call]
            if kind == Kind.MODULE and calls.phase[call] == Phase.BACKWARD:
                self.backward[calls.forward[call]] = call
            elif kind == Kind.MODULE:
                root = root_of[call] = root_of.get(parent, call)
                # A wrapper such as DDP has the path of the module that it wraps.
                if root == call or calls.module[call] != calls.module[parent]:
                    self.roots.setdefault(root, []).append(call)
            elif kind == Kind.LOSS:
                self.losses.append(call)
            elif kind == Kind.UPDATE and (name := tensors.name[calls.inputs[call][0]]):
                self.weights[name] = Weight(calls.inputs[call][0], call)
            elif calls.phase[call] == Phase.FORWARD:
                for tensor in calls.inputs[call]:
                    if tensors.role[tensor] is Role.PARAMETER and (name := tensors.name[tensor]):
                        self.weights.setdefault(name, Weight(tensor))
                        self.uses[name].add(tensor)
                        self.used_by[calls.module[call]][name] = None
        for root, inside in list(self.roots.items()):
            is_loss = all(tensors.size[tensor] == 1 for tensor in calls.outputs[root])
            if is_loss and len(inside) == 1 and not calls.module[root]:  # a criterion, outside the model
                del self.roots[root]

    def shape_of(self, weight: str) -> tuple[int, ...]:
        return self.step.tensors.shape[self.weights[weight].tensor]


class Reference(Model):
    def __init__(self, step: ShardedStep, wholes: Wholes) -> None:
        super().__init__(step)
        self.is_sharded = bool(step.shards)
        outline = read_outline(step.folder)
        self.is_model_cut = outline is not None and outline.is_model_cut  # so its activations are only shards
        for name, weight in list(self.weights.items()):
            if weight.update in step.shards and name in wholes:
                make_whole(step, weight.update, wholes[name])
            elif weight.update in step.shards:
                del self.weights[name]
        calls = step.calls
        # By path and micro-step.
        self.calls_of: dict[str, dict[int, list[int]]] = collections.defaultdict(dict)
        self.ends: dict[int, tuple[int, int]] = {}  # inside a call, the first and the last one of a module with weights
        has_weights = {*self.used_by, *(name.rpartition(".")[0] for name in self.weights)}
        for call in (call for inside in self.roots.values() for call in inside):
            path = calls.module[call]
            self.calls_of[path].setdefault(calls.micro_step[call], []).append(call)
            outer = calls.parent[call] if path in has_weights else -1
            while outer >= 0:
                self.ends[outer] = self.ends.get(outer, (call,))[0], call
                outer = calls.parent[outer]


def load_reference(folder: Folder, wholes: Wholes) -> Reference:
    """A process reads it once for all the ranks that it is given. The marker tells if it has been replaced."""
    return _load(_Identity(folder.path, json.dumps(read_json(folder, MARKER)), len(wholes), folder, wholes))


def forget_reference() -> None:
    _load.cache_clear()


@dataclasses.dataclass(frozen=True)
class _Identity:
    path: str
    marker: str
    assembled: int
    folder: Folder = dataclasses.field(compare=False)
    wholes: Wholes = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=1)
def _load(identity: _Identity) -> Reference:
    return Reference(ShardedStep(identity.folder), identity.wholes)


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
