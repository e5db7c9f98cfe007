"""The per-step hooks: optimizers and GradScaler. They count steps whether or not one is recorded."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.collect.patches import Patches

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.session import Session

_Call = tuple[tuple[Any, ...], dict[str, Any]]
COMPILER_MAY_UNHOOK = torch.__version__ < "2.6"  # 2.1 does; the later ones of these are checked at run time


def _calls_hooks(step: Any) -> bool:
    """Whether it is the wrapper that PyTorch puts around `step()`, or ours."""
    code = getattr(step, "__code__", None)
    return code is not None and (code.co_filename == __file__ or "_global_optimizer_pre_hooks" in code.co_names)


class OptimizerWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._depth = 0  # one optimizer may step another
        self._steps_taken = 0
        self._patches = Patches()
        self._patches.wrap(Optimizer, "__init__", self._creation_wrapper)
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        self._patches.wrap(scaler, "scale", self._scale_wrapper)
        self._patches.wrap(scaler, "unscale_", self._unscale_wrapper)
        self._patches.wrap(scaler, "step", self._scaler_step_wrapper)
        # A job may compile its optimizer; the hooks must still run as Python.
        self._pre_hook = torch._disable_dynamo(lambda *a: session.safely(self._before, *a))
        self._post_hook = torch._disable_dynamo(lambda *a: session.safely(self._after, a[0]))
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
        self._patches.undo()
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
                    self._patches.wrap(cls, "step", self._step_wrapper)
                self._checked[cls] = cls.step

    def _step_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._pre_hook(args[0], args, kwargs) or (args, kwargs)
            result = original(*args, **kwargs)
            self._post_hook(args[0])
            return result

        return wrapper

    def _creation_wrapper(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._session.safely(self._session.optimizer_created, optimizer)

        return __init__

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._removed:
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        self._session.optimizer_starting(optimizer)
        # Lightning and L-BFGS run the forward and backward passes inside step(), as its closure.
        if callable(kwargs.get("closure")):
            self._session.interceptors.set_in_optimizer(True)
            return args, {**kwargs, "closure": self._closure_wrapper(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            self._session.interceptors.set_in_optimizer(True)
            return (args[0], self._closure_wrapper(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _closure_wrapper(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        calls = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls > 1:  # a line search: its trial weights are the optimizer's business
                with self._session.interceptors.suspension():
                    return closure(*args, **kwargs)
            self._session.interceptors.set_in_optimizer(False)
            depth, self._depth = self._depth, 0
            result = closure(*args, **kwargs)
            self._depth = depth
            self._session.safely(self._begin_update, optimizer)
            return result

        return run

    def _begin_update(self, optimizer: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.guarded(recorder.updates.before, optimizer)
        if (monitor := self._session.monitor) is not None:
            monitor.guarded(monitor.update_starts, optimizer)
        self._session.interceptors.set_in_optimizer(True)

    def _after(self, optimizer: Any) -> None:
        if self._removed:
            return
        try:
            if self._depth <= 1:
                self._steps_taken += 1
                self._session.interceptors.set_in_optimizer(False)
                if (recorder := self._session.recorder) is not None:
                    recorder.guarded(recorder.updates.after)
                if (monitor := self._session.monitor) is not None:
                    monitor.guarded(monitor.update_ended, optimizer)
                self._session.optimizer_stepped(optimizer)
        finally:
            self._depth = max(0, self._depth - 1)

    def recover(self) -> None:
        """A forward pass has begun, so a step() that never returned must have raised."""
        self._depth = 0
        self._session.interceptors.set_in_optimizer(False)

    def _scale_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            recorder, monitor = self._session.recorder, self._session.monitor
            with (
                self._session.interceptors.suspension()
                if recorder and scaler.is_enabled()
                else contextlib.nullcontext()
            ):
                scaled = original(scaler, outputs)
            self._session.losses.scale = scaler._scale if scaler.is_enabled() else None
            if recorder is not None and scaler.is_enabled():
                recorder.guarded(lambda: recorder.backward.loss_scaled(outputs, scaled, scaler._scale))
            if monitor is not None and scaler.is_enabled():
                monitor.guarded(lambda: monitor.loss_scaled(scaler._scale))
            return scaled

        return scale

    def _unscale_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def unscale_(scaler: Any, optimizer: Any) -> Any:
            recorder, monitor = self._session.recorder, self._session.monitor
            if monitor is not None and scaler.is_enabled():
                monitor.guarded(monitor.gradients.unscaling)
            if recorder is None or not scaler.is_enabled():
                return original(scaler, optimizer)
            with self._session.interceptors.suspension():
                result = original(scaler, optimizer)
            recorder.guarded(recorder.updates.unscaled, optimizer)
            return result

        return unscale_

    def _scaler_step_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            taken = self._steps_taken
            result = original(scaler, optimizer, *args, **kwargs)
            if self._steps_taken == taken and not self._removed:  # an overflow: the step still counts
                self._session.safely(self._skipped, optimizer)
            return result

        return step

    def _skipped(self, optimizer: Any) -> None:
        self._session.optimizer_starting(optimizer)
        self._session.note_skipped_update()
        if (recorder := self._session.recorder) is not None:
            recorder.updates.skipped = True
        if (monitor := self._session.monitor) is not None:
            monitor.guarded(monitor.update_skipped)
        self._session.optimizer_stepped(optimizer)
