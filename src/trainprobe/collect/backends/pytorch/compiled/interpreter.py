"""Running a program eagerly, one operator at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from trainprobe.collect.backends.pytorch.compiled.program import Modes, Op, Program, Stage, Values, filled
from trainprobe.collect.backends.pytorch.compiled.state import State, in_modes

T = TypeVar("T")
_UNSET = Modes()


class Interpreter:
    """A subclass watches the operators, or changes their results."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self.devices = list(devices)

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        values = dict(zip(program.inputs, inputs, strict=True))
        for region, group in itertools.groupby(program.stages, lambda stage: stage.op.checkpoint):
            if region is None or not torch.is_grad_enabled():
                self.run_stages(group, values)
            else:
                values = self._run_checkpointed(list(group), values)
        return filled(program.outputs, values)

    def _run_checkpointed(self, stages: list[Stage], values: Values) -> Values:
        return dict(self.without_saving(lambda interpreter: interpreter.run_stages(stages, dict(values))))

    def run_stages(self, stages: Iterable[Stage], values: Values) -> Values:
        for stage in stages:
            self.stage(stage, values)
            for slot in stage.freed:
                values.pop(slot, None)
        return values

    def without_saving(self, work: Callable[[Interpreter], T]) -> T:
        """Keeps no activation: the backward pass does the work again."""
        state, pending = State.now(self.devices), [self]
        again = self.repeater()

        def body() -> T:
            if pending:
                return work(pending.pop())
            with state.restored():
                return work(again)

        return checkpoint(body, use_reentrant=False, preserve_rng_state=False)

    def repeater(self) -> Interpreter:
        """One that gives the same values."""
        return self

    def stage(self, stage: Stage, values: Values) -> None:
        op = stage.op
        args, kwargs = filled((op.args, op.kwargs), values)
        if (modes := self.modes_of(op)) == _UNSET:
            values[op.slot] = self.call(op, args, kwargs)
        else:
            with in_modes(modes):
                values[op.slot] = self.call(op, args, kwargs)

    def modes_of(self, op: Op) -> Modes:
        return op.modes

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.body is not None:  # the first two arguments are its forward and its backward graph
            return _CustomFunction.apply(self, op, *args[2:])
        if isinstance(op.target, str):
            return getattr(args[0], op.target)(*args[1:], **kwargs)
        return op.target(*args, **kwargs)


class _CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, interpreter: Interpreter, op: Op, *args: Any) -> Any:
        assert op.body is not None
        result, saved = interpreter.run(op.body, args)
        results = result if isinstance(result, tuple | list) else [result]
        ctx.mark_dirty(*(results[place] for place in op.kwargs.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(results[place] for place in op.kwargs["non_differentiable_idx"]))
        ctx.save_for_backward(*(value.detach() if isinstance(value, torch.Tensor) else None for value in saved))
        ctx.graph, ctx.others = op.args[1], [None if isinstance(value, torch.Tensor) else value for value in saved]
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        with in_modes(Modes(grad=False)):  # the graph ends by turning them on
            return None, None, *ctx.graph(*gradients, *(other if own is None else own for own, other in pairs))
