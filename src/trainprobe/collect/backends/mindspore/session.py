"""The recording of a process that has imported MindSpore."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import mindspore
from mindspore import Tensor, _c_expression

from trainprobe.collect.backends.mindspore import randomness
from trainprobe.collect.backends.mindspore.config.configuration import SITES, Configuration
from trainprobe.collect.backends.mindspore.hooks.gate import Gate
from trainprobe.collect.backends.mindspore.hooks.interceptors import Interceptors
from trainprobe.collect.backends.mindspore.hooks.losses import LossWatch
from trainprobe.collect.backends.mindspore.hooks.scaler_hooks import ScalerHooks
from trainprobe.collect.backends.mindspore.memory import Tracker
from trainprobe.collect.backends.mindspore.monitor.hooks import watch_datasets
from trainprobe.collect.backends.mindspore.monitor.monitor import Monitor
from trainprobe.collect.backends.mindspore.names import OPTIMIZERS, Names
from trainprobe.collect.backends.mindspore.optimizers import parameters_of
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.releases import BytecodeCapture
from trainprobe.collect.backends.mindspore.values import settle_numpy, tensors_in
from trainprobe.collect.collectors import Collectors
from trainprobe.collect.config.run_configuration import RunConfiguration
from trainprobe.collect.patches import Patches
from trainprobe.collect.profile.profiler import within
from trainprobe.collect.session import BaseSession
from trainprobe.collect.settings import MemoryOptions, Settings
from trainprobe.replay.signatures import Signatures
from trainprobe.store.folder import Folder

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.profiler import Profiler


class Session(BaseSession[Recorder]):
    framework = "mindspore"
    framework_version = str(mindspore.__version__)
    follows_whole_job = True

    def __init__(self, collectors: Collectors) -> None:
        super().__init__(collectors, parameters_of)
        settings = collectors.first
        self._names = Names()
        self._signatures = Signatures()
        self._carried: dict[int, weakref.ref[Tensor]] = {}
        self._patches = Patches()
        if not settings.dropout:
            randomness.disable_dropout(self._lasting)
        self.configuration = RunConfiguration(collector := Configuration())
        self.batch_of_graph = collector.batch_of_graph
        if settings.seed is not None:
            randomness.set_seed(settings.seed)
        self.gate = Gate(self)
        self.losses = LossWatch(self)
        self._has_differentiated = False
        self.scalers = ScalerHooks(self)
        self.interceptors = Interceptors(self)
        self.monitor: Monitor | None = None
        if options := collectors.monitor and collectors.monitor.monitor:
            self.monitor = Monitor(options, self.fail, self.gate.mute)
        self.profiler: Profiler | None = None
        self.tracker: Tracker | None = None
        self._set_up_measuring()
        for cls in OPTIMIZERS:
            self._patches.wrap(cls, "__init__", self._creation_wrapper)
        self._avoid_compilers()
        self._refresh_hooks()

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def has_gradients(self) -> bool:
        return self._clock.has_gradients

    def gradient_pass_starts(self) -> None:
        """Unlike in PyTorch, a pass is known to be differentiated before it runs, so none is recorded on trial."""
        is_first, self._has_differentiated = not self._has_differentiated, True
        if self._restart_is_due or (is_first and self.step and not self._clock.is_training):
            self.gate.safely(functools.partial(self._restart, keeps_step=False))
        self.losses.read_if_due()

    def _restart(self, *, keeps_step: bool) -> None:
        if not keeps_step:
            self._names, self._signatures, self._carried = Names(), Signatures(), {}
        super()._restart(keeps_step=keeps_step)

    def _move_recorder(self, recorder: Recorder, folder: Folder) -> None:
        recorder.move(folder)

    def _flush(self, failed: bool) -> None:
        if failed and not self._finished:
            self.losses.job_failed()
        super()._flush(failed)

    def _creation_wrapper(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.safely(self.optimizer_created, optimizer)

        return __init__

    def _avoid_compilers(self) -> None:
        """The hooks come off only for a real compilation: taking them off costs milliseconds."""
        suspend = self.interceptors.suspend

        def around(before: int, after: int, original: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if before:
                    suspend(before)
                try:
                    return original(*args, **kwargs)
                finally:
                    if after:
                        suspend(after)

            return wrapper

        def timed(original: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.in_phase("compile", lambda: original(*args, **kwargs))

        for executor in (getattr(_c_expression, name, None) for name in ("GraphExecutor_", "JitExecutor_")):
            self._patches.wrap(executor, "compile", lambda original: around(1, -1, timed(original)))
        self._patches.wrap(BytecodeCapture, "__enter__", functools.partial(around, 1, 0))
        self._patches.wrap(BytecodeCapture, "__exit__", functools.partial(around, 0, -1))

    def in_phase(self, name: str, run: Callable[[], Any]) -> Any:
        if self.tracker is not None:
            return self.tracker.watch(self.tracker.phase_call(name), (), run)
        return run() if self.profiler is None else within(self.safely(self.profiler.phase, name), run)

    def in_graph(self, name: str, models: list[Any], run: Callable[[], Any]) -> Any:
        if self.tracker is None:
            return run()
        return self.tracker.watch(self.safely(self.tracker.graph_call, name, models), (), run)

    def start(self) -> None:
        if self.thread is None and not self._finished:
            settle_numpy()
            if self._settings.seed is not None:
                randomness.use_deterministic_kernels()
            if self.monitor is not None:
                watch_datasets(self._lasting, self.monitor)
        super().start()

    def optimizer_stepped(self, optimizer: Any) -> None:
        self.scalers.updated()
        self.losses.scale = None
        super().optimizer_stepped(optimizer)

    def update_skipped(self, optimizer: Any = None) -> None:
        """Where it is not known whose update that was, it was that of all that have yet to step."""
        step, known = self.step, [optimizer] if optimizer is not None else self._clock.optimizers
        for waiting in [found for found in known if found is optimizer or not self._clock.has_stepped(found)]:
            self.optimizer_starting(waiting)
            self.note_skip()
            self.optimizer_stepped(waiting)
            if self.step != step:
                break

    def note_skip(self) -> None:
        self.note_skipped_update()
        if self.recorder is not None:
            self.recorder.updates.skipped = True
        if self.monitor is not None:
            self.monitor.guarded(self.monitor.update_skipped)

    def owns(self, value: Any) -> bool:
        return bool(tensors_in(value))

    def save(self, name: str, value: Any) -> None:
        if not self.gate.muted:
            with self.gate.mute():
                self.safely(self.start)
            if self.recorder is not None:
                self.recorder.now(self.recorder.save, name, value, SITES.current())

    def _is_helper_process(self) -> bool:
        return os.environ.get("MS_ROLE") == "MS_SCHED"

    def _is_inside_a_call(self) -> bool:
        return bool(self.gate.depth)

    def _new_profiler(self, settings: Settings) -> Profiler:
        from trainprobe.collect.backends.mindspore.profiler import Profiler  # it imports the datasets, which is slow

        assert settings.profile is not None
        profiler = Profiler(settings, settings.profile)
        profiler.watch(self.safely)
        return profiler

    def _new_tracker(self, options: MemoryOptions) -> Tracker:
        return Tracker(options, self)

    def _new_recorder(self, folder: Folder) -> Recorder:
        self._names.refresh()
        return Recorder(folder, self._level, self._settings, self._names, self._carried, self.fail, self._signatures)

    def _set_micro_step(self, recorder: Recorder, micro_step: int) -> None:
        recorder.micro_step = micro_step

    def _retire(self, recorder: Recorder) -> bool:
        recorder.abandon()
        self._carried = recorder.call_graph.registry.carried()
        return recorder.call_graph.whole.kept_any

    def _refresh_hooks(self) -> None:
        # Between two recorded steps the operators' wrappers stay on.
        stays = self._step_is_over and all(map(self._records, (self.step, self.step + 1)))
        for_monitor = "module" if self.monitor is not None and self.monitor.is_sampling else None
        for_others = "api" if self.tracker is not None and self.tracker.is_on else for_monitor
        self.interceptors.refresh(self._level if self.recorder is not None or stays else for_others)

    def _finish(self) -> None:
        # In the reverse of the order in which they went on: the configuration's lie under the operators'.
        self._finished, self._carried = True, {}
        self._refresh_hooks()
        self._patches.undo()
        super()._finish()
