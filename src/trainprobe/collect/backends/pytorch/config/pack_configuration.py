"""The hooks behind `ConfigChecker`.

They sit on classes, not on the model, so that it still pickles, copies and compiles as before.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainprobe.collect.backends.pytorch.config.configuration import Configuration
from trainprobe.collect.backends.pytorch.hooks.boundaries import takes_fast_path, with_boundaries
from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling
from trainprobe.collect.backends.pytorch.names import uncompiled, unwrapped
from trainprobe.collect.backends.pytorch.record.api_calls import can_observe
from trainprobe.collect.config.pack_configuration import BasePackConfiguration
from trainprobe.collect.patches import Patches


class PackConfiguration(BasePackConfiguration):
    model_name = "torch.nn.Module"
    collector: Configuration

    def __init__(self) -> None:
        super().__init__(Configuration())
        self._patches.wrap(Module, "__call__", self._call_wrapper)
        self._compile_patch = Patches()
        self._compile_patch.wrap(torch, "compile", lambda original: with_boundaries(original, self._unhooked))
        hook = torch._disable_dynamo(lambda optimizer, *_: self._optimizer_starting(optimizer))
        self._optimizer_hook = register_optimizer_step_pre_hook(hook)

    def close(self) -> None:
        super().close()
        self._optimizer_hook.remove()

    def _stop_passes(self) -> None:
        self._compile_patch.undo()
        super()._stop_passes()

    def _call_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self.collector.draws.is_open or threading.get_ident() != self._thread:
                return original(module, *args, **kwargs)
            is_pass = self._begins_pass(module)
            if is_pass:
                self._safely(self._collect_pass, {"args": args, "kwargs": kwargs})
            self._is_in_pass |= is_pass
            try:
                if uncompiled(module) is not module or takes_fast_path(module):
                    return self._unhooked(original, module, *args, **kwargs)
                return original(module, *args, **kwargs)
            finally:
                self._is_in_pass &= not is_pass

        return __call__

    def _unhooked(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For code that would notice the hooks: the compiler, and attention's fast path."""
        mode = self.collector.mode
        if not mode.is_placed():
            return function(*args, **kwargs)
        mode.place(False)
        self._patches.undo()
        try:
            return function(*args, **kwargs)
        finally:
            if self.collector.draws.is_open:
                self._patches.wrap(Module, "__call__", self._call_wrapper)
                mode.place(True)

    def _begins_pass(self, module: Module) -> bool:
        """A call inside backward() is a recomputation."""
        model = self._models[0]() if self._models and not self._is_in_pass else None
        is_model = model is not None and unwrapped(module) is unwrapped(model)
        return is_model and can_observe() and torch._C._current_graph_task_id() < 0
