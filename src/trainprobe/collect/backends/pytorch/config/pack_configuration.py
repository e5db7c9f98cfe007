"""The hooks behind `ConfigChecker`.

They sit on classes, not on the model, so that it still pickles, copies and compiles as before.
"""

from __future__ import annotations

import threading
from typing import Any

from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.config.configuration import Configuration
from trainprobe.collect.backends.pytorch.hooks.compiled import around_compiled
from trainprobe.collect.backends.pytorch.hooks.step_hooks import StepHooks
from trainprobe.collect.backends.pytorch.internals import can_observe, takes_fast_path
from trainprobe.collect.backends.pytorch.names import uncompiled, unwrapped
from trainprobe.collect.config.pack_configuration import BasePackConfiguration
from trainprobe.collect.hooks import Call, Run, Subscriptions


class PackConfiguration(BasePackConfiguration):
    model_name = "torch.nn.Module"
    collector: Configuration

    def __init__(self) -> None:
        super().__init__(Configuration())
        self._module_calls = Subscriptions()
        self._subscriptions.callback(self._module_calls.close)
        self._module_calls.around(internals.OUTER_MODULE_CALL, self._around_module)
        around_compiled(self._subscriptions, lambda call, run: self._unhooked(run))
        hook = internals.never_compiled(lambda optimizer, *_: self._optimizer_starting(optimizer))
        self._optimizer_hook = StepHooks(hook)

    def close(self) -> None:
        super().close()
        self._optimizer_hook.remove()

    def _around_module(self, call: Call, run: Run) -> Any:
        module = call.args[0]
        if not self.collector.draws.is_open or threading.get_ident() != self._thread:
            return run()
        is_pass = self._begins_pass(module)
        if is_pass:
            self._safely(self._collect_pass, {"args": call.args[1:], "kwargs": call.kwargs})
        self._is_in_pass |= is_pass
        try:
            return self._unhooked(run) if uncompiled(module) is not module or takes_fast_path(module) else run()
        finally:
            self._is_in_pass &= not is_pass

    def _unhooked(self, run: Run) -> Any:
        """For code that would notice the hooks: the compiler, and attention's fast path."""
        mode = self.collector.mode
        if not mode.is_placed():
            return run()
        mode.place(False)
        self._module_calls.close()
        try:
            return run()
        finally:
            if self.collector.draws.is_open:
                self._module_calls.around(internals.OUTER_MODULE_CALL, self._around_module)
                mode.place(True)

    def _begins_pass(self, module: Module) -> bool:
        """A call inside backward() is a recomputation."""
        model = self._models[0]() if self._models and not self._is_in_pass else None
        is_model = model is not None and unwrapped(module) is unwrapped(model)
        return is_model and can_observe() and not internals.in_backward()
