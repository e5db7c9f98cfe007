"""What a leader and a follower do alike in one step: both must call each place by the same name."""

from __future__ import annotations

import abc
import collections
import dataclasses
import linecache
import math
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.collect.callsite import Site
from trainprobe.collect.follow.models import Model, Models
from trainprobe.collect.record.arguments import Named
from trainprobe.collect.record.call_graph import BaseCallGraph
from trainprobe.numerics.dtypes import is_float, largest
from trainprobe.store.run.schema import TensorRow
from trainprobe.store.steps.lead import Item, Kept

Values = NDArray[Any]
_WIDEST_OUTPUT = 4  # times the input. The gradient of the logits would outweigh all else.


def within_range(values: Values, dtype: str) -> Values:
    """A mask's fill value must stay finite in a narrower dtype."""
    if (
        values.dtype.kind != "f"
        or not is_float(dtype)
        or (limit := largest(dtype)) >= float(np.finfo(values.dtype).max)
    ):
        return values
    return values if dtype == "float64" else np.where(np.isfinite(values), np.clip(values, -limit, limit), values)


class Tensors(abc.ABC):
    """A framework's tensors, and the step's record of them."""

    def __init__(self, call_graph: BaseCallGraph, rows: list[TensorRow]) -> None:
        self.call_graph, self.calls, self.rows = call_graph, call_graph.calls, rows

    @abc.abstractmethod
    def read(self, tensor: Any) -> Values | None:
        """A copy in host memory, as float32 where NumPy lacks the type. None if the values cannot be read."""

    @abc.abstractmethod
    def dtype(self, tensor: Any) -> str: ...

    @abc.abstractmethod
    def shape(self, tensor: Any) -> tuple[int, ...] | None:
        """Of what `read` gives."""

    @abc.abstractmethod
    def write(self, tensor: Any, values: Values) -> bool:
        """In place, and unknown to autograd. False if the tensor cannot take them."""

    @abc.abstractmethod
    def swap(self, tensor: Any, values: Values) -> None:
        """Give it other memory, of any shape. The old memory may be a data set's."""

    @abc.abstractmethod
    def number(self, tensor: Any) -> int:
        """Its row, or -1."""

    @abc.abstractmethod
    def read_again(self, number: int, tensor: Any) -> int:
        """After `write`. Returns a new row with its new fingerprint."""

    @abc.abstractmethod
    def weight_name(self, tensor: Any) -> str: ...

    def stored_number(self, number: int) -> int:
        """When the step is written."""
        return number


@dataclasses.dataclass(slots=True)
class Choice:
    """A call that has chosen indices along an axis of `scores`, or has compared `scores` with `other`."""

    result: Any
    scores: Any
    axis: int | None = None
    chosen_scores: Any = None  # a further result, as that of `topk`
    is_ordered: bool = True
    other: Any = None  # a tensor or a number


@dataclasses.dataclass(slots=True)
class _Scope:
    boundary: str  # this module or the nearest around it that is one, by the leader's name
    code: str
    turn: int = -1  # among the calls of this boundary in its pass; -1 for a module that is none
    input_size: int = 0


class Party(abc.ABC):
    changes_values = False

    def __init__(self, tensors: Tensors, models: Models, *, is_first: bool) -> None:
        self._tensors, self._models = tensors, models
        self.is_first = is_first  # the step before it was not led
        self.takes_batches = True  # not between a backward pass and the next forward pass
        self._pass = ""
        self._turns: collections.Counter[Hashable] = collections.Counter()
        self._met: set[str] = set()
        self._boundaries: dict[int, str] = {}  # by a module's id
        self._boundary_names: set[str] = set()
        self._scopes = [_Scope("", "")]
        self._gradients: dict[int, list[Item]] = {}  # by a module's output
        self._shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @abc.abstractmethod
    def _weights(self, model: Model) -> dict[str, str]:
        """Returns the leader's name of each boundary, by its own."""

    @abc.abstractmethod
    def _state(self, optimizer: str, weights: list[tuple[Any, dict[str, Any]]]) -> None: ...

    @abc.abstractmethod
    def _generators(self, item: Item) -> None: ...

    @abc.abstractmethod
    def _batch(self, item: Item, tensor: Any, *, is_judged: bool, is_written: bool, names: set[str]) -> None: ...

    @abc.abstractmethod
    def _boundary(self, item: Item, tensor: Any) -> None: ...

    @abc.abstractmethod
    def repeat(self, tensor: Any) -> None:
        """A module's input, as activation checkpointing computes it again."""

    @abc.abstractmethod
    def _draw(self, item: Item, own: Values, state: Hashable) -> Values | None: ...

    @abc.abstractmethod
    def draw_again(self, state: Hashable) -> Values | None:
        """What stood for the draw that began with this state of the generator."""

    @abc.abstractmethod
    def _choice(self, item: Item, choice: Choice) -> None: ...

    @abc.abstractmethod
    def choose_again(self, choice: Choice) -> None: ...

    @abc.abstractmethod
    def turn_off(self, op: str) -> None:
        """A kernel that would draw inside itself is about to run without."""

    def mask_for_kernel(self, size: int, state: Hashable) -> Values | None:
        """The leader's dropout mask, where this job has fused that dropout into a kernel."""
        return None

    def wants_dropout(self, shape: tuple[int, ...]) -> bool:
        return True

    @abc.abstractmethod
    def write(self, moved: Callable[[int], int], *, is_training: bool) -> None:
        """`moved` gives each call's number in the stored step."""

    def meet(self, root: Any, *, is_called: bool) -> None:
        """A model that is called is taken then: until its pass, the script may still write its weights."""
        model = self._models.of(root)
        model.is_called |= is_called
        if model.key not in self._met and (is_called or self.is_first or not model.is_called):
            self._met.add(model.key)
            self._models.describe(model)
            names = self._weights(model)
            self._boundaries |= {key: names[path] for key, path in model.paths.items() if path in names}
            self._boundary_names.update(names.values())

    def begin_pass(self, root: Any, *, builds_graph: bool) -> None:
        self.meet(root, is_called=True)
        kind = f"{self._models.of(root).key} {'training' if builds_graph else 'inference'}"
        self._pass, self.takes_batches = f"{kind} {self._next_turn(kind)}", True
        self._generators(Item(Kept.GENERATORS, self._pass, dtype="float64"))

    def update_starts(self, weights: list[tuple[Any, dict[str, Any]]]) -> None:
        """With each of an optimizer's weights, and its state."""
        self._state(f"optimizer{self._next_turn('update')}", weights)

    @property
    def has_passes(self) -> bool:
        return bool(self._pass)

    def _next_turn(self, *key: str) -> int:
        self._turns[key] += 1
        return self._turns[key] - 1

    def batches(self, tensors: Named, *, is_argument: bool, carried: Iterable[Any] = (), written: Any = None) -> None:
        """Tensors that are about to be recorded as given. Those that an earlier step made are `carried`."""
        names, unjudged = {name for name, _ in tensors}, set(map(id, carried))
        # Before a pass, the script works on what lasts, such as a moving average.
        is_judged = bool(self._pass) or not any(model.is_called for model in self._models)
        for name, tensor in tensors if self.takes_batches else ():
            item = Item(Kept.BATCH, self._pass, "model" if is_argument else "", name)
            judged = is_judged and id(tensor) not in unjudged
            self._batch(item, tensor, is_judged=judged, is_written=tensor is written, names=names)
            self.share(tensor)

    def share(self, tensor: Any) -> None:
        """It is the same in both jobs by now."""
        self._shared[id(tensor)] = tensor

    def is_shared(self, tensor: Any) -> bool:
        return self._shared.get(id(tensor)) is tensor

    def prepared(self, given: Named, results: Named, *, is_shared_draw: bool) -> None:
        """What the script makes of a shared batch is its own work, and is compared as it is."""
        is_shared = is_shared_draw or (bool(given) and all(self.is_shared(tensor) for _, tensor in given))
        for _, tensor in results:
            if is_shared:
                self.share(tensor)
            else:
                self._shared.pop(id(tensor), None)

    def is_boundary(self, module: Any) -> bool:
        """A wrapper has the path of the module that it wraps."""
        return self._boundaries.get(id(module), self._scopes[-1].boundary) != self._scopes[-1].boundary

    def enter(self, module: Any, code: str, inputs: Named) -> None:
        outer = self._scopes[-1]
        if not self.is_boundary(module):
            self._scopes.append(_Scope(outer.boundary, code))
            return
        path = self._boundaries[id(module)]
        self._scopes.append(scope := _Scope(path, code, self._next_turn(self._pass, path)))
        floats = [(name, tensor) for name, tensor in inputs if is_float(self._tensors.dtype(tensor))]
        for place, (name, tensor) in enumerate(floats):
            if (number := self._tensors.number(tensor)) < 0:
                continue
            row = self._tensors.rows[number]
            scope.input_size = max(scope.input_size, _size(row))
            if row.call >= 0 and not row.name and (row.requires_grad or not place):
                slot = f"{name if place else ''}#{scope.turn}"
                self._boundary(Item(Kept.INPUT, self._pass, path, slot, f"{outer.code} {code}", number), tensor)

    def leave(self, outputs: Named) -> None:
        scope = self._scopes.pop()
        floats = [tensor for _, tensor in outputs if is_float(self._tensors.dtype(tensor))] if scope.turn >= 0 else []
        for place, tensor in enumerate(floats):
            number = self._tensors.number(tensor)
            if number >= 0 and _size(self._tensors.rows[number]) <= (_WIDEST_OUTPUT * scope.input_size or 1 << 62):
                code = f"{self._scopes[-1].code} {scope.code}"
                item = Item(Kept.GRADIENT, self._pass, scope.boundary, f"{place}#{scope.turn}", code)
                self._gradients.setdefault(number, []).append(item)

    def wants_gradient(self, output: int) -> bool:
        return output in self._gradients

    def begins_to_want_gradient(self, output: int) -> bool:
        return self.wants_gradient(output) and not self._next_turn("gradient", str(output))

    def gradient(self, output: int, tensor: Any, scale: float) -> None:
        """All of the gradient of a module's output, before the module's backward pass reads it."""
        if (number := self._tensors.number(tensor)) >= 0:
            for item in self._gradients[output]:
                self._boundary(dataclasses.replace(item, number=number, scale=scale), tensor)

    def _here(self, kind: str, name: str, site: Site) -> Item:
        line = zlib.crc32(linecache.getline(*site).strip().encode(errors="replace"))
        return Item(kind, self._pass, self._scopes[-1].boundary, name, str(line))

    def draw(self, own: Values, dtype: str, site: Site, state: Hashable) -> Values | None:
        """Returns the values that are to stand for the job's own, if there are any."""
        item = self._here(Kept.DRAW, draw_name(dtype, own.size), site)
        item.dtype = dtype
        return self._draw(item, own, state)

    def note_shared_draw(self, first_call: int) -> None:
        """Any difference in the results of these calls is now their own."""
        for row in self._tensors.calls[first_call:]:
            row.random_state = 0

    def choice(self, choice: Choice, site: Site) -> None:
        shapes = self._tensors.shape(choice.scores), self._tensors.shape(choice.result)
        if shapes[0] is not None and shapes[1] is not None:
            kind = "indices" if choice.other is None else "comparison"
            self._choice(
                self._here(Kept.CHOICE, f"{kind} {math.prod(shapes[1])} of {math.prod(shapes[0])}", site), choice
            )


def draw_name(dtype: str, size: int) -> str:
    return f"{'mask' if dtype == 'bool' else 'floats' if is_float(dtype) else 'integers'} {size}"


def _size(row: TensorRow) -> int:
    return math.prod(row.shape)
