"""torch.profiler, or torch_npu's, with a range for each module."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling
from trainprobe.collect.backends.pytorch.kineto import starting_quietly
from trainprobe.collect.backends.pytorch.names import Names, has_weights
from trainprobe.collect.callsite import NOWHERE, CallSites, Site
from trainprobe.collect.profile.profiler import BaseProfiler, End
from trainprobe.collect.settings import ProfileOptions, Settings
from trainprobe.store.run import profile

_SITES = CallSites(os.path.dirname(torch.__file__))
_Range = getattr(torch._C._profiler, "_RecordFunctionFast", record_function)  # ten times cheaper, from 2.2
_TRIAL_CALLS = 400


@functools.lru_cache(maxsize=4096)
def _own_site(cls: Any) -> Site:
    code = getattr(inspect.unwrap(getattr(cls, "forward", cls)), "__code__", None)
    return NOWHERE if code is None else (_SITES.shown_name(code.co_filename), code.co_firstlineno)


class Profiler(BaseProfiler):
    def __init__(self, settings: Settings, options: ProfileOptions) -> None:
        super().__init__(settings, options, _SITES)
        self._names = Names()
        self._due: int | None = None

    def watch(self, safely: Callable[..., Any]) -> None:
        def leaving(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def __exit__(scope: Any, *args: Any) -> Any:
                result = original(scope, *args)
                if not is_compiling() and self._due is not None and scope.name.startswith("Optimizer.step#"):
                    safely(self.catch_up)
                return result

            return __exit__

        self._starting = functools.partial(self._making_way, safely)
        self._patches.wrap(record_function, "__exit__", leaving)
        self._patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", self._starting)

    def unwatch(self) -> None:
        self._due = None
        super().unwatch()

    def turn_after_optimizer(self, step: int) -> None:
        """A step ends inside the optimizer's own range, and the vendors need ranges that nest."""
        self.catch_up()
        self._due = step

    def catch_up(self) -> None:
        step, self._due = self._due, None
        if step is not None:
            self.turn(step)

    def turn(self, step: int) -> None:
        self.catch_up()
        if not self.is_open and torch.autograd._profiler_enabled():
            self.make_way()
        super().turn(step)

    def _uses_ascend(self) -> bool:
        return "torch_npu" in sys.modules and torch.npu.is_available()

    def _shared_options(self) -> dict[str, Any]:
        options = self.options
        return {"record_shapes": options.shapes, "with_stack": options.stacks, "profile_memory": options.memory}

    def _create(self, folder: str, schedule: Callable[[Any], Callable[[int], Any]]) -> Any:
        options = self.options
        if self._uses_ascend():
            npu = sys.modules["torch_npu"].profiler
            self._patches.wrap(npu.profile, "start", self._starting)
            experimental = npu._ExperimentalConfig(
                profiler_level=getattr(npu.ProfilerLevel, f"Level{options.ascend_level}"),
                aic_metrics=getattr(npu.AiCMetrics, options.ascend_metrics),
                **options.vendor,
            )
            return npu.profile(
                schedule=schedule(npu.ProfilerAction),
                on_trace_ready=npu.tensorboard_trace_handler(folder),
                experimental_config=experimental,
                **self._shared_options(),
            )
        return torch.profiler.profile(
            schedule=schedule(torch.profiler.ProfilerAction),
            on_trace_ready=lambda done: done.export_chrome_trace(os.path.join(folder, profile.TRACE)),
            **self._shared_options() | options.vendor,
        )

    def _event_cost_ns(self) -> float:
        """The same tiny operators, with and without the profiler."""
        if self._uses_ascend():  # a trial of torch_npu's would write and parse a whole profile
            return 0.0
        number = torch.zeros(2, device="cpu", dtype=torch.float32)

        def trial() -> int:
            began = time.perf_counter_ns()
            for _ in range(_TRIAL_CALLS):
                number.add(number)
            return time.perf_counter_ns() - began

        plain = min(trial(), trial(), trial())
        with starting_quietly(), torch.autograd.profiler.profile(**self._shared_options()):
            profiled = min(trial(), trial(), trial())
        return max(profiled - plain, 1) / _TRIAL_CALLS

    def begin_range(self, name: str) -> End:
        scope = _Range(name)
        scope.__enter__()
        return lambda: scope.__exit__(None, None, None)

    def module_called(self, module: Module, is_outermost: bool) -> End:
        path = self._names.path(module, search=is_outermost and has_weights(module))
        return self.module_range(f"({type(module).__name__})" if path is None else path, _own_site(module.__class__))
