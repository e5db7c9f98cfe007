"""PyTorch's hooks around every optimizer's `step`. In early releases, `torch.compile` takes them off for good."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.hooks import Subscriptions
from trainprobe.collect.patches import Patches

StepHook = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # an optimizer, and the arguments of its `step`
COMPILER_MAY_UNHOOK = torch.__version__ < "2.6"  # 2.1 does; the later ones of these are checked at run time
_ours: list[tuple[StepHook, StepHook]] = []
_patches = Patches()


class StepHooks:
    def __init__(self, before: StepHook = lambda *_: None, after: StepHook = lambda *_: None) -> None:
        self._hooks = before, after
        self._handles = [register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)]
        self._subscriptions = Subscriptions()
        if COMPILER_MAY_UNHOOK:
            _ours.append(self._hooks)
            self._subscriptions.callback(self._leave)
            self._subscriptions.after(internals.COMPILE, lambda *_: keep_hooked())
            keep_hooked()

    def _leave(self) -> None:
        _ours.remove(self._hooks)
        if not _ours:
            _patches.undo()

    def remove(self, *, is_stepping: bool = False) -> None:
        """PyTorch iterates over its hooks during a step, so then they stay, and must do nothing."""
        self._subscriptions.close()
        for handle in () if is_stepping else self._handles:
            handle.remove()


def keep_hooked() -> None:
    """Put our hooks back where the compiler has taken them off. The job's own stay off, as they would without us."""
    for cls in vars(torch.optim).values() if _ours else ():
        is_marked = isinstance(cls, type) and getattr(vars(cls).get("step"), "hooked", False)
        if is_marked and not _calls_hooks(inspect.unwrap(cls.step, stop=_calls_hooks)):
            _patches.set(cls, "step", _with_hooks(cls.step))


def _calls_hooks(step: Any) -> bool:
    """Whether it is the wrapper that PyTorch puts around `step()`, or ours."""
    code = getattr(step, "__code__", None)
    return code is not None and (code.co_filename == __file__ or internals.calls_step_hooks(step))


def _with_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        hooks = tuple(_ours)
        for before, _ in hooks:
            args, kwargs = before(args[0], args, kwargs) or (args, kwargs)
        result = original(*args, **kwargs)
        for _, after in hooks:
            after(args[0], args, kwargs)
        return result

    return step
