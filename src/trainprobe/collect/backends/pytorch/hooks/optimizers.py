"""The per-step hooks: optimizers and GradScaler. They count steps whether or not one is recorded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.emitter import Emitter
from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.patches import Patches

_Call = tuple[tuple[Any, ...], dict[str, Any]]
COMPILER_MAY_UNHOOK = torch.__version__ < "2.6"  # 2.1 does; the later ones of these are checked at run time


def _calls_hooks(step: Any) -> bool:
    """Whether it is the wrapper that PyTorch puts around `step()`, or ours."""
    code = getattr(step, "__code__", None)
    return code is not None and (code.co_filename == __file__ or internals.calls_step_hooks(step))


class OptimizerWatch:
    def __init__(self, session: PassSession, emitter: Emitter) -> None:
        self._session, self._emitter = session, emitter
        self._depth = 0  # one optimizer may step another
        self._steps_taken = 0
        self._patches = Patches()
        self._subscriptions = subscriptions = Subscriptions()
        subscriptions.callback(self._patches.undo)
        subscriptions.after(
            internals.OPTIMIZER_CREATION, lambda call, _: session.safely(session.optimizer_created, call.args[0])
        )
        subscriptions.around(internals.SCALING, self._around_scaling)
        subscriptions.around(internals.SCALER_STEP, self._around_scaler_step)
        # A job may compile its optimizer; the hooks must still run as Python.
        self._pre_hook = internals.never_compiled(lambda *a: session.safely(self._before, *a))
        self._post_hook = internals.never_compiled(lambda *a: session.safely(self._after, a[0]))
        self._handles = [
            register_optimizer_step_pre_hook(self._pre_hook),
            register_optimizer_step_post_hook(self._post_hook),
        ]
        self._checked: dict[type, object] = {}  # each class's `step`, when it was last seen to call the hooks
        self._removed = False

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    def remove(self) -> None:
        self._removed = True
        self._subscriptions.close()
        # PyTorch is iterating over its hooks when the last step ends, so then they stay, and do nothing.
        if not self._depth:
            for handle in self._handles:
                handle.remove()

    def keep_hooked(self, optimizers: list[Any]) -> None:
        """In early releases, `torch.compile` takes the hooks off PyTorch's optimizers for good. Only ours come back."""
        for optimizer in optimizers:
            cls: Any = type(optimizer)
            if self._checked.get(cls) is not cls.step and not self._removed:
                step = inspect.unwrap(cls.step, stop=_calls_hooks)
                if not _calls_hooks(step) and getattr(step, "__module__", "").startswith("torch.optim"):
                    self._patches.set(cls, "step", self._step_wrapper(cls.step))
                self._checked[cls] = cls.step

    def _step_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._pre_hook(args[0], args, kwargs) or (args, kwargs)
            result = original(*args, **kwargs)
            self._post_hook(args[0])
            return result

        return wrapper

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._removed:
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
        if self._removed:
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
        handlers = [collector.around_scaling for collector in session.collectors.values() if scaler.is_enabled()]
        result = session.around(handlers, Call(call.function, call.name.rstrip("_"), call.args, call.kwargs), run)
        if call.name == "scale":
            session.losses.scale = getattr(scaler, internals.SCALE) if scaler.is_enabled() else None
        return result

    def _around_scaler_step(self, call: Call, run: Run) -> Any:
        taken, result = self._steps_taken, run()
        if self._steps_taken == taken and not self._removed:  # an overflow: the step still counts
            optimizer = call.args[1] if len(call.args) > 1 else call.kwargs["optimizer"]
            self._session.safely(self._session.update_skipped, optimizer)
        return result
