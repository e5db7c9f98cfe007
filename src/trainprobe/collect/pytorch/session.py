"""The recording of a process that has imported PyTorch."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader

from trainprobe.collect.collectors import Collectors
from trainprobe.collect.pytorch import randomness
from trainprobe.collect.pytorch.arguments import tensors_in
from trainprobe.collect.pytorch.compiled import watch_compile
from trainprobe.collect.pytorch.configuration import Configuration
from trainprobe.collect.pytorch.interceptors import Interceptors
from trainprobe.collect.pytorch.memory.tracker import Tracker
from trainprobe.collect.pytorch.monitor.hooks import watch_every_step
from trainprobe.collect.pytorch.monitor.monitor import Monitor
from trainprobe.collect.pytorch.names import Names
from trainprobe.collect.pytorch.optimizers import OptimizerWatch
from trainprobe.collect.pytorch.profiler import Profiler
from trainprobe.collect.pytorch.recorder import Recorder
from trainprobe.collect.pytorch.updates import parameters_of
from trainprobe.collect.run_configuration import RunConfiguration
from trainprobe.collect.session import BaseSession
from trainprobe.collect.settings import MemoryOptions, Settings
from trainprobe.collect.signatures import Signatures
from trainprobe.store.folder import Folder

if TYPE_CHECKING:
    from trainprobe.collect.profile.profiler import BaseProfiler
    from trainprobe.collect.pytorch.ledger import Memory


class Session(BaseSession[Recorder]):
    framework = "pytorch"
    framework_version = str(torch.__version__)

    def __init__(self, collectors: Collectors) -> None:
        super().__init__(collectors, parameters_of)
        settings = collectors.first
        self._names = Names()
        self._signatures = Signatures()
        self._carried: dict[int, Memory] = {}
        if not settings.dropout:
            randomness.disable_dropout(self._lasting)
        self.configuration = RunConfiguration(Configuration())
        if settings.seed is not None:
            randomness.make_deterministic(settings.seed)
        self.monitor: Monitor | None = None
        if options := collectors.monitor and collectors.monitor.monitor:
            self.monitor = Monitor(options, self.fail)
            watch_every_step(self._lasting, self.monitor, lambda: self.safely(self.end_step_if_due))
        self.profiler: Profiler | None = None
        self.tracker: Tracker | None = None
        self._set_up_measuring()
        self.interceptors = Interceptors(self)
        self._optimizers = OptimizerWatch(self)
        watch_compile(
            self._lasting, self.interceptors, lambda: bool(self.counts_passes or self.recorder or self.samples)
        )
        self.interceptors.refresh()

    @property
    def counts_passes(self) -> bool:
        return not self._finished and (self.thread is None or not self._clock.has_optimizer)

    @property
    def samples(self) -> bool:
        """Whether a collector other than the recorder wants the module calls of this step."""
        if self.tracker is not None and self.tracker.is_on:
            return True
        if self.profiler is not None and any(map(self.profiler.wants, (self._clock.step, self._clock.step + 1))):
            return not self._finished
        return self.monitor is not None and self.monitor.sees_modules

    @property
    def is_in_backward(self) -> bool:
        return bool((self.monitor and self.monitor.backward_depth) or (self.tracker and self.tracker.backward_depth))

    def model_called(self, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._optimizers.recover()
        if self.profiler is not None:
            self.profiler.catch_up()
        super().model_called(model, args, kwargs)

    def optimizer_created(self, optimizer: Any) -> None:
        super().optimizer_created(optimizer)
        if self.monitor is not None:
            self.monitor.weights.add_optimizer(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if weights and not any(isinstance(weight, torch.nn.Parameter) for weight in weights):
            self.start()  # a model of bare tensors will never call a module

    def owns(self, value: Any) -> bool:
        return bool(tensors_in(value))

    def save(self, name: str, value: Any) -> None:
        self.safely(self.start)
        if self.recorder is not None and not self.interceptors.suspended:
            self.recorder.guarded(self.recorder.save, name, value)

    def _is_helper_process(self) -> bool:
        return torch.utils.data.get_worker_info() is not None

    def _is_inside_a_call(self) -> bool:
        return bool(self.interceptors.depth) or self.is_in_backward

    def _turn_profiler(self, profiler: BaseProfiler, step: int) -> None:
        if self.profiler is not None and self._optimizers.is_stepping:
            self.profiler.turn_after_optimizer(step)
        else:
            profiler.turn(step)

    def _new_profiler(self, settings: Settings) -> Profiler:
        assert settings.profile is not None
        profiler = Profiler(settings, settings.profile)
        profiler.watch(self.safely)
        return profiler

    def _new_tracker(self, options: MemoryOptions) -> Tracker:
        return Tracker(options, self)

    def _new_recorder(self, folder: Folder) -> Recorder:
        self._names.refresh()
        self.interceptors.new_step()
        return Recorder(folder, self._level, self._settings, self._names, self._carried, self.fail, self._signatures)

    def _set_micro_step(self, recorder: Recorder, micro_step: int) -> None:
        recorder.tape.micro_step = micro_step

    def _retire(self, recorder: Recorder) -> bool:
        self._carried = recorder.tape.ledger.computed_memories()
        return recorder.tape.whole.kept_any

    def _refresh_hooks(self) -> None:
        self.interceptors.refresh()

    def _finish(self) -> None:
        self._carried = {}
        self._optimizers.remove()
        super()._finish()

    def _forked(self) -> None:
        if self.tracker is not None:
            self.safely(self.interceptors.refresh)  # it has stopped for the fork
        super()._forked()
        if not self._finished and any(
            frame.f_code.co_filename == dataloader.__file__ for frame, _ in traceback.walk_stack(None)
        ):
            self.safely(self.configuration.close)  # a loader worker would keep the hooks of the set-up for good
