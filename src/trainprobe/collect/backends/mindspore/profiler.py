"""MindSpore's profiler. Its trace has no place for a range on the CPU, so ranges go into the notes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import nn
from mindspore import profiler as vendor
from mindspore.dataset.engine.iterators import Iterator
from mindspore.profiler.schedule import ProfilerAction, Schedule

from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.names import Names, has_weights
from trainprobe.collect.backends.mindspore.releases import api
from trainprobe.collect.callsite import Site
from trainprobe.collect.profile.profiler import BaseProfiler, End, within
from trainprobe.collect.settings import ProfileOptions, Settings
from trainprobe.store.run import profile


class _Window(Schedule):
    """MindSpore takes only its own class of schedule, and asks it about step 0 as the profiler starts."""

    def __init__(self, action: Callable[[int], Any], began: int, first: int, last: int) -> None:
        super().__init__(wait=0, warmup=1, active=last - first + 1, repeat=1, skip_first=began)
        self.warmup, self._action = first - began, action

    def __call__(self, step: int) -> Any:
        return self._action(step)


class Profiler(BaseProfiler):
    def __init__(self, settings: Settings, options: ProfileOptions) -> None:
        super().__init__(settings, options, SITES)
        self._names = Names()
        self._end_step: End | None = None
        self._is_on_cpu = False

    def watch(self, safely: Callable[..., Any]) -> None:
        def loading(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def __next__(iterator: Any) -> Any:
                return within(safely(self.phase, "data"), lambda: original(iterator))

            return __next__

        for cls in (vendor.profile, vendor.Profiler):
            self._patches.wrap(cls, "__init__", functools.partial(self._making_way, safely))
        self._patches.wrap(Iterator, "__next__", loading)

    def _uses_ascend(self) -> bool:
        return mindspore.get_context("device_target") == "Ascend"

    def _create(self, folder: str, schedule: Callable[[Any], Callable[[int], Any]]) -> Any:
        options, activities = self.options, [vendor.ProfilerActivity.CPU]
        self._is_on_cpu, experimental = mindspore.get_context("device_target") == "CPU", dict(options.vendor)
        if self._uses_ascend():
            activities.append(vendor.ProfilerActivity.NPU)
            experimental["profiler_level"] = getattr(vendor.ProfilerLevel, f"Level{options.ascend_level}")
            experimental["aic_metrics"] = getattr(vendor.AicoreMetrics, options.ascend_metrics)
        return vendor.profile(
            activities=activities,
            start_profile=False,
            schedule=_Window(schedule(ProfilerAction), self._step, self._first, self._last),
            on_trace_ready=vendor.tensorboard_trace_handler(folder),
            experimental_config=vendor._ExperimentalConfig(**experimental),
            record_shapes=options.shapes and self._uses_ascend(),
            with_stack=options.stacks,
            profile_memory=options.memory,
        )

    def turn(self, step: int) -> None:
        self._finish_step()
        super().turn(step)
        self._end_step = self.begin_range(f"{profile.STEP}{step}")

    def close(self) -> None:
        self._finish_step()
        super().close()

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
            api._pynative_executor.sync()

    def phase(self, name: str) -> End | None:
        return None if self.notes is None else self.begin_range(f"{profile.PHASE}{name}")

    def cell_called(self, cell: nn.Cell, own_site: Site, is_outermost: bool) -> End:
        path = self._names.path(cell, search=is_outermost and has_weights(cell))
        return self.module_range(f"({type(cell).__name__})" if path is None else path, own_site)
