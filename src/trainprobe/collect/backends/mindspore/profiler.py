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
from trainprobe.collect.backends.mindspore.names import Names
from trainprobe.collect.backends.mindspore.values import current_device
from trainprobe.collect.events import Job, ModuleCall
from trainprobe.collect.hooks import Run
from trainprobe.collect.profile.profiler import BaseProfiler, End, within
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


class Profiler(BaseProfiler):
    def __init__(self, settings: Settings, job: Job) -> None:
        super().__init__(settings, job, SITES)
        self._names = Names()
        self._end_step: End | None = None
        self._is_on_cpu = False
        self._subscriptions.before(internals.PROFILER_CREATION, self._other_starts)
        self._subscriptions.around(internals.NEXT_BATCH, lambda call, run: self.around_phase("data", run))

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
        return within(self._job.safely(self.begin_range, f"{profile.PHASE}{name}"), run)

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        if not self.is_open:
            return run()
        path, own_site = self._names.path(call.module, search=call.is_pass), describe_cell(call.module.__class__)[2]
        return within(self._job.safely(self.module_range, f"({call.name})" if path is None else path, own_site), run)
