"""Recording a graph's operators as the calls that eager code would have made."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.interpreter import Interpreter
from trainprobe.collect.backends.pytorch.compiled.program import Op, Slot, Span, Stage, Values, filled, leaves_of
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.operators import describe, is_query
from trainprobe.collect.backends.pytorch.record.api_calls import Pending
from trainprobe.collect.backends.pytorch.record.compiled.scopes import Scopes
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.record.call_graph import Scope
from trainprobe.store.run.schema import CallRow


class EagerCalls(Interpreter):
    """`originals` are the job's own inputs of the graph, and `frame` is the one that calls it."""

    def __init__(self, recorder: Recorder, scopes: Scopes, originals: Sequence[torch.Tensor], frame: FrameType) -> None:
        super().__init__()
        self._recorder, self._call_graph, self._scopes = recorder, recorder.call_graph, scopes
        self._originals, self._frame = originals, frame
        self._mode = FunctionMode(self._operator_called)
        self._copies: list[torch.Tensor] = []
        self._unread: dict[int, int] = {}  # the inputs' places, by the ids of their copies
        self._open: dict[Span, Scope | None] = {}
        self._functions: dict[Span, Pending | None] = {}
        self._values: Values = {}
        self.inputs: dict[int, int] = {}  # their numbers, by place
        self.rows: dict[Slot, CallRow] = {}
        self.numbers: dict[Slot, int] = {}

    def repeater(self) -> Interpreter:
        return Interpreter(self.devices)

    def prepare(self, copies: list[torch.Tensor]) -> None:
        self._copies = copies
        self._unread = {id(copy): place for place, copy in enumerate(copies)}

    def close(self) -> None:
        """After an error too."""
        for span in list(self._functions):
            self._leave(span, {})
        while self._open:
            self._scopes.leave(self._open.popitem()[1], None)
        for place, number in self.inputs.items():
            if (original := self._originals[place]).grad_fn is None:
                self._call_graph.gradients.stand_for(original, number)
                # The gradient of a weight that was written is that of its new value.
                if original.requires_grad and (latest := self._call_graph.registry.peek(self._copies[place])) >= 0:
                    self._call_graph.gradients.stand_for(original, latest)
                    self.inputs[place] = latest
        # The eager graph outlives the call, and refers to this object.
        del self._copies, self._originals, self._frame, self._mode

    def read(self, value: Any) -> None:
        """An input is recorded at its first use, as in eager code. Its copy then goes by the same number."""
        registry = self._call_graph.registry
        for copy in leaves_of(value, torch.Tensor) if self._unread else ():
            if (place := self._unread.pop(id(copy), None)) is None:
                continue
            original = self._originals[place]
            if (number := self._call_graph.resolve([("", original)])[0]) < 0:
                continue
            self.inputs[place] = number
            memory, known = registry.memory(copy), registry.memory(original)
            if memory is not None and known is not None:
                memory.name, memory.computed = known.name, known.computed
            registry.bind(copy, memory, number)
            self._call_graph.gradients.stand_for(copy, number)

    def stage(self, stage: Stage, values: Values) -> None:
        guarded, op, calls = self._recorder.guarded, stage.op, self._call_graph.calls
        for span in stage.entered:
            guarded(self._enter, span, values)
        first, self._values = len(calls), values
        with self._scopes.at(op.site):
            super().stage(stage, values)
        self._values = {}
        if len(calls) > first:
            self.rows[op.slot] = calls[-1]
        guarded(self._note_numbers, stage, values)
        for span in stage.left:
            guarded(self._leave, span, values)

    def _note_numbers(self, stage: Stage, values: Values) -> None:
        for slot in (stage.op.slot, *leaves_of((stage.op.args, stage.op.kwargs), Slot)):
            if slot not in self.numbers and isinstance(tensor := values[slot], torch.Tensor):
                self.numbers[slot] = self._call_graph.registry.peek(tensor)

    def _enter(self, span: Span, values: Values) -> None:
        args, kwargs = given = filled((span.args, span.kwargs), values)
        self.read(given)
        if isinstance(span.callee, type):
            with self._scopes.at(span.site):
                self._functions[span] = self._recorder.api.before_function(span.callee, args, kwargs)
            return
        try:
            module = internals.value_at(span.callee, self._frame)
        except Exception:
            return  # its calls count as its parent's
        self._open[span] = self._scopes.enter(module, span.site, args, kwargs)

    def _leave(self, span: Span, values: Values) -> None:
        self.read(result := filled(span.result, values))
        if (pending := self._functions.pop(span, None)) is not None:
            self._recorder.api.after_function(pending, result)
        self._scopes.leave(self._open.pop(span, None), result)

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if op.is_plumbing:
            return super().call(op, args, kwargs)
        recorder.guarded(self.read, (args, kwargs))
        if op.body is None:
            with self._mode.placed(True):
                return super().call(op, args, kwargs)
        span = op.function or Span(torch.autograd.Function, op.site, op.args[2:], {})
        recorder.guarded(self.read, given := filled((span.args, span.kwargs), self._values))
        pending = recorder.guarded(recorder.api.before_function, span.callee, *given)
        result = None
        try:
            result = super().call(op, args, kwargs)
            return result
        finally:
            if pending is not None:
                recorder.guarded(recorder.api.after_function, pending, result)

    def _operator_called(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, pending = self._recorder, None
        with contextlib.suppress(Exception):  # what cannot be described goes unseen
            if not is_query(func) and (operator := describe(func)) is not None and not operator.ignored:
                pending = recorder.guarded(recorder.api.before, operator, args, kwargs)
        result = func(*args, **kwargs)
        if pending is not None:
            recorder.guarded(recorder.api.after, pending, result)
        return result
