"""Narrowing a miscompiled graph to the fewest operators that still compile wrongly."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.agreement import Gap, check, distance, values_of
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, Pass, Tensors, copied
from trainprobe.collect.backends.pytorch.compiled.interpreter import Interpreter
from trainprobe.collect.backends.pytorch.compiled.program import (
    Modes,
    Op,
    Program,
    Slot,
    Stage,
    Values,
    filled,
    mapped,
    slots_in,
)
from trainprobe.collect.backends.pytorch.compiled.state import out_of_sight

Backend = Callable[..., Any]


@dataclasses.dataclass
class Narrowed:
    """The operators from `start` up to `stop`, which give a wrong result when they are compiled alone."""

    start: int
    stop: int
    part: Program
    inputs: list[Any]
    gap: Gap
    is_backward: bool  # only its gradients are wrong
    is_smallest: bool = True  # False if the time ran out


class _OutOfTime(Exception):
    pass


def narrow(
    evaluation: Evaluation,
    backend: Backend,
    compiled: Tensors,
    gaps: dict[int, Gap],
    seeds: Tensors | None = None,
    seconds: float = float("inf"),
) -> Narrowed | None:
    """For the results or gradients that `check` has refused. None if they do not come about again.

    Raises what the back end does, if it cannot compile the graph again.
    """
    search, draws = _Search(evaluation, backend, seeds, time.monotonic() + seconds), random.getstate()
    try:
        with internals.compiling_afresh(), out_of_sight(), contextlib.suppress(_OutOfTime):
            wrong = {place: compiled[place] for place, gap in gaps.items() if gap.is_suspect}
            search.run(wrong, gaps, is_dynamic=False)
            if search.best is None and evaluation.program.is_dynamic:
                search.run(wrong, gaps, is_dynamic=True)
            if search.best is None and search.error is not None:
                raise search.error
            return search.best
    finally:
        random.setstate(draws)
    return search.best and dataclasses.replace(search.best, is_smallest=False)


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The largest number below `high` for which it holds, as it does for `low`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


class _Search:
    def __init__(self, evaluation: Evaluation, backend: Backend, seeds: Tensors | None, deadline: float) -> None:
        self._evaluation, self._backend, self._seeds, self._deadline = evaluation, backend, seeds, deadline
        self._program, self._is_dynamic = evaluation.program, False
        self.best: Narrowed | None = None
        self.error: Exception | None = None  # of the whole graph

    def run(self, wrong: Tensors, gaps: dict[int, Gap], *, is_dynamic: bool) -> None:
        self._is_dynamic = is_dynamic
        count, plain = len(self._program.ops), _Keeping(self._program, None)
        self._evaluation.run(plain)

        def repeats_the_job(start: int) -> bool:
            """A compiler may go wrong elsewhere in a part than in the whole, so failing is not enough."""
            self._check_time()
            with contextlib.suppress(Exception):  # a part may not compile
                made = self._evaluation.run(_Compiling(self._backend, start, plain.kept, is_dynamic))
                values = values_of(made, self._seeds)
                return all(distance(values[place], own) <= gaps[place].allowed for place, own in wrong.items())
            return False

        if repeats_the_job(0):
            start, width = _last(0, count, repeats_the_job), 1
        else:  # the wrong values may differ from run to run
            start, width = 0, 1 if self._fails(0, count) else count
        while not self._fails(start, min(start + width, count)):
            if start + width < count:
                width *= 2
            elif start:  # what comes before is needed for the fault to show
                start, width = 0, count
            else:
                return
        stop = min(start + width, count)
        stop -= _last(0, stop - start - width // 2 * (width < count), lambda fewer: self._fails(start, stop - fewer))
        _last(start, stop, lambda later: self._fails(later, stop))

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime

    def _fails(self, start: int, stop: int) -> bool:
        self._check_time()
        part, keeping = self._program.part(start, stop), _Keeping(self._program, start)
        part.is_dynamic = self._is_dynamic
        if not part.outputs:
            return False
        self._evaluation.run(keeping)
        inputs = filled(part.inputs, keeping.kept)
        try:
            with self._evaluation.state.restored():
                own = Evaluation(part, inputs)
            eager, compiled = own.run(Interpreter()), own.run(_Compiling(self._backend, 0, {}, self._is_dynamic))
            worst = _worst(own, compiled, eager, None)
            if is_backward := worst is None and self._seeds is not None:
                worst = _worst(own, compiled, eager, _seeds_for(eager.results))
        except Exception as error:  # a part may not compile
            self.error = error if stop - start == len(self._program.ops) else self.error
            return False
        if worst is None or eager.has_drawn:
            return False
        self.best = Narrowed(start, stop, part, inputs, worst, is_backward)
        return True


def _worst(evaluation: Evaluation, compiled: Pass, eager: Pass, seeds: Tensors | None) -> Gap | None:
    gaps = check(evaluation, values_of(compiled, seeds), values_of(eager, seeds), seeds)
    return max((gap for gap in gaps.values() if gap.is_wrong), key=lambda gap: gap.excess, default=None)


def _seeds_for(results: list[torch.Tensor]) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    return {
        place: torch.randn(result.shape, generator=generator).to(result)
        for place, result in enumerate(results)
        if result.requires_grad
    }


def _detached(value: Any) -> Any:
    """A copy that has no history, but may be written as the tensor could."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = copied(value).requires_grad_(value.requires_grad)
    with torch.enable_grad():
        return copy if value.is_leaf else copy.view_as(copy)


class _Keeping(Interpreter):
    """Keeps the values that are no tensors, and those that are alive before the operator at `start`."""

    def __init__(self, program: Program, start: int | None) -> None:
        super().__init__()
        self._first = None if start is None else program.ops[start]
        self.kept: Values = {}

    def stage(self, stage: Stage, values: Values) -> None:
        if stage.op is self._first:
            self.kept |= mapped(values, _detached)
        super().stage(stage, values)
        if not stage.op.slot.holds_tensors:
            self.kept[stage.op.slot] = values[stage.op.slot]


class _Compiling(Interpreter):
    """Runs the operators before `start` eagerly, and compiles the rest. `plain` has the sizes that those compute."""

    def __init__(self, backend: Backend, start: int, plain: Values, is_dynamic: bool) -> None:
        super().__init__()
        self._backend, self._start, self._plain, self._is_dynamic = backend, start, plain, is_dynamic

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        values = self._plain | dict(zip(program.inputs, inputs, strict=True))
        eager = Interpreter(self.devices)
        for stage in program.stages[: self._start]:
            eager.stage(stage, values)
        part = program.part(self._start, len(program.ops))
        part.is_dynamic = self._is_dynamic
        values |= zip(part.outputs, _run_compiled(self._backend, part, filled(part.inputs, values)), strict=True)
        return filled(program.outputs, values)


def _run_compiled(backend: Backend, part: Program, inputs: list[Any]) -> list[Any]:
    """Sizes stay open only if Dynamo traces the graph again. Without it, more kinds of operator can be compiled."""
    if part.is_dynamic:
        module, args = _graph_module(part, inputs, (torch.Tensor, int, float))
        return list(internals.traced_with_open_sizes(module.forward, backend)(*args))
    module, args = _graph_module(part, inputs, (torch.Tensor,))
    # A back end takes tensors alone for results, and `split` gives several.
    forms = Interpreter().run(part, mapped(inputs, _detached))
    graph, output = module.graph, next(iter(reversed(module.graph.nodes)))
    flat: list[fx.Node] = []

    def flatten(node: fx.Node, form: Any) -> None:
        if isinstance(form, torch.Tensor):
            flat.append(node)
        for place, item in enumerate(form) if isinstance(form, tuple | list) else ():
            flatten(fx.Proxy(node)[place].node, item)

    with graph.inserting_before(output):
        for node, form in zip(output.args[0], forms, strict=True):
            flatten(node, form)
    output.args = (tuple(flat),)
    module.recompile()
    results = iter(backend(module, args)(*args))
    return list(mapped(forms, lambda leaf: next(results) if isinstance(leaf, torch.Tensor) else leaf))


def _graph_module(part: Program, inputs: list[Any], open_types: tuple[type, ...]) -> tuple[fx.GraphModule, list[Any]]:
    """And its arguments. Inputs of other types become constants."""
    graph, args, held = fx.Graph(), list[Any](), dict[str, Any]()

    def argument(value: Any) -> Any:
        if isinstance(value, torch.Size):
            return tuple(map(argument, value))
        if not isinstance(value, open_types):
            return value
        args.append(value)
        return graph.placeholder(f"input{len(args)}")

    def operand(value: Any) -> Any:
        if isinstance(value, torch.Tensor | fx.GraphModule):
            held[name := f"constant{len(held)}"] = value
            return graph.get_attr(name)
        return nodes[value] if isinstance(value, Slot) else value

    nodes: Values = dict(zip(part.inputs, mapped(inputs, argument), strict=True))
    ambient, modes, leave = torch.is_grad_enabled(), Modes(), list[Callable[[], Any]]()
    for op in (*part.ops, None):
        if (wanted := Modes() if op is None else op.modes) != modes:
            while leave:
                leave.pop()()
            modes, leave = wanted, _enter(graph, wanted, ambient)
        if op is not None and part.is_dynamic and isinstance(op.target, internals.HIGHER_ORDER):
            slots = list(slots_in((op.args, op.kwargs)))
            nodes[op.slot] = graph.call_function(_untraced(op, slots), tuple(map(operand, slots)))
        elif op is not None:
            kind = "call_method" if isinstance(op.target, str) else "call_function"
            nodes[op.slot] = graph.create_node(kind, op.target, *mapped((op.args, op.kwargs), operand))
    graph.output(tuple(nodes[slot] for slot in part.outputs))
    return fx.GraphModule(held, graph), args


def _untraced(op: Op, slots: list[Slot]) -> Callable[..., Any]:
    """Dynamo cannot trace again an operator that takes graphs. The back end can."""

    def call(*values: Any) -> Any:
        args, kwargs = filled((op.args, op.kwargs), dict(zip(slots, values, strict=True)))
        return op.target(*args, **kwargs)

    return torch.compiler.allow_in_graph(call)


def _enter(graph: fx.Graph, modes: Modes, has_grad: bool) -> list[Callable[[], Any]]:
    """Adds the nodes that set the modes. Returns what adds those that end them."""
    leave: list[Callable[[], Any]] = []
    if modes.grad not in (None, has_grad):
        graph.call_function(internals.set_grad_enabled, (modes.grad,))
        leave.append(functools.partial(graph.call_function, internals.set_grad_enabled, (has_grad,)))
    enter, end = (getattr(torch.amp, name) for name in (internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST))
    for setting in modes.autocasts:
        leave.append(functools.partial(graph.call_function, end, (graph.call_function(enter, (*setting, None)),)))
    return leave
