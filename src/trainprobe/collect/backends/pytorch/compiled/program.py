"""A graph of Dynamo's as a flat list of operators, each with its modules, its line and the modes that it runs in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from trainprobe.collect.callsite import NOWHERE, Site


class Unsupported(Exception):
    """A graph must not be evaluated beside the job. The message completes "because ..."."""


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """Stands for a value of the graph."""

    name: str
    holds_tensors: bool = True


Values = dict[Slot, Any]


@dataclasses.dataclass(frozen=True, slots=True)
class Modes:
    """What the graph itself has set. The rest is as its caller left it."""

    grad: bool | None = None
    autocasts: tuple[tuple[str, Any, bool], ...] = ()  # device type, dtype or None, is enabled
    attention: tuple[str, ...] | None = None  # the kernels that are allowed


@dataclasses.dataclass(eq=False, slots=True)
class Span:
    """One call of a module, or of a custom autograd function."""

    callee: Any  # Dynamo's name for the module, since layers may share a graph; or the function's class
    site: Site
    args: Any
    kwargs: Any
    result: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    slot: Slot
    target: Any  # a callable, or the name of a method of the first argument
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes = dataclasses.field(default_factory=Modes)
    site: Site = NOWHERE
    modules: tuple[Span, ...] = ()  # the outermost first; last, a custom function that needs no gradient
    checkpoint: object = None  # the same for all operators of one activation checkpoint
    is_plumbing: bool = False  # eager code has no such call
    function: Span | None = None  # of a custom autograd function, as is its
    body: Program | None = None

    @property
    def name(self) -> str:
        target = getattr(self.target, "overloadpacket", self.target)
        return target if isinstance(target, str) else str(getattr(target, "__name__", ""))


class Stage(NamedTuple):
    """An operator, the module calls that begin and end with it, and the values that it is the last to need."""

    op: Op
    entered: tuple[Span, ...]
    left: tuple[Span, ...]
    freed: list[Slot]


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Slot]
    ops: list[Op]
    outputs: Any  # a nest of slots and constants
    written: frozenset[Slot] = frozenset()  # the inputs that it may change in place
    written_unseen: frozenset[Slot] = frozenset()  # those of them whose versions would not show it
    is_dynamic: bool = False  # it was compiled for any size

    @functools.cached_property
    def stages(self) -> list[Stage]:
        stages, needed = [], {*slots_in(self.outputs), *self.inputs}
        for place, op in reversed(list(enumerate(self.ops))):
            before = self.ops[place - 1].modules if place else ()
            after = self.ops[place + 1].modules if place + 1 < len(self.ops) else ()
            entered = tuple(span for span in op.modules if span not in before)
            left = tuple(span for span in reversed(op.modules) if span not in after)
            given = [(span.args, span.kwargs) for span in (*entered, op.function) if span is not None]
            used = {op.slot, *slots_in((op.args, op.kwargs, given, [span.result for span in left]))}
            stages.append(Stage(op, entered, left, list(used - needed)))
            needed |= used
        return stages[::-1]

    def part(self, start: int, stop: int) -> Program:
        """These operators as a program of their own. Sizes and other plain values are among its inputs."""
        ops = [op for op in self.ops[start:stop] if op.slot.holds_tensors]
        made = {op.slot for op in ops}
        inputs = [slot for slot in slots_in([(op.args, op.kwargs) for op in ops]) if slot not in made]
        later = slots_in(([(op.args, op.kwargs) for op in self.ops[stop:]], self.outputs))
        used = {*later, *slots_in([(op.args, op.kwargs) for op in ops])}
        # A call that is made for what it writes has a result that nothing reads.
        outputs = [op.slot for op in ops if op.slot in later or (op.slot not in used and stop < len(self.ops))]
        ops = [dataclasses.replace(op, checkpoint=None, modules=()) for op in ops]
        return Program(inputs, ops, outputs, frozenset(inputs))


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of tuples, lists, dicts and slices with other leaves."""
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    if isinstance(value, tuple) and type(value).__name__ != "Size":
        items = [mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped([value.start, value.stop, value.step], change))
    return change(value)


def leaves_of(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def slots_in(value: Any) -> dict[Slot, None]:
    """Each once, in order."""
    return dict.fromkeys(leaves_of(value, Slot))


def filled(value: Any, values: Values) -> Any:
    return mapped(value, lambda leaf: values.get(leaf) if type(leaf) is Slot else leaf)
