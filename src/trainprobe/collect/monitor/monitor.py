"""The monitor of one process: which steps are sampled, and what follows when a rule fires."""

from __future__ import annotations

import abc
import math
import pkgutil
import time
from collections.abc import Callable
from typing import Any

from trainprobe.collect.events import Collector, Job
from trainprobe.collect.monitor.attention import Attention
from trainprobe.collect.monitor.batches import HeldBatch
from trainprobe.collect.monitor.epochs import Epochs
from trainprobe.collect.monitor.loss_scale import ScaleEvidence
from trainprobe.collect.monitor.payloads import Payloads
from trainprobe.collect.monitor.readings import Gauge, Readings
from trainprobe.collect.monitor.rollouts import Rollouts
from trainprobe.collect.monitor.routing import Loads
from trainprobe.collect.settings import Settings
from trainprobe.collect.watch.heartbeat_writer import HeartbeatWriter
from trainprobe.collect.watch.stopwatch import Stopwatch
from trainprobe.errors import notify
from trainprobe.findings import Finding
from trainprobe.store.folder import Folder, open_folder
from trainprobe.store.run.metrics import Frame, MetricsWriter

MAX_BATCHES = 10
_ROLLOUT_WAIT = 200  # steps
Observer = Callable[[Frame], list[Finding]]  # gives what is new


class BaseMonitor(Collector, abc.ABC):
    follows_every_step = True

    def __init__(self, settings: Settings, job: Job, gauge: Gauge) -> None:
        super().__init__(settings, job)
        assert settings.monitor is not None
        self.options = settings.monitor
        self.is_on = False
        self.is_sampling = False
        self.wants_recording = False  # of the step that has begun
        self.is_distributed = False
        self.seconds = 0.0  # that this step has spent in the monitor
        self.stopwatch = Stopwatch()
        self.heartbeat: HeartbeatWriter | None = None
        self._gauge = gauge
        self._recordings = self._batches = 0
        self._has_fired = self._has_failed = False
        self._scale_evidence = ScaleEvidence()
        self.epochs = Epochs()
        self.looks_for_rollouts = False
        self._last_rollout = -math.inf  # the step in which a copy was last seen to generate
        self._reset()

    @abc.abstractmethod
    def guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        """The one door into the monitor: nothing that goes wrong behind it reaches the job."""

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _update_starts(self, optimizer: Any, given: Any) -> None: ...

    @abc.abstractmethod
    def _update_ended(self, optimizer: Any) -> None: ...

    @abc.abstractmethod
    def _end(self) -> None:
        """Take the step's last readings, and let go of the job's tensors."""

    @abc.abstractmethod
    def device_bytes(self) -> int | None: ...

    def _timed(self, method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        began = time.perf_counter()
        try:
            return method(*args)
        except Exception as error:
            self.is_on = False
            self._job.fail(error)
            return None
        finally:
            self.seconds += time.perf_counter() - began

    @property
    def step(self) -> int:
        return self._job.step

    @property
    def sees_modules(self) -> bool:
        return self.is_on and (self.is_sampling or self.options.saves_batches or self.looks_for_rollouts)

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._writer = folder, rank, MetricsWriter(folder)
        self._observe: Observer = pkgutil.resolve_name(self.options.observer)(rank)
        self.is_on, self.is_distributed, self._began = True, world_size > 1, time.perf_counter()
        if self.heartbeat is None:
            run = open_folder(self._settings.run)
            self.heartbeat = HeartbeatWriter(run, folder, (rank, world_size), self.stopwatch)

    def _reset(self) -> None:
        self.readings = Readings(self._gauge, self._scale_evidence)
        self.payloads, self.loads, self.held = Payloads(self.readings), Loads(self.readings), HeldBatch()
        self.attention, self.rollouts = Attention(self.readings), Rollouts()
        self.epochs.end_step()
        self.has_work = False

    def begin_step(self, step: int, is_under_way: bool) -> None:
        if not is_under_way:
            # It writes nothing of a step without gradients, so its first is the training's step 0.
            number = step if self._job.is_training else 0
            self.guarded(self._begin_step, number, self._job.is_profiled(step))

    def _begin_step(self, step: int, is_profiled: bool) -> None:
        """The monitor's own operators would be part of a profile."""
        self._step = step
        # The step after an alarm is sampled too: it shows which layer the trouble is in.
        is_light = self.options.is_light or is_profiled
        self.is_sampling = (step % self.options.interval == 0 and not is_light) or self._has_fired
        self.readings.reads_norms = self.is_sampling or not is_light
        # A copy may generate only in steps that are no samples.
        is_overdue = 0 <= step - self._last_rollout - self.options.interval < _ROLLOUT_WAIT
        self.looks_for_rollouts = self.is_sampling or (is_overdue and not is_light)
        self.wants_recording = self._has_fired and self._recordings < self.options.recordings
        if self.wants_recording:
            self._recordings += 1
            notify(f"rank {self._rank} records step {step} in full")
        self._begin()

    def update_skipped(self) -> None:
        self.guarded(self.readings.put, "skipped", 1)

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        self.guarded(self._update_starts, optimizer, gradients)

    def update_ended(self, optimizer: Any) -> None:
        self.guarded(self._update_ended, optimizer)

    def end_step(self) -> None:
        self.guarded(self._end_step, True)

    def _end_step(self, complete: bool) -> None:
        self._end()
        self.readings.finally_do(self.rollouts.store)
        readings, held, has_work, self._has_fired = self.readings, self.held, self.has_work, False
        self._reset()
        if not has_work:
            return
        readings.put("seconds.monitor", self.seconds)
        self.seconds = 0.0
        # These are read after the fetch, which waits for the device.
        readings.finally_put("seconds", self._lap)
        readings.finally_put("seconds.data", lambda: {"": self.stopwatch.take("data")})
        readings.finally_put("seconds.communication", lambda: {"": self.stopwatch.take("communication")})
        if (used := self.device_bytes()) is not None:
            readings.put("memory", used)
        if not complete:
            readings.put("unfinished", 1)
        elif self.is_sampling:
            readings.put("sampled", 1)
        with self.stopwatch.behind_the_device():
            frame = readings.frame(self._step)
        if "rollout.checksum" in frame.metrics:
            self._last_rollout = frame.step
        self._writer.append(frame)
        findings = self._observe(frame)
        self._has_fired = any(finding.step == frame.step and finding.severity == "error" for finding in findings)
        if self.heartbeat is not None:
            self.heartbeat.step_ended(frame, findings)
        if self._has_fired and held.passes and self._batches < MAX_BATCHES:
            self._batches += 1
            held.write(self._folder, self._step)
            notify(f"rank {self._rank} saved the batch of step {self._step}")

    def _lap(self) -> dict[str, float]:
        began, self._began = self._began, time.perf_counter()
        return {"": self._began - began}

    def flush(self, failed: bool) -> None:
        """After a crash, the device may be unable to give the last readings."""

        def write() -> None:
            try:
                self._end_step(complete=False)
            finally:
                self._writer.flush()

        self._has_failed = failed
        self.guarded(write)

    def close(self) -> None:
        self.is_on = self.is_sampling = self.wants_recording = self.looks_for_rollouts = False
        self._reset()
        if self.heartbeat is not None:
            self.heartbeat.stop(failed=self._has_failed)
