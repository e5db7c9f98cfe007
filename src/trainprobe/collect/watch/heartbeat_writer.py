"""A rank's heartbeat. A thread of its own writes it, so a slow disk or a dead watcher never holds training up."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import platform
import statistics
import sys
import threading
import time
from typing import NamedTuple

import msgspec
import psutil

from trainprobe import devices
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.thread_stack import thread_stack
from trainprobe.collect.watch.orders import Orders
from trainprobe.collect.watch.saving import Saving
from trainprobe.collect.watch.stopwatch import Stopwatch
from trainprobe.findings import Finding
from trainprobe.store.folder import Folder, RemoteFolder
from trainprobe.store.run import live
from trainprobe.store.run.live import Alarm, Heartbeat, Pace, Stack
from trainprobe.store.run.metrics import Frame

_SECONDS, _REMOTE_SECONDS = 1.0, 10.0
_WINDOW_STEPS, _WINDOW_SECONDS = 3, 3.0  # a pace is of at least so much
_WINDOWS_FOR_USUAL = 5
_ALARMS = 5
_LONG_STEP_SECONDS = 2
_AFTER_CAPTURE_SECONDS = 5


class _Lap(NamedTuple):
    step: float
    data: float
    communication: float


class HeartbeatWriter:
    def __init__(self, run: Folder, worker: Folder, place: tuple[int, int], stopwatch: Stopwatch) -> None:
        self._worker, self._place, self._stopwatch = worker, place, stopwatch
        self._thread = stopwatch.thread = threading.get_ident()
        self._process = psutil.Process()
        self._interval = _REMOTE_SECONDS if isinstance(worker, RemoteFolder) else _SECONDS
        self.orders = Orders(run, worker, place[0], self._stack)
        frameworks = (sys.modules.get(name) for name in ("torch", "mindspore", *devices.plugins()))
        folders = (os.path.dirname(module.__file__ or "") for module in frameworks if module is not None)
        self._sites = CallSites(*folders, hides_standard_library=True)
        self._step, self._began = 0, time.monotonic()
        self._is_captured, self._capture_ended = False, -math.inf
        self._saving = Saving()
        self._laps: collections.deque[_Lap] = collections.deque(maxlen=1000)
        self._paced_step = 0
        self._pace: Pace | None = None
        self._history: collections.deque[float] = collections.deque(maxlen=1000)
        self._frame = Frame(0, {})
        self._alarms: list[Alarm] = []
        self._alarm_count = 0
        self._has_failed = False
        self._stopped = threading.Event()
        self._beater = threading.Thread(target=self._keep_beating, name="trainprobe-heartbeat", daemon=True)
        self._beater.start()

    def step_begins(self, step: int, *, is_captured: bool) -> None:
        self._step, self._began = step, time.monotonic()
        if self._is_captured:
            self._capture_ended = self._began
        self._is_captured = is_captured

    def step_ended(self, frame: Frame, findings: list[Finding]) -> None:
        self._frame = frame
        if frame.step and not self._is_captured and "unfinished" not in frame.metrics:  # the first is always slow
            self._laps.append(_Lap(*(frame.number(f"seconds{part}", 0) for part in ("", ".data", ".communication"))))
        if findings:
            new = [Alarm(found.code, found.message, found.advice, found.step, found.module) for found in findings]
            self._alarms, self._alarm_count = [*self._alarms, *new][-_ALARMS:], self._alarm_count + len(new)

    def stop(self, *, failed: bool) -> None:
        if not self._stopped.is_set() and self._process.pid == os.getpid():
            self._has_failed = failed
            self._stopped.set()
            self._beater.join(2)

    def _keep_beating(self) -> None:
        while True:
            is_last = self._stopped.is_set()
            with contextlib.suppress(Exception):  # a disk that is full now may have room for the next one
                self.orders.poll(self._step)
                self._worker.write(live.HEARTBEAT, msgspec.json.encode(self._heartbeat(is_last=is_last)))
            if is_last:
                return
            self._stopped.wait(self._interval)

    def _stack(self) -> Stack:
        frames = thread_stack(self._thread)["stack"]
        return [(file.encode(errors="replace").decode(), line, name) for file, line, name in frames]

    def _heartbeat(self, *, is_last: bool) -> Heartbeat:
        (activity, since), began, frame = self._stopwatch.now, self._began, self._frame
        now = time.monotonic()
        heartbeat = Heartbeat(
            live.VERSION, *self._place, platform.node(), time.time(), self._interval, self._step, now - began
        )
        heartbeat.state = "running" if not is_last else "failed" if self._has_failed else "finished"
        heartbeat.activity, heartbeat.activity_age = activity, now - since
        if heartbeat.state == "failed" and self._stopwatch.wait_has_failed:
            heartbeat.activity = "communication"
        stack = self._stack() if heartbeat.step_age > _LONG_STEP_SECONDS and not is_last else []
        places = ((self._sites.shown_name(file), line) for file, line, _ in reversed(stack))
        heartbeat.file, heartbeat.line = next((place for place in places if place[0]), ("", 0))
        # A rank that waits for the others inside a save is not the one that holds them up.
        if self._saving.is_under_way(stack if activity == "compute" else [], now):
            self._capture_ended = now
        heartbeat.is_capturing = self._is_captured or now < self._capture_ended + _AFTER_CAPTURE_SECONDS
        if self._paced_step != self._step:
            self._paced_step, self._pace = self._step, self._new_pace()
        heartbeat.pace = self._pace
        if "loss" in frame.metrics:
            heartbeat.loss_is_finite = math.isfinite(loss := frame.number("loss"))
            heartbeat.loss = loss if heartbeat.loss_is_finite else None
        heartbeat.device_bytes = int(frame.number("memory")) if "memory" in frame.metrics else None
        heartbeat.host_bytes = self._process.memory_info().rss
        heartbeat.alarms, heartbeat.alarm_count, heartbeat.answer = self._alarms, self._alarm_count, self.orders.answer
        return heartbeat

    def _new_pace(self) -> Pace | None:
        laps, seconds = [], 0.0
        for lap in reversed(self._laps.copy()):
            laps.append(lap)
            seconds += lap.step
            if len(laps) >= _WINDOW_STEPS and seconds >= _WINDOW_SECONDS:
                break
        if not laps:
            return None
        steps, own = sorted(lap.step for lap in laps), sorted(max(0, lap.step - lap.communication) for lap in laps)
        step, data, communication = map(statistics.median, zip(*laps, strict=True))
        pace = Pace(step, data, communication, statistics.median(own), 0, 0)
        if len(laps) >= _WINDOW_STEPS and seconds >= _WINDOW_SECONDS / 2:  # fewer would accuse a rank by chance
            pace.low_step, pace.low_own = steps[len(laps) // 4], own[len(laps) // 4]
            self._history.append(step)
        if len(self._history) >= _WINDOWS_FOR_USUAL:
            pace.usual_step = statistics.median(self._history)
        return pace
