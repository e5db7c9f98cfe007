"""The per-step hooks: optimizers and GradScaler. They count steps whether or not one is recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.emitter import Emitter
from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.backends.pytorch.hooks.step_hooks import StepHooks
from trainprobe.collect.hooks import Call, Run, Subscriptions

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerWatch:
    def __init__(self, session: PassSession, emitter: Emitter) -> None:
        self._session, self._emitter = session, emitter
        self._depth = 0  # one optimizer may step another
        self._steps_taken = 0
        self._subscriptions = subscriptions = Subscriptions()
        subscriptions.after(internals.OPTIMIZER_CREATION, lambda call, _: session.safely(self._created, call.args[0]))
        for hook in (internals.SCALER_SUBCLASS, internals.SCALER_CREATION):  # a method may be set in between
            subscriptions.after(hook, lambda *_: session.safely(internals.refresh_hooks))
        subscriptions.around(internals.SCALING, self._around_scaling)
        subscriptions.around(internals.SCALER_STEP, self._around_scaler_step)
        # A job may compile its optimizer; the hooks must still run as Python.
        self._hooks = StepHooks(
            internals.never_compiled(lambda *a: session.safely(self._before, *a)),
            internals.never_compiled(lambda *a: session.safely(self._after, a[0])),
        )
        self._removed = False

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    def remove(self) -> None:
        self._removed = True
        self._subscriptions.close()
        self._hooks.remove(is_stepping=self.is_stepping)

    def _created(self, optimizer: Any) -> None:
        internals.refresh_hooks()
        self._session.optimizer_created(optimizer)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._removed:
            return None
        if internals.is_capturing():
            self._emitter.graphs.optimizer_captured(optimizer)
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        self._session.optimizer_starting(optimizer)
        # Lightning and L-BFGS run the forward and backward passes inside step(), as its closure.
        if callable(kwargs.get("closure")):
            self._emitter.set_in_optimizer(True)
            return args, {**kwargs, "closure": self._closure_wrapper(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            self._emitter.set_in_optimizer(True)
            return (args[0], self._closure_wrapper(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _closure_wrapper(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        calls = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls > 1:  # a line search: its trial weights are the optimizer's business
                with self._emitter.suspension():
                    return closure(*args, **kwargs)
            self._emitter.set_in_optimizer(False)
            depth, self._depth = self._depth, 0
            result = closure(*args, **kwargs)
            self._depth = depth
            self._session.safely(self._begin_update, optimizer)
            return result

        return run

    def _begin_update(self, optimizer: Any) -> None:
        self._session.tell(lambda collector: collector.update_starts(optimizer, None))
        self._emitter.set_in_optimizer(True)

    def _after(self, optimizer: Any) -> None:
        if self._removed or internals.is_capturing():
            return
        try:
            if self._depth <= 1:
                self._steps_taken += 1
                self._emitter.set_in_optimizer(False)
                self._session.tell(lambda collector: collector.update_ended(optimizer))
                self._session.optimizer_stepped(optimizer)
        finally:
            self._depth = max(0, self._depth - 1)

    def recover(self) -> None:
        """A forward pass has begun, so a step() that never returned must have raised."""
        self._depth = 0
        self._emitter.set_in_optimizer(False)

    def _around_scaling(self, call: Call, run: Run) -> Any:
        session, scaler = self._session, call.args[0]
        is_on, name = session.safely(scaler.is_enabled), "scale" if call.name == "scale" else "unscale"
        is_captured = internals.is_capturing()
        handlers = [collector.around_scaling for collector in session.collectors.values() if is_on and not is_captured]
        result = session.around(handlers, Call(call.function, name, (*call.args, *call.kwargs.values()), {}), run)
        if name == "scale" and is_captured:
            self._emitter.graphs.scale = getattr(scaler, internals.SCALE, None) if is_on else None
        elif name == "scale":
            session.losses.scale = session.safely(internals.scale_of, scaler) if is_on else None
        return result

    def _around_scaler_step(self, call: Call, run: Run) -> Any:
        taken, result = self._steps_taken, run()
        # After an overflow the step still counts.
        if self._steps_taken == taken and not (self._removed or internals.is_capturing()):
            optimizer = (*call.args, *call.kwargs.values(), None)[1]
            self._session.safely(self._session.update_skipped, optimizer)
        return result
