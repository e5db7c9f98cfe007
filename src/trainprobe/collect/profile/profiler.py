"""The profiling of one process: a window of consecutive steps at a time, each in a folder of its own."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import os
import pkgutil
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from trainprobe.collect.callsite import CallSites
from trainprobe.collect.events import Collector, Job
from trainprobe.collect.hooks import Call, Subscriptions
from trainprobe.collect.profile.notes import Notes
from trainprobe.collect.profile.tokens import TokenCounts
from trainprobe.collect.settings import Settings
from trainprobe.devices.device import Device
from trainprobe.errors import notify
from trainprobe.store.folder import Folder, RemoteFolder
from trainprobe.store.run import profile
from trainprobe.store.run.writer import write_json

End = Callable[[], object]
active: BaseProfiler | None = None  # while a step is being traced


class BaseProfiler(Collector, abc.ABC):
    """Drives the vendor's profiler. All three have PyTorch's interface: a schedule, start, step and stop."""

    def __init__(self, settings: Settings, job: Job, sites: CallSites, tokens: TokenCounts) -> None:
        super().__init__(settings, job)
        assert settings.profile is not None
        self.options = settings.profile
        self.is_open = False  # from the step that warms the profiler up
        self.notes: Notes | None = None  # from the first traced step
        self._sites = sites
        self._tokens = tokens
        self._peaks: dict[str, int] | None = None
        self._vendor: Any = None
        self._subscriptions = Subscriptions()
        self._window = profile.Window()
        self._first = self._last = self._step = -1
        self._scratch = ""
        self._is_displaced = False
        self._turned = 0
        self._plain_steps: collections.deque[int] = collections.deque(maxlen=5)
        self._is_driving = False  # tells our own use of the vendor's profiler from the script's

    @abc.abstractmethod
    def _create(self, folder: str, schedule: Callable[[Any], Callable[[int], Any]]) -> Any:
        """The vendor's profiler, not yet started. `schedule` takes the vendor's enumeration of actions."""

    @abc.abstractmethod
    def begin_range(self, name: str) -> End: ...

    @abc.abstractmethod
    def _device(self) -> Device: ...

    @abc.abstractmethod
    def _search_ahead(self) -> None:
        """The search for the model reads every Python object, and that time must not count as the job's."""

    def _event_cost_ns(self) -> float:
        return 0.0

    def _measure_peaks(self) -> dict[str, int]:
        """FLOP/s by dtype, for a device that has no data sheet."""
        return {}

    @property
    def sees_modules(self) -> bool:
        return self.wants(self._job.step) or self.wants(self._job.step + 1)

    def wants(self, step: int) -> bool:
        return self._settings.wants_step(step)

    def wants_steps_from(self, step: int) -> bool:
        return self._settings.wants_steps_from(step)

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder = folder

    def begin_step(self, step: int, is_under_way: bool) -> None:
        self.turn(step)

    def catch_up(self) -> None:
        """Make a turn that had to wait."""

    def turn(self, step: int) -> None:
        """The step before `step` is over."""
        if self.notes is not None:
            self._window.steps.append(self._step)
        elif not self.is_open and self._step > 0:  # the first step is always slow
            self._plain_steps.append(time.perf_counter_ns() - self._turned)
        self._step = step
        if self.is_open:
            self._drive(self._vendor.step)
            if step > self._last:
                self._close_window()
        wanted = self._settings.wants_step
        if not self.is_open and not self._is_displaced and (wanted(step) or wanted(step + 1)):
            self._open_window(step if wanted(step) else step + 1)
        if self.is_open and self.notes is None and step >= self._first:
            global active
            active, self.notes = self, Notes(self._sites)
            self.notes.start()
        self._turned = time.perf_counter_ns()

    def _open_window(self, first: int) -> None:
        if self._first < 0:
            self._search_ahead()
        self._first = self._last = first
        while self._last + 1 - first < self.options.window and self._settings.wants_step(self._last + 1):
            self._last += 1
        if not self._device().has_own_profiler and (
            self.options.level is not None or self.options.aic_metrics is not None
        ):
            notify("--level and --aic-metrics are for Ascend, and this job does not use it")
        self._target = self._folder.child(f"profile{first}")
        if isinstance(self._target, RemoteFolder):
            self._scratch = tempfile.mkdtemp(prefix="trainprobe-")
        self._local = Folder(self._scratch or self._target.path)
        self._local.claim()
        self._window = profile.Window(event_cost_ns=self._window.event_cost_ns or self._drive(self._event_cost_ns))
        self._peaks = self._measure_peaks() if self._peaks is None else self._peaks
        self._window.plain_step_ns = statistics.median_low(self._plain_steps or [0])
        self._vendor = self._drive(lambda: self._create(self._local.path, self._schedule))
        self._vendor.step_num = self._step
        self.is_open = True
        self._drive(self._vendor.start)

    def _schedule(self, actions: Any) -> Callable[[int], Any]:
        began, first, last = self._step, self._first, self._last

        def action(step: int) -> Any:
            step = max(step, began)  # a new profiler asks about step 0
            if step < first:
                return actions.WARMUP if hasattr(actions, "WARMUP") else actions.WARM_UP
            return actions.RECORD if step < last else actions.RECORD_AND_SAVE if step == last else actions.NONE

        return action

    def _drive(self, call: Callable[[], Any]) -> Any:
        self._is_driving = True
        try:
            return call()
        finally:
            self._is_driving = False

    def _other_starts(self, call: Call) -> None:
        self._job.safely(self.make_way)

    def make_way(self) -> None:
        """The script starts a profiler of its own, and a process can run only one."""
        if not (self._is_driving or self._is_displaced):
            self._is_displaced = True
            notify(
                "the script has started its own profiler, so profiling stops; `trainprobe analyze` reads its traces too"
            )
            self._close_window()

    def flush(self, failed: bool) -> None:
        self._close_window()

    def close(self) -> None:
        self._subscriptions.close()
        self._close_window()

    def _close_window(self) -> None:
        """Write the window, however far it has come."""
        if not self.is_open:
            return
        notes = self.forget()
        vendor, self._vendor = self._vendor, None
        try:
            self._drive(vendor.stop)
            if notes is not None:
                self._write(notes)
        finally:
            if notes is None or self._scratch:
                shutil.rmtree(self._local.path, ignore_errors=True)

    def forget(self) -> Notes | None:
        """All that a forked child may do: the vendor's threads and files are its parent's."""
        global active
        notes, self.notes, self.is_open, active = self.notes, None, False, None
        if notes is not None:
            notes.stop()
        return notes

    def _write(self, notes: Notes) -> None:
        loads = [dataclasses.asdict(load) for load in self._tokens.take()]
        notes.properties = {profile.ROUTING: loads, profile.PEAKS: self._peaks}
        self._local.write(profile.NOTES, notes.encode())
        self._window.crc32 = profile.checksums_in(self._local.path)
        if isinstance(self._target, RemoteFolder):
            _upload(self._local.path, self._target)
        write_json(self._target, profile.MARKER, dataclasses.asdict(self._window))
        if self.options.listener:
            pkgutil.resolve_name(self.options.listener)(self._target.path)

    def count_tokens(self, path: str, router: Any, result: Any) -> None:
        """In a range of its own, which the analysis leaves out."""
        if self.notes is not None:
            within(self.begin_range(profile.COUNTING), lambda: self._tokens.add(self._step, path, router, result))

    def module_range(self, path: str, own_site: tuple[str, int]) -> End:
        """A module of the user's is placed at its forward method, one of the framework's at the line that calls it."""
        file, line = own_site if own_site[0] else self._sites.current()
        site = f"{profile.SITE}{file}:{line}" if file else ""
        return self.begin_range(f"{profile.MODULE}{path or profile.MODEL}{site}")


def within(end: End | None, run: Callable[[], Any]) -> Any:
    try:
        return run()
    finally:
        if end is not None:
            with contextlib.suppress(Exception):
                end()


def _upload(source: str, target: RemoteFolder) -> None:
    for folder, _, names in os.walk(source):
        for path in (os.path.join(folder, name) for name in names):
            with open(path, "rb") as file:
                target.upload(os.path.relpath(path, source), file, os.path.getsize(path), lambda: None)


def _user_range(name: str) -> End:
    """Never raises. A range that outlasts its window is left to the vendor, which has ended it already."""
    tracing = active
    if tracing is None:
        return lambda: None
    end: End | None = None
    with contextlib.suppress(Exception):
        end = tracing.begin_range(" ".join(name.splitlines()))
    return lambda: within(end, lambda: None)


# These two are public. They are here so that their first use imports nothing during a profiled step.
@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Show a `with` block or a function in the profile, as a range called `name`. Only profiled steps are affected."""
    end = _user_range(f"{profile.SPAN}{name}")
    try:
        yield
    finally:
        end()


def mark(name: str) -> None:
    """Show this moment in the profile under `name`. Does nothing in steps that are not profiled."""
    _user_range(f"{profile.MARK}{name}")()
