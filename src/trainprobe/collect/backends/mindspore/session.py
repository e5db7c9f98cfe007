"""The recording of a process that has imported MindSpore."""

from __future__ import annotations

import os
import weakref
from typing import Any

import mindspore
from mindspore import Tensor

from trainprobe.collect.backends.mindspore import randomness
from trainprobe.collect.backends.mindspore.config.configuration import SITES, Configuration
from trainprobe.collect.backends.mindspore.hooks.emitter import Emitter
from trainprobe.collect.backends.mindspore.hooks.passes import PassSession
from trainprobe.collect.backends.mindspore.names import Names
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.values import settle_numpy, tensors_in
from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.config.run_configuration import RunConfiguration
from trainprobe.replay.signatures import Signatures
from trainprobe.store.folder import Folder


class Session(PassSession):
    framework = "mindspore"
    framework_version = str(mindspore.__version__)
    emitter: Emitter

    def __init__(self, plan: CollectorPlan) -> None:
        super().__init__(plan)
        settings = plan.first
        self._signatures = Signatures()
        self._carried: dict[int, weakref.ref[Tensor]] = {}
        if not settings.dropout:
            randomness.disable_dropout(self._patches)
        self.configuration = RunConfiguration(collector := Configuration())
        self.batch_of_graph = collector.batch_of_graph
        if settings.seed is not None:
            randomness.set_seed(settings.seed)
        self.emitter = Emitter(self)
        self._add_collectors()
        self.refresh_hooks()

    @property
    def recording_level(self) -> str | None:
        """Between two recorded steps the operators' hooks stay on."""
        stays = self._step_is_over and all(map(self._records, (self.step, self.step + 1)))
        return self._level if self.recorder is not None or stays else None

    def _restart(self, *, keeps_step: bool) -> None:
        if not keeps_step:
            self._names, self._signatures, self._carried = Names(), Signatures(), {}
        super()._restart(keeps_step=keeps_step)

    def _flush(self, failed: bool) -> None:
        if failed and not self._finished:
            self.losses.job_failed()
        super()._flush(failed)

    def _is_jobs_error(self, error: Exception) -> bool:
        return error is self.gate.jobs_error or (self.recorder is not None and error is self.recorder.jobs_error)

    def start(self) -> None:
        if self.thread is None and not self._finished:
            settle_numpy()
            if self._settings.seed is not None:
                randomness.use_deterministic_kernels()
        super().start()

    def optimizer_stepped(self, optimizer: Any) -> None:
        self.scalers.updated()
        self.losses.scale = None
        super().optimizer_stepped(optimizer)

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

    def _new_recorder(self, folder: Folder) -> Recorder:
        self._names.refresh()
        return Recorder(folder, self._level, self._settings, self._names, self._carried, self.fail, self._signatures)

    def _set_micro_step(self, recorder: Recorder, micro_step: int) -> None:
        recorder.micro_step = micro_step

    def _retire(self, recorder: Recorder) -> None:
        recorder.abandon()
        self._carried = recorder.call_graph.registry.carried()

    def _finish(self) -> None:
        self._carried = {}
        super()._finish()
