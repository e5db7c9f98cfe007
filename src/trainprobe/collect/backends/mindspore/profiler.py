"""MindSpore's profiler. Its trace has no place for a range on the CPU, so ranges go into the notes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from mindspore import profiler as vendor
from mindspore.profiler.schedule import ProfilerAction, Schedule

from trainprobe import devices
from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.cells import describe_cell
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.internals import synchronise
from trainprobe.collect.backends.mindspore.monitor.gauge import Gauge, has_values
from trainprobe.collect.backends.mindspore.names import Names
from trainprobe.collect.backends.mindspore.routing import read_choices
from trainprobe.collect.backends.mindspore.session import Session
from trainprobe.collect.backends.mindspore.values import current_device, tensors_in
from trainprobe.collect.events import ModuleCall
from trainprobe.collect.hooks import Run
from trainprobe.collect.monitor.routing import Choices
from trainprobe.collect.profile.profiler import BaseProfiler, End, within
from trainprobe.collect.profile.tokens import TokenCounts
from trainprobe.collect.settings import Settings
from trainprobe.devices.device import Device
from trainprobe.store.run import profile


class _Window(Schedule):
    """MindSpore takes only its own class of schedule, and asks it about step 0 as the profiler starts."""

    def __init__(self, action: Callable[[int], Any], began: int, first: int, last: int) -> None:
        super().__init__(wait=0, warmup=1, active=last - first + 1, repeat=1, skip_first=began)
        self.warmup, self._action = first - began, action

    def __call__(self, step: int) -> Any:
        return self._action(step)


def _read_choices(router: Any, result: Any, top_k: int) -> Choices | None:
    with internals.no_grad():
        return read_choices(router, [tensor for _, tensor in tensors_in(result) if has_values(tensor)], top_k)


class Profiler(BaseProfiler):
    def __init__(self, settings: Settings, session: Session) -> None:
        super().__init__(settings, session, SITES, TokenCounts(_read_choices, Gauge().fetch))
        self._names, self._gate = Names(), session.gate
        self._end_step: End | None = None
        self._is_on_cpu = False
        self._phases = 0  # that are under way
        self._subscriptions.before(internals.PROFILER_CREATION, self._other_starts)
        self._subscriptions.around(internals.NEXT_BATCH, lambda call, run: self.around_phase("data", run))

    def _search_ahead(self) -> None:
        self._names.all_modules.list_ahead()

    def _device(self) -> Device:
        return current_device()

    def _create(self, folder: str, schedule: Callable[[Any], Callable[[int], Any]]) -> Any:
        options, device, activities = self.options, current_device(), [vendor.ProfilerActivity.CPU]
        self._is_on_cpu = device is devices.CPU
        experimental = options.vendor | device.profiler_options(vendor, options.level, options.aic_metrics)
        if device.has_own_profiler:
            activities.append(getattr(vendor.ProfilerActivity, device.type.upper()))
        return vendor.profile(
            activities=activities,
            start_profile=False,
            schedule=_Window(schedule(ProfilerAction), self._step, self._first, self._last),
            on_trace_ready=vendor.tensorboard_trace_handler(folder),
            experimental_config=internals.experimental_config(vendor, **experimental),
            record_shapes=options.shapes and device.has_own_profiler,
            with_stack=options.stacks,
            profile_memory=options.memory,
        )

    def turn(self, step: int) -> None:
        self._finish_step()
        super().turn(step)
        self._end_step = self.begin_range(f"{profile.STEP}{step}")

    def _close_window(self) -> None:
        self._finish_step()
        super()._close_window()

    def _finish_step(self) -> None:
        end, self._end_step = self._end_step, None
        if end is not None:
            end()

    def begin_range(self, name: str) -> End:
        notes = self.notes
        if notes is None:
            return lambda: None
        self._settle()
        began = time.time_ns()

        def end() -> None:
            self._settle()
            notes.add(profile.RANGE, name, began)

        return end

    def _settle(self) -> None:
        """Kernels run on another thread, and the CPU's trace does not say which call started them."""
        if self._is_on_cpu:
            synchronise()

    def around_phase(self, name: str, run: Run) -> Any:
        self._phases += 1
        try:
            return within(self._job.safely(self.begin_range, f"{profile.PHASE}{name}"), run)
        finally:
            self._phases -= 1

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        if not self.is_open:
            return run()
        path, own_site = self._names.path(call.module, search=call.is_pass), describe_cell(call.module.__class__)[2]
        if call.is_pass:
            self._tokens.learn(call.module, self._names.cells_by_path)
        shown = f"({call.name})" if path is None else path
        result = within(self._job.safely(self.module_range, shown, own_site), run)
        if self._tokens.is_router(call.module) and not self._phases:  # recomputation routes the same tokens again
            with self._gate.mute():
                self.count_tokens(shown, call.module, result)
        return result
