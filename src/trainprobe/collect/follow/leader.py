"""A leader's step. It stores what it is shown, and changes none of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

from trainprobe.collect.callsite import NOWHERE
from trainprobe.collect.follow.host_generators import read_states
from trainprobe.collect.follow.models import Model, Models, is_trained
from trainprobe.collect.follow.party import Choice, Party, Tensors, Values
from trainprobe.common.units import memory_text
from trainprobe.errors import notify
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.lead import Item, Kept, LeadWriter, digest_of

TURNED_OFF = "turned off"  # the name of a draw that a kernel did not make


@dataclasses.dataclass
class Leading:
    """What lasts from step to step."""

    globs: list[str]
    is_silent: bool
    frozen: dict[tuple[str, str], bytes] = dataclasses.field(default_factory=dict)  # the digests of what is stored
    told: set[str] = dataclasses.field(default_factory=set)

    def tell(self, subject: str, message: str) -> None:
        if subject not in self.told and not self.is_silent:
            self.told.add(subject)
            notify(message)


class Leader(Party):
    def __init__(self, tensors: Tensors, models: Models, job: Leading, *, is_first: bool) -> None:
        super().__init__(tensors, models, is_first=is_first)
        self._job = job
        self._writer = LeadWriter(lambda: tensors.call_graph.folder)
        if is_first:
            job.frozen.clear()

    def _bytes(self, tensors: list[Any]) -> int:
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        widths = ((self._tensors.shape(tensor), self._tensors.dtype(tensor)) for tensor in distinct)
        return sum(math.prod(shape) * _width(dtype) for shape, dtype in widths if shape is not None)

    def _keep(self, item: Item, tensor: Any) -> None:
        if (values := self._tensors.read(tensor)) is not None:
            item.dtype = self._tensors.dtype(tensor)
            self._writer.add(item, values)

    def _weights(self, model: Model) -> dict[str, str]:
        trained = self._bytes([weight.tensor for weight in model.weights if is_trained(weight.tensor)])
        others = self._bytes([weight.tensor for weight in model.weights]) - trained
        self._job.tell(
            model.key,
            f"leading: each rank will write {memory_text(trained)} of trained weights in each step, and "
            f"{memory_text(others)} of other weights once; --steps chooses fewer steps",
        )
        for weight in model.weights:
            if (values := self._tensors.read(weight.tensor)) is None:
                continue
            item = Item(Kept.WEIGHT, model.key, "", weight.name, weight.owner, is_trained=weight.is_parameter)
            if not is_trained(weight.tensor):
                earlier, digest = self._job.frozen.get((model.key, weight.name)), digest_of(values)
                self._job.frozen[model.key, weight.name] = digest
                if earlier == digest:
                    continue
            item.dtype = self._tensors.dtype(weight.tensor)
            self._writer.add(item, values)
        paths = self._writer.index.boundaries[model.key] = self._models.boundaries(model, self._job.globs)
        if self._job.globs and not paths and model.key.startswith("trained"):
            self._job.tell("globs", f"--modules {' '.join(self._job.globs)} matched no module; try '*.mlp'")
        return {path: path for path in paths}

    def _state(self, optimizer: str, weights: list[tuple[Any, dict[str, Any]]]) -> None:
        names = {id(weight.tensor): (model.key, weight.name) for model in self._models for weight in model.weights}
        kept = []
        for position, (weight, state) in enumerate(weights):
            place, name = names.get(id(weight), (optimizer, str(position)))
            copies = {} if id(weight) in names else {"": weight}  # a master copy, or a shard
            kept += [(place, key, name, t) for key, t in (copies | (state if self.is_first else {})).items()]
        if size := self._bytes([tensor for *_, tensor in kept]):
            self._job.tell("state", f"leading: each rank will write {memory_text(size)} for the optimizer")
        for place, key, name, tensor in kept:
            self._keep(Item(Kept.STATE, place, key, name), tensor)

    def _generators(self, item: Item) -> None:
        self._writer.add(item, read_states())

    def _batch(self, item: Item, tensor: Any, *, is_judged: bool, is_written: bool, names: set[str]) -> None:
        self._keep(item, tensor)

    def _boundary(self, item: Item, tensor: Any) -> None:
        if "layers" not in self._job.told and len(self._tensors.rows[item.number].shape) > 1:
            size = 2 * sum(map(len, self._writer.index.boundaries.values())) * self._bytes([tensor])
            self._job.tell(
                "layers",
                f"leading: layer inputs and their gradients will take about {memory_text(size)} for each forward and "
                "backward pass; --modules chooses fewer",
            )
        self._keep(item, tensor)

    def repeat(self, tensor: Any) -> None:
        pass

    def _draw(self, item: Item, own: Values, state: Hashable) -> None:
        self._writer.add(item, own)

    def draw_again(self, state: Hashable) -> None:
        pass

    def _choice(self, item: Item, choice: Choice) -> None:
        self._keep(item, choice.result)

    def choose_again(self, choice: Choice) -> None:
        pass

    def turn_off(self, op: str) -> None:
        self._job.tell(op, f"`{op}` draws inside its kernel, where a follower cannot take over; its draws are off")
        self._writer.add(self._here(Kept.DRAW, TURNED_OFF, NOWHERE), None)

    def write(self, moved: Callable[[int], int], *, is_training: bool) -> None:
        index = self._writer.index
        for item in index.items:
            item.number = self._tensors.stored_number(item.number)
        index.is_training = is_training
        index.has_gradients = any(call.kind in (Kind.LOSS, Kind.UPDATE) for call in self._tensors.calls)
        self._writer.close()


def _width(dtype: str) -> int:
    digits = "".join(filter(str.isdecimal, dtype))
    return 4 if is_float(dtype) and digits[:1] == "8" else max(1, int(digits or 8) // 8)
