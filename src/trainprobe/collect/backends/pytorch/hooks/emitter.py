"""Turns PyTorch's calls into events for the collectors.

The hooks on modules, operators and collectives exist only while a collector wants them, or forward passes are counted.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.hooks.compiled import CompiledCall, around_compiled
from trainprobe.collect.backends.pytorch.hooks.device_graphs import GraphWatch
from trainprobe.collect.backends.pytorch.hooks.first_use import FirstUse
from trainprobe.collect.backends.pytorch.hooks.groups import collective_of, follow_new_backends
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.backends.pytorch.internals import can_observe, in_backward, is_capturing
from trainprobe.collect.backends.pytorch.names import has_weights, uncompiled
from trainprobe.collect.backends.pytorch.operators import is_query
from trainprobe.collect.events import Collector, ModuleCall
from trainprobe.collect.hooks import Call, Handler, Run, Subscriptions


class Emitter:
    def __init__(self, session: PassSession, lasting: Subscriptions) -> None:
        self._session = session
        self._subscriptions = Subscriptions()
        self._state: tuple[object, ...] = ()
        self._collectors: list[Collector] = []  # those that see modules now
        self._operator_handlers: list[Handler] = []
        self.mode = FunctionMode(self._operator_called)
        first_use = FirstUse(session, lambda: not (self.depth or self.suspended))
        self.first_use = FunctionMode(first_use.operator_called, is_outer=True)
        self.depth = 0  # of module calls
        self.suspended = 0
        self.in_optimizer = False
        self.has_compiled = False  # in this step
        lasting.around(internals.BACKWARD, self._backward_called)
        around_compiled(lasting, self._compiled_called)
        follow_new_backends(lasting)
        self.graphs = GraphWatch(session, lasting, lambda: not (self.depth or self.suspended or in_backward()))

    def refresh(self) -> None:
        session = self._session
        is_on = not (self.suspended or session.is_finished)
        collectors = [collector for collector in session.collectors.values() if is_on and collector.sees_modules]
        counts, waits = is_on and session.counts_passes, is_on and session.awaits_training
        if (state := (counts, waits, session.recorder, *collectors)) != self._state:
            self._state, self._collectors = state, collectors
            self._subscriptions.close()
            if counts or collectors or waits:
                handler = self._module_called if counts or collectors else self._called_while_waiting
                self._subscriptions.around(internals.MODULE_CALL, handler)
            if (counts and session.thread is None) or any(collector.sees_collectives for collector in collectors):
                self._subscriptions.around(internals.COLLECTIVE, self._collective_called)
            for collector in collectors:
                collector.subscribe(self._subscriptions)
        self._operator_handlers = [collector.around_operator for collector in collectors if collector.sees_operators]
        self.first_use.place(is_on and session.looks_for_bare_weights)
        self.mode.place(self._uses_mode(in_backward()))

    def _uses_mode(self, is_in_backward: bool) -> bool:
        # A compiled backward pass is compiled when it first runs, and must not meet the mode.
        return bool(self._operator_handlers) and not (is_in_backward and self.has_compiled)

    @contextlib.contextmanager
    def suspension(self) -> Iterator[None]:
        self.suspended += 1
        self._session.safely(self._session.configuration.end_set_up)
        self._session.safely(self.refresh)
        try:
            yield
        finally:
            self.suspended -= 1
            self._session.safely(self.refresh)

    def set_in_optimizer(self, is_inside: bool) -> None:
        if self.in_optimizer != is_inside:
            self.in_optimizer = is_inside
            for collector in self._collectors:
                self._session.safely(collector.optimizer_code_runs, is_inside)

    def is_on_training_thread(self) -> bool:
        return self._session.thread in (None, threading.get_ident()) or in_backward()

    def _takes_thread(self) -> bool:
        """An engine generates on a thread of its own, which must not pass for the one that trains."""
        session = self._session
        if session.thread is None:
            may_train = torch.is_grad_enabled() or not session.is_training
            return may_train or threading.get_ident() == threading.main_thread().ident
        if self.is_on_training_thread():
            return True
        if session.is_finished or any(thread.ident == session.thread for thread in threading.enumerate()):
            return False
        session.thread = threading.get_ident()  # the one that called the first model has ended
        session.safely(self.refresh)
        return True

    def _called_while_waiting(self, call: Call, run: Run) -> Any:
        """An evaluation may be followed by training. Until then it costs an inference next to nothing."""
        return self._module_called(call, run) if torch.is_grad_enabled() else run()

    def _compiled_called(self, call: CompiledCall, run: Run) -> Any:
        if not (self._collectors or self._session.counts_passes) or (call.is_off and call.module is None):
            return run()
        return self._module_called(Call(run, call.name, (call.module, *call.args), call.kwargs), run, not call.is_off)

    def _module_called(self, call: Call, run: Run, is_compiled: bool = False) -> Any:
        """The first argument is the module, or None for a compiled function."""
        session, module, args = self._session, call.args[0], call.args[1:]
        is_wrapper = module is not None and uncompiled(module) is not module
        if self.suspended or (is_wrapper and internals.compiler_is_off()) or is_capturing():
            return run()
        if not self._takes_thread():
            session.tell(lambda collector: collector.module_missed())
            return session.around([collector.around_missed_module for collector in self._collectors], call, run)
        is_compiled = is_compiled or is_wrapper or isinstance(module, torch.jit.ScriptModule)
        is_outermost = not (self.depth or in_backward())
        is_pass = is_outermost and (module is None or bool(session.safely(has_weights, module)))
        if is_pass and can_observe():
            session.safely(session.model_called, call.name if module is None else module, args, call.kwargs)
        is_sealed = is_compiled or (self._seals_fast_paths and bool(session.safely(internals.takes_fast_path, module)))
        self.has_compiled |= is_compiled
        name = call.name if module is None else type(module).__name__
        event = ModuleCall(module, name, args, call.kwargs, is_outermost, is_pass, is_compiled, is_sealed)
        handlers = [collector.around_module for collector in self._collectors]
        self.depth += 1
        try:
            return session.around(handlers, event, functools.partial(self._sealed, run) if is_sealed else run)
        finally:
            self.depth -= 1
            if not self.depth:
                session.safely(session.end_step_if_due)

    @property
    def _seals_fast_paths(self) -> bool:
        return bool(self._operator_handlers) or self._session.recorder is not None

    def _sealed(self, run: Run) -> Any:
        with self.suspension():
            return run()

    def _operator_called(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_query(func):  # a third of all calls
            return func(*args, **kwargs)
        run = functools.partial(func, *args, **kwargs)
        return self._session.around(self._operator_handlers, Call(func, "", args, kwargs), run)

    def _collective_called(self, call: Call, run: Run) -> Any:
        if is_capturing():
            return run()
        session, collective = self._session, collective_of(call)
        # A later stage of a pipeline begins its first step by receiving, not by calling a module.
        if session.thread is None and call.name == "recv" and session.safely(_is_activation, collective.outputs):
            session.safely(session.start)
        handlers = [collector.around_collective for collector in self._collectors if collector.sees_collectives]
        return session.around(handlers, collective, run)

    def _backward_called(self, call: Call, run: Run) -> Any:
        session = self._session
        if session.is_finished or internals.is_compiler_at_work():
            return run()
        event = internals.backward_of(call)
        roots, trains = event.roots, event.trains
        if is_capturing():
            if trains:
                session.safely(self.graphs.backward_captured, roots)
            return run()
        if session.thread is None and not (self.depth or self.suspended):
            session.safely(session.start)
        if trains:
            session.safely(session.backward_starting)
            if session.keeps_losses and not self.in_optimizer:  # nor are a line search's losses kept
                session.safely(session.losses.read, roots)
        if session.only_keeps_losses:
            result = run()
        else:
            # Compiled code hides no backward pass from a collector that follows every step.
            collectors = [c for c in session.collectors.values() if c.follows_every_step or c in self._collectors]
            handlers = [collector.around_backward for collector in collectors]
            result = session.around(handlers, event, functools.partial(self._seen, run))
        if trains:
            session.safely(session.backward_ended)
        if session.recorder is None:  # or else PyTorch would put the recorder's mode back after its step
            session.safely(session.end_step_if_due)
        return result

    def _seen(self, run: Run) -> Any:
        """PyTorch takes the mode off for backward(); recomputation is seen only if it is put back."""
        with self.mode.placed(self._uses_mode(True) and self.is_on_training_thread() and can_observe()):
            return run()


def _is_activation(received: Any) -> bool:
    return any(tensor.is_floating_point() and tensor.dim() > 1 for _, tensor in tensors_in(received))
