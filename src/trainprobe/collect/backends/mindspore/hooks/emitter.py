"""Turns MindSpore's calls into events for the collectors. Operators are hooked only in the steps that need them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.hooks import surface
from trainprobe.collect.backends.mindspore.hooks.cell_hooks import CellHooks
from trainprobe.collect.backends.mindspore.hooks.gradient_hooks import GradientHooks
from trainprobe.collect.backends.mindspore.hooks.passes import PassSession
from trainprobe.collect.backends.mindspore.hooks.surface import OperatorCall
from trainprobe.collect.backends.mindspore.record.collectives import collective_name
from trainprobe.collect.events import Collective
from trainprobe.collect.hooks import Call, Handler, Run, Subscriptions


class Emitter:
    def __init__(self, session: PassSession) -> None:
        self._session, self._gate = session, session.gate
        self._cells, self._gradients = CellHooks(session), GradientHooks(session)
        self._lasting, self._own, self._collectors_own, self._operators = (Subscriptions() for _ in range(4))
        self._is_on = False
        self._state: tuple[object, ...] = ()
        self._level: str | None = None
        self._suspended = 0
        self._operator_handlers: list[Handler] = []
        self._collective_handlers: list[Callable[[Collective, Run], Any]] = []
        self._lasting.after(
            internals.OPTIMIZER_CREATION, lambda call, _: session.safely(session.optimizer_created, call.args[0])
        )
        # The hooks come off only for a real compilation: taking them off costs milliseconds.
        self._lasting.around(internals.COMPILE, self._compiling)
        self._lasting.before(internals.CAPTURE_START, lambda call: self._suspend(1))
        self._lasting.around(internals.CAPTURE_END, self._capture_ending)

    def refresh(self) -> None:
        session = self._session
        self._gate.thread = session.thread
        is_on = not (self._suspended or session.is_finished)
        seeing = self._cells.collectors = [c for c in session.collectors.values() if is_on and c.sees_modules]
        subscribers = [c for c in session.collectors.values() if c in seeing or c.follows_every_step]
        if is_on != self._is_on:
            self._is_on = is_on
            self._own.close()
            if is_on:
                self._subscribe()
        if (state := tuple(subscribers) if is_on else ()) != self._state:
            self._state = state
            self._collectors_own.close()
            for collector in subscribers if is_on else ():
                collector.subscribe(self._collectors_own)
        self._operator_handlers = [c.around_operator for c in seeing if c.sees_operators]
        self._collective_handlers = [c.around_collective for c in seeing if c.sees_collectives]
        level = "api" if self._operator_handlers else "module" if self._collective_handlers else None
        if level != self._level:
            self._level = level
            self._operators.close()
            for hook in surface.HOOKS_BY_LEVEL[level] if level else ():
                self._operators.around(hook, self._operator_called)
        if session.is_finished:
            self._lasting.close()

    def _subscribe(self) -> None:
        for hook, handler in (
            (internals.CELL_CALL, self._cells.cell),
            (internals.JIT_CALL, self._cells.jit),
            (internals.TRACING_START, self._gradients.tracing_starts),
            (internals.TRACING_END, self._gradients.tracing_ends),
            (internals.BACKWARD, self._gradients.backward),
            (internals.SCALING, self._session.scalers.scaling),
            (internals.SCALE_ADJUSTMENT, self._session.scalers.adjust),
        ):
            self._own.around(hook, self._gate.guarded(handler))

    def _suspend(self, by: int) -> None:
        self._suspended += by
        self._session.safely(self.refresh)

    @contextlib.contextmanager
    def suspension(self) -> Iterator[None]:
        self._suspend(1)
        try:
            yield
        finally:
            self._suspend(-1)

    def _compiling(self, call: Call, run: Run) -> Any:
        with self.suspension():
            return self._session.in_phase("compile", run)

    def _capture_ending(self, call: Call, run: Run) -> Any:
        try:
            return run()
        finally:
            self._suspend(-1)

    def _operator_called(self, call: Call, run: Run) -> Any:
        """This runs for every operator, and for those inside it."""
        session, gate = self._session, self._gate
        if gate.thread != threading.get_ident() or gate.is_recorders_own:
            return run()
        if gate.muted:
            if gate.on_inner_operator is not None:
                gate.on_inner_operator(call)
            return run()
        if internals.jit_context() or (operator := session.safely(surface.describe, call)) is None:
            return run()
        event = OperatorCall(call.function, operator.name, call.args, call.kwargs, operator)
        gate.muted += 1
        try:
            if operator.collective and (collective := session.safely(_collective_of, event)) is not None:
                run = functools.partial(session.around, self._collective_handlers, collective, run)
            return session.around(self._operator_handlers, event, run)
        finally:
            gate.muted -= 1


def _collective_of(call: OperatorCall) -> Collective:
    tensors, values = call.operator.split(call.args, call.kwargs)
    is_written = [place.partition(".")[0] in ("other", "tensor_list") for place, _ in tensors]
    inputs, outputs = (
        [tensor for (_, tensor), own in zip(tensors, is_written, strict=True) if own is written]
        for written in (False, True)
    )
    return Collective(collective_name(call.operator), str(values.get("group", "")), inputs, outputs, call)
