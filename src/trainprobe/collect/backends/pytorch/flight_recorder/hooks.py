"""PyTorch's operators, collectives, losses and steps, for the flight recorder."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe import devices
from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.compiled import around_compiled
from trainprobe.collect.backends.pytorch.hooks.groups import collective_of, follow_new_backends
from trainprobe.collect.backends.pytorch.hooks.mailbox import Mailbox
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.hooks.step_hooks import StepHooks
from trainprobe.collect.backends.pytorch.internals import is_compiling
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.flight_recorder.recorder import FlightRecorder
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.common.spans import format_spans

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_groups: weakref.WeakKeyDictionary[Any, tuple[str, str, list[int]]] = weakref.WeakKeyDictionary()


def follow(flight_recorder: FlightRecorder) -> None:
    subscriptions, sites = Subscriptions(), CallSites(os.path.dirname(torch.__file__))
    if "crash" in flight_recorder.types:
        _Operators(flight_recorder, sites).start(subscriptions)
    if "hang" in flight_recorder.types:
        note = functools.partial(_note_collective, flight_recorder, sites)
        subscriptions.before(internals.COLLECTIVE, functools.partial(flight_recorder.safely, note))
        follow_new_backends(subscriptions)
    if "numerics" in flight_recorder.types:
        subscriptions.before(
            internals.BACKWARD, functools.partial(flight_recorder.safely, _Losses(flight_recorder).note)
        )

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not (is_compiling() or internals.is_capturing()):
            flight_recorder.safely(flight_recorder.optimizer_stepped, optimizer, _device_bytes)

    StepHooks(after=stepped)


def _device_bytes() -> int:
    return next((module.memory_allocated() for module in devices.started().values()), 0)


class _Operators:
    def __init__(self, flight_recorder: FlightRecorder, sites: CallSites) -> None:
        self._flight_recorder = flight_recorder
        self._site = sites.current
        self._mode = FunctionMode(self._operator_called)
        self._has_compiled_module = False
        self._optimizer: int | None = None  # the one that the mode has stepped aside for

    def start(self, subscriptions: Subscriptions) -> None:
        around_compiled(subscriptions, lambda call, run: self._cross("torch.compile", call.args, run))
        subscriptions.after(internals.COMPILE, self._compiled)
        for kind in internals.FAST_PATH_MODULES:
            self._add_boundary(kind, internals.takes_fast_path)
        StepHooks(self._before_optimizer, self._after_optimizer)
        os.register_at_fork(after_in_child=lambda: self._mode.place(False))
        self._mode.place(True)

    def _compiled(self, call: Call, compiled: Any) -> None:
        if isinstance(compiled, Module) and not self._has_compiled_module:
            self._has_compiled_module = True
            self._add_boundary(type(compiled), lambda module: True)

    def _before_optimizer(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Its dozen calls for each parameter would fill the ring. A closure, though, runs the model."""
        if not is_compiling() and not any(map(callable, (*args[1:], *kwargs.values()))) and self._mode.is_placed():
            self._flight_recorder.safely(self._write, f"{type(optimizer).__name__}.step", ())
            self._optimizer = id(optimizer)
            self._mode.place(False)

    def _after_optimizer(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling() and self._optimizer == id(optimizer):
            self._optimizer = None
            self._mode.place(True)

    def _add_boundary(self, kind: type, would_notice: Callable[[Module], bool]) -> None:
        """On these classes alone: a hook on all modules would stay on while the compiler reads them."""

        @functools.wraps(getattr(Module, internals.CALL_METHOD))
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            inherited = getattr(Module, internals.CALL_METHOD)  # looked up now, since it may be hooked
            if is_compiling() or not would_notice(module):
                return inherited(module, *args, **kwargs)
            return self._cross(type(module).__name__, args, functools.partial(inherited, module, *args, **kwargs))

        setattr(kind, internals.CALL_METHOD, call)

    def _cross(self, name: str, args: tuple[Any, ...], run: Run) -> Any:
        if not self._mode.is_placed():
            return run()
        with self._mode.placed(False):
            self._flight_recorder.safely(self._write, name, args)
            return run()

    def _operator_called(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if name := operator_name(func):
                self._write(name, args)
        except Exception:  # a nested tensor has no shape; the call goes unseen
            pass
        return func(*args, **kwargs) if kwargs else func(*args)

    def _write(self, name: str, args: tuple[Any, ...]) -> None:
        self._flight_recorder.operator(name, self._site(), *[value.shape for value in args if type(value) in _PLAIN])


def _note_collective(flight_recorder: FlightRecorder, sites: CallSites, call: Call) -> None:
    collective = collective_of(call)
    if (op := collective.op) == "monitored_barrier":
        return
    if (group := collective.group) not in _groups:
        names, all_ranks = internals.known_groups()
        ranks = list(all_ranks.get(group, ()))
        _groups[group] = names.get(group, "?"), format_spans(ranks), ranks
    name, members, ranks = _groups[group]
    tensor = collective.outputs if op == "recv" else collective.inputs
    while isinstance(tensor, list):
        tensor = tensor[0] if tensor else None
    shape, dtype = (tensor.shape, str(tensor.dtype)[6:]) if isinstance(tensor, torch.Tensor) else ((), "")
    if op in ("send", "recv"):  # each direction between two ranks is a sequence of its own
        peer = call.args[2] if call.name != "recv_anysource" and len(call.args) > 2 else None
        ends = [] if peer is None or not ranks else [ranks[group.rank()], ranks[peer]][:: 1 if op == "send" else -1]
        name, members = f"{name} {'>'.join(map(str, ends))}", format_spans(ends)
    flight_recorder.collective(name, members, op, shape, dtype, sites.current())


class _Losses:
    def __init__(self, flight_recorder: FlightRecorder) -> None:
        self._flight_recorder = flight_recorder
        self._mailbox: Mailbox | None = None

    def note(self, call: Call) -> None:
        event = internals.backward_of(call)
        if (
            event.trains
            and len(event.roots) == 1
            and type(event.roots[0]) is torch.Tensor
            and not internals.is_capturing()
        ):
            # It may have no values: a trace, or a meta tensor.
            with internals.without_function_modes(), contextlib.suppress(RuntimeError):
                if (loss := event.roots[0].detach()).numel() == 1:
                    self._flight_recorder.loss(float(loss) if loss.is_cpu else self._send(loss))

    def _send(self, loss: torch.Tensor) -> Callable[[bool], float | None]:
        if self._mailbox is None or self._mailbox.is_full:
            self._mailbox = Mailbox()
        return self._mailbox.send(loss.reshape(()).float())
