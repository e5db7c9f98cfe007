"""torch.profiler, or the device's own, with a range for each module."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.cpu_peak import measure_peaks
from trainprobe.collect.backends.pytorch.kineto import starting_quietly
from trainprobe.collect.backends.pytorch.monitor.gauge import Gauge
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.routing import read_choices
from trainprobe.collect.backends.pytorch.session import Session
from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.events import ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.monitor.routing import Choices
from trainprobe.collect.profile.profiler import BaseProfiler, End, within
from trainprobe.collect.profile.tokens import TokenCounts
from trainprobe.collect.settings import Settings
from trainprobe.devices.device import Device
from trainprobe.store.run import profile

_TRIAL_CALLS = 400


@functools.lru_cache(maxsize=4096)
def _own_site(cls: Any) -> Site:
    code = getattr(inspect.unwrap(getattr(cls, "forward", cls)), "__code__", None)
    return NOWHERE if code is None else (internals.SITES.shown_name(code.co_filename), code.co_firstlineno)


def _read_choices(router: Any, result: Any, top_k: int) -> Choices | None:
    with internals.undisturbed(), internals.without_function_modes(), torch.no_grad():
        return read_choices(router, [tensor for _, tensor in tensors_in([result])], top_k)


class Profiler(BaseProfiler):
    def __init__(self, settings: Settings, session: Session) -> None:
        super().__init__(settings, session, internals.SITES, TokenCounts(_read_choices, Gauge().fetch))
        self._optimizers, self._list_optimizers = session.optimizers, session.list_optimizers
        self._names = Names()
        self._due: int | None = None
        self._subscriptions.after(internals.RANGE_END, self._range_ended)
        self._subscriptions.before(internals.PROFILER_START, self._other_starts)

    def close(self) -> None:
        self._due = None
        super().close()

    def begin_step(self, step: int, is_under_way: bool) -> None:
        """A step ends inside the optimizer's own range, and the vendors need ranges that nest."""
        self.catch_up()
        self._due = step
        if not self._optimizers.is_stepping:
            self.catch_up()

    def _range_ended(self, call: Call, result: Any) -> None:
        if self._due is not None and call.args[0].name.startswith("Optimizer.step#"):
            self._job.safely(self.catch_up)

    def catch_up(self) -> None:
        step, self._due = self._due, None
        if step is not None:
            self.turn(step)

    def turn(self, step: int) -> None:
        if not self.is_open and internals.is_profiling():
            self.make_way()
        super().turn(step)

    def _search_ahead(self) -> None:
        self._names.all_modules.list_ahead()
        self._list_optimizers()

    def _device(self) -> Device:
        return devices.from_plugin() or devices.CPU

    def _shared_options(self) -> dict[str, Any]:
        options = self.options
        return {"record_shapes": options.shapes, "with_stack": options.stacks, "profile_memory": options.memory}

    def _create(self, folder: str, schedule: Callable[[Any], Callable[[int], Any]]) -> Any:
        options = self.options
        if (device := self._device()).has_own_profiler:
            vendor = sys.modules[device.plugin].profiler
            self._subscriptions.before(internals.PROFILER_START, self._other_starts)  # it is imported by now
            chosen = device.profiler_options(vendor, options.level, options.aic_metrics)
            return vendor.profile(
                schedule=schedule(vendor.ProfilerAction),
                on_trace_ready=vendor.tensorboard_trace_handler(folder),
                experimental_config=internals.experimental_config(vendor, **chosen, **options.vendor),
                **self._shared_options(),
            )
        return torch.profiler.profile(
            schedule=schedule(torch.profiler.ProfilerAction),
            on_trace_ready=lambda done: done.export_chrome_trace(os.path.join(folder, profile.TRACE)),
            **self._shared_options() | options.vendor,
        )

    def _event_cost_ns(self) -> float:
        """The same tiny operators, with and without the profiler."""
        if self._device().has_own_profiler:  # a trial of it would write and parse a whole profile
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

    def _measure_peaks(self) -> dict[str, int]:
        if not self.options.shapes or any(
            getattr(module, "is_initialized", bool)() for module in internals.accelerator_modules()
        ):
            return {}
        return measure_peaks()

    def subscribe(self, subscriptions: Subscriptions) -> None:
        subscriptions.around(
            internals.STAGE_PASS, lambda call, run: within(self._job.safely(self._pass_range, call), run)
        )

    def _pass_range(self, call: Call) -> End | None:
        if not self.is_open:
            return None
        stage, micro_batch, *_ = *call.args, *(value for name, value in call.kwargs.items() if "chunk_id" in name)
        place = f"{micro_batch}, stage {stage.stage_index} of {stage.num_stages}"
        return self.begin_range(f"{profile.PASS}{internals.STAGE_PASSES[call.name]} {place}")

    def begin_range(self, name: str) -> End:
        scope = internals.Range(name)
        scope.__enter__()
        return lambda: scope.__exit__(None, None, None)

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        if not self.is_open or call.module is None:
            return run()
        path = self._names.path(call.module, search=call.is_pass)
        if call.is_pass:
            self._tokens.learn(call.module, self._names.modules_by_path)
        shown = f"({call.name})" if path is None else path
        result = within(self.module_range(shown, _own_site(call.module.__class__)), run)
        # In a backward pass the same tokens are routed a second time.
        if self._tokens.is_router(call.module) and not internals.in_backward() and internals.can_observe():
            self.count_tokens(shown, call.module, result)
        return result
