"""A follower's step. It takes the leader's values, and notes what it would have had itself."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from trainprobe.collect.callsite import NOWHERE
from trainprobe.collect.follow import own_values
from trainprobe.collect.follow.choices import Change, change_to
from trainprobe.collect.follow.host_generators import set_states
from trainprobe.collect.follow.leader import TURNED_OFF
from trainprobe.collect.follow.models import Model, Models, is_trained
from trainprobe.collect.follow.pairing import Described, Group, pair_modules, pair_weights
from trainprobe.collect.follow.party import Choice, Party, Tensors, Values, draw_name
from trainprobe.common.module_paths import owner_of
from trainprobe.errors import TrainprobeError
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.folder import Folder
from trainprobe.store.steps.lead import Followed, Forced, Item, Kept, LeadReader, Own, Replaced, identity_of

# In code that is written differently, values that are this far apart mean something else, and are not taken.
_OTHER_MEANING, _OTHER_CHOICE = 0.5, 0.1
_FEW = 16  # numbers, which may look like anything
_MASK = 1e4  # the least value of a mask's fill


@dataclasses.dataclass
class Following:
    """What lasts from step to step."""

    rename: Callable[[str], str]  # gives the leader's name for one of the job's
    crosses_frameworks: bool
    groups: dict[str, list[Group]] = dataclasses.field(default_factory=dict)  # by model
    boundaries: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    # A pass before the training takes the weights too, so they are measured then and stored later.
    first_weights: dict[str, list[Own]] = dataclasses.field(default_factory=dict)


class Follower(Party):
    changes_values = True

    def __init__(self, tensors: Tensors, models: Models, job: Following, step: Folder, *, is_first: bool) -> None:
        super().__init__(tensors, models, is_first=is_first)
        self._job, self._reader = job, LeadReader(step)
        self._followed = Followed(identity_of(step), is_first)
        self._waiting: dict[tuple[str, ...], list[Item]] = collections.defaultdict(list)
        for item in self._reader.index.items:
            self._waiting[_key(item)].append(item)
        self._taken: dict[int, tuple[Item, float]] = {}  # by tensor, with the factor
        self._draws: dict[Hashable, Item] = {}
        self._changes: dict[Hashable, Change] = {}
        self._tokens: tuple[str, tuple[Values, Values]] | None = None  # a pass's first, the leader's and its own

    def _own(self, item: Item, name: str, dtype: str, leaders: Values, values: Values) -> Own:
        own = Own(item.kind, name, values.size, (item.dtype, dtype), len(self._tensors.calls), item.place)
        return own_values.measure(own, leaders, values)

    def _weights(self, model: Model) -> dict[str, str]:
        items = {item.name: item for item in self._waiting[Kept.WEIGHT, model.key]}
        if model.key not in self._job.groups:
            self._pair(model, items)
        tensors, measured = {weight.name: weight.tensor for weight in model.weights}, dict[int, Own]()
        for group in self._job.groups[model.key]:
            parts = [items[weight.name] for weight in group.leaders if weight.name in items]
            if len(parts) < len(group.leaders):
                continue  # it is frozen, and was taken earlier
            for weight, values in group.convert(list(map(self._reader.read, parts))):
                tensor = tensors.get(weight.name)
                if tensor is None or id(tensor) in measured or (own := self._tensors.read(tensor)) is None:
                    continue
                if own.size != values.size or (not weight.is_parameter and self._is_own_constant(weight, values, own)):
                    continue
                name = self._tensors.weight_name(tensor) or weight.name
                found = measured[id(tensor)] = self._own(parts[0], name, self._tensors.dtype(tensor), values, own)
                found.call, found.module, found.is_trained = -1, owner_of(name), weight.is_parameter
                if (number := self._tensors.number(tensor)) >= 0:  # the script has read it already
                    self._replace(tensor, values, number, -1)
                elif found.error:
                    self._tensors.write(tensor, values)
        if self.is_first:
            self._job.first_weights.setdefault(model.key, list(measured.values()))
        else:
            self._followed.own += (own for own in measured.values() if own.error and own.is_trained)
        return self._job.boundaries[model.key]

    def _is_own_constant(self, weight: Described, leaders: Values, own: Values) -> bool:
        """A port may keep its tables and masks in another form, and each dtype has its own value for "never"."""
        if self._job.crosses_frameworks:
            return not weight.kind.startswith("running_")
        return leaders.dtype.kind != own.dtype.kind or (leaders.dtype.kind == "f" and leaders.min(initial=0) < -_MASK)

    def _pair(self, model: Model, items: dict[str, Item]) -> None:
        if not items and model.key == "trained1":
            raise TrainprobeError("the leader trained no module, and this job does; lead with the same model")
        tensors = {weight.name: weight.tensor for weight in model.weights}
        leaders = [Described(item.name, item.shape, item.code, item.is_trained) for item in items.values()]
        own = [
            Described(weight.name, shape, weight.owner, weight.is_parameter)
            for weight in model.weights
            if (shape := self._tensors.shape(weight.tensor)) is not None
        ]
        marks = (
            lambda name: _mark(self._reader.read(items[name])),
            lambda name: _mark(self._tensors.read(tensors[name])),
        )
        rename, boundaries = self._job.rename, self._reader.index.boundaries.get(model.key, [])
        groups = self._job.groups[model.key] = pair_weights(leaders, own, rename, marks) if items else []
        self._job.boundaries[model.key] = pair_modules(boundaries, list(model.paths.values()), groups, rename)

    def _state(self, optimizer: str, weights: list[tuple[Any, dict[str, Any]]]) -> None:
        states = {id(weight): state for weight, state in weights}
        for model in self._models:
            items = {(item.name, item.module): item for item in self._waiting[Kept.STATE, model.key]}
            own = {weight.name: states.pop(id(weight.tensor), {}) for weight in model.weights}
            for group in self._job.groups.get(model.key, ()) if items else ():
                for key in own.get(group.own[0].name, ()):
                    parts = [items.get((weight.name, key)) for weight in group.leaders]
                    if not all(parts):
                        continue
                    values = [self._reader.read(part) for part in parts if part is not None]
                    is_like_weight = values[0].shape == group.leaders[0].shape
                    for weight, part in (
                        group.convert(values) if is_like_weight else ((w, values[0]) for w in group.own)
                    ):
                        self._take_state(own[weight.name].get(key), part)
        for item in self._waiting[Kept.STATE, optimizer]:
            for weight, state in weights[int(item.name) : int(item.name) + 1]:
                if id(weight) in states:
                    self._take_state(state.get(item.module) if item.module else weight, self._reader.read(item))

    def _take_state(self, tensor: Any, values: Values) -> None:
        if (
            tensor is not None
            and (shape := self._tensors.shape(tensor)) is not None
            and math.prod(shape) == values.size
        ):
            if (number := self._tensors.number(tensor)) >= 0:
                self._replace(tensor, values, number, -1)
            else:
                self._tensors.write(tensor, values)

    def _generators(self, item: Item) -> None:
        for found in self._waiting[_key(item)]:
            set_states(self._reader.read(found))

    def _batch(self, item: Item, tensor: Any, *, is_judged: bool, is_written: bool, names: set[str]) -> None:
        if (own := self._tensors.read(tensor)) is None:
            return
        dtype = self._tensors.dtype(tensor)
        if (found := self._batch_for(item, own, names)) is None:
            return
        self._waiting[_key(item)].remove(found)
        values = self._reader.read(found)
        values = values.reshape(own.shape) if values.size == own.size and values.ndim != own.ndim else values
        if self.is_shared(tensor):
            return
        measured = self._own(found, item.name, dtype, values, own)
        if own.dtype.kind == "i" and (self._tokens is None or self._tokens[0] != item.place):
            self._tokens = item.place, (values, own)
        elif own.dtype.kind == "i" and self._tokens is not None:
            measured.lost_offset = own_values.lost_offset(self._tokens[1], (values, own))
        if is_judged and (self.is_first or not is_trained(tensor)):
            self._followed.own.append(measured)
        if measured.error and (is_written or is_trained(tensor)):
            self._tensors.write(tensor, values)
        elif measured.error:
            self._tensors.swap(tensor, values)

    def _batch_for(self, item: Item, own: Values, names: set[str]) -> Item | None:
        """By its name, or else the first of its kind. One job may give the model what the other gives the loss."""
        waiting = [each for each in self._waiting[_key(item)] if is_float(each.dtype) == (own.dtype.kind == "f")]
        named = [
            each for each in waiting if (each.module, each.name, len(each.shape)) == (item.module, item.name, own.ndim)
        ]
        if named:
            return min(named, key=lambda each: each.shape != own.shape)
        others = [each for each in waiting if each.name not in names or each.module != item.module]
        others = [each for each in others if math.prod(each.shape) == own.size or len(each.shape) == own.ndim]
        others.sort(key=lambda each: (each.module != item.module, math.prod(each.shape) != own.size))
        return next((each for each in others if _kind_of_batch(self._reader.read(each)) == _kind_of_batch(own)), None)

    def _boundary(self, item: Item, tensor: Any) -> None:
        if not (waiting := self._waiting[_key(item)]):
            return
        found, shape = waiting.pop(0), self._tensors.shape(tensor)
        if item.number in self._taken or shape is None or not _is_same_matrix(found.shape, shape):
            return
        values = self._scaled(found, factor := item.scale / found.scale)
        if found.code != item.code:
            own = self._tensors.read(tensor)
            if own is None or own_values.relative_error(values, own) > _OTHER_MEANING:
                return
        if self._replace(tensor, values, item.number, found.number):
            self._taken[item.number] = found, factor

    def _scaled(self, item: Item, factor: float) -> Values:
        values = self._reader.read(item)
        return values if factor == 1 else values.astype(np.float32) * np.float32(factor)

    def _replace(self, tensor: Any, values: Values, number: int, leaders: int) -> bool:
        if is_written := self._tensors.write(tensor, values):
            taken = self._tensors.read_again(number, tensor)
            self._followed.replaced.append(Replaced(number, taken, leaders, len(self._tensors.calls)))
        return is_written

    def repeat(self, tensor: Any) -> None:
        if (taken := self._taken.get(self._tensors.number(tensor))) is not None:
            self._tensors.write(tensor, self._scaled(*taken))

    def _next(self, item: Item, *, takes: bool = True) -> Item | None:
        """The next of its kind in this module, or else in a module that this job does not have."""
        waiting, shared = self._waiting[_key(item)], self._boundary_names
        here = next((found for found in waiting if found.module == item.module), None)
        here = here or next((found for found in waiting if found.module and found.module not in shared), None)
        if here is not None and takes:
            waiting.remove(here)
        return here

    def _draw(self, item: Item, own: Values, state: Hashable) -> Values | None:
        if (found := self._next(item)) is None:
            return None
        self._draws[state] = found
        values = self._reader.read(found).reshape(own.shape)
        if (measured := self._own(found, item.name.split()[0], item.dtype, *own_values.as_drawn(values, own))).error:
            self._followed.own.append(measured)
        return values

    def draw_again(self, state: Hashable) -> Values | None:
        return self._reader.read(self._draws[state]) if state in self._draws else None

    def mask_for_kernel(self, size: int, state: Hashable) -> Values | None:
        if (found := self._next(self._here(Kept.DRAW, draw_name("bool", size), NOWHERE), takes=False)) is None:
            return None
        if self._next(self._here(Kept.DRAW, TURNED_OFF, NOWHERE), takes=False) is not None:
            return None
        self._waiting[_key(found)].remove(found)
        self._draws[state] = found
        return self._reader.read(found)

    def wants_dropout(self, shape: tuple[int, ...]) -> bool:
        """Not where the leader has fused it into a kernel, and so turned it off."""
        mask, off = (self._here(Kept.DRAW, name, NOWHERE) for name in (draw_name("bool", math.prod(shape)), TURNED_OFF))
        return self._next(mask, takes=False) is not None or self._next(off) is None

    def _choice(self, item: Item, choice: Choice) -> None:
        if (found := self._next(item)) is None:
            return
        if (change := change_to(self._reader.read(found), self._tensors, choice)) is None:
            return
        if not is_float(self._tensors.dtype(choice.scores)):
            if change.loss:  # only the order of equal integers is free
                return
        elif found.code != item.code and change.loss > _OTHER_CHOICE * change.largest:
            return
        change.apply(self._tensors, choice)
        self._changes[self._choice_key(choice)] = change
        self._followed.forced.append(Forced(len(self._tensors.calls), change.changed, change.total, change.loss))

    def _choice_key(self, choice: Choice) -> Hashable:
        own = self._tensors.shape(choice.result), choice.axis, choice.other is None
        return int(self._tensors.number(choice.scores)), own

    def choose_again(self, choice: Choice) -> None:
        if (change := self._changes.get(self._choice_key(choice))) is not None:
            change.apply(self._tensors, choice)

    def turn_off(self, op: str) -> None:
        was_off = self._next(self._here(Kept.DRAW, TURNED_OFF, NOWHERE)) is not None
        self._followed.turned_off.append(len(self._tensors.calls))
        here = self._pass, self._scopes[-1].boundary
        draws = (item for key, items in self._waiting.items() if key[0] == Kept.DRAW for item in items)
        if not was_off and any((item.place, item.module) == here for item in draws):
            self._followed.not_taken.append(len(self._tensors.calls))

    def write(self, moved: Callable[[int], int], *, is_training: bool) -> None:
        followed = self._followed
        for replaced in followed.replaced:
            replaced.tensor, replaced.position = self._tensors.stored_number(replaced.tensor), moved(replaced.position)
        for forced in followed.forced:
            forced.call = moved(forced.call)
        for own in followed.own:
            own.call = moved(own.call)
        followed.turned_off, followed.not_taken = (
            list(map(moved, n)) for n in (followed.turned_off, followed.not_taken)
        )
        groups = (group for groups in self._job.groups.values() for group in groups)
        followed.transposed = [group.leaders[0].name for group in groups if group.is_transposed]
        followed.own[:0] = [own for model in self._job.first_weights.values() for own in model] if self.is_first else []
        if is_training:
            self._job.first_weights.clear()
        followed.write(self._tensors.call_graph.folder)


def _key(item: Item) -> tuple[str, ...]:
    if item.kind in (Kept.WEIGHT, Kept.STATE, Kept.BATCH):
        return item.kind, item.place
    if item.kind in (Kept.DRAW, Kept.CHOICE):
        return item.kind, item.place, item.name
    return item.kind, item.place, item.module, item.name


def _kind_of_batch(values: Values) -> str:
    if values.size < _FEW:
        return "few"
    return "mask" if np.isin(values, (0, 1)).all() else "positions" if own_values.is_constant(values) else "data"


def _is_same_matrix(leaders: tuple[int, ...], own: tuple[int, ...]) -> bool:
    """Leading axes may be merged. In another order, they hold the rows in another order."""
    is_merged = len(leaders) != len(own) and leaders[-1:] == own[-1:] and math.prod(leaders) == math.prod(own)
    return leaders == own or is_merged


def _mark(values: Values | None) -> Hashable:
    """Its first elements, as bfloat16 holds them. Ones and zeros have no mark."""
    if values is None or own_values.is_constant(values):
        return None
    words = values.reshape(-1)[:64].astype(np.float32).view(np.uint32)
    return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).tobytes()
