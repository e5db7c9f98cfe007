"""The history that a caching allocator keeps. torch_npu's reports to no profiler but its own."""

from __future__ import annotations

import collections
import time
from typing import Any

from trainprobe.collect.backends.pytorch.internals import start_history, stop_history
from trainprobe.collect.memory.allocation_log import AllocationLog
from trainprobe.collect.memory.tracker import Action

_MAX_ENTRIES = 5_000_000
_GRAIN = 512


class HistorySource:
    """The clock is the allocator's own count of allocations and releases. A mark also takes its totals."""

    def __init__(self, backend: Any, name: str) -> None:
        self._backend, self._name = backend, name
        self._marks: collections.deque[tuple[int, int, int, int, Action, Any]] = collections.deque()
        self._began = self._allocated = self._reserved = 0
        self._is_recording = False

    @property
    def waiting(self) -> int:
        return len(self._marks)

    def start(self) -> None:
        """Asking earlier would set a device up before the job has chosen its own."""
        if self._backend.is_initialized():
            start_history(self._backend, _MAX_ENTRIES)
            self._began, self._allocated, self._reserved = self._read()
            self._is_recording = True

    def _read(self) -> tuple[int, int, int]:
        stats = self._backend.memory_stats_as_nested_dict()
        counts = stats["allocation"]["all"]
        totals = (stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
        return counts["allocated"] + counts["freed"], next(totals), next(totals)

    def mark(self, action: Action, argument: Any) -> None:
        if not self._is_recording:
            self.start()
        count, allocated, reserved = self._read() if self._is_recording else (0, 0, 0)
        self._marks.append((count, allocated, reserved, time.time_ns(), action, argument))

    def drain(self, allocation_log: AllocationLog) -> None:
        self._finish(allocation_log, restarts=True)

    def stop(self, allocation_log: AllocationLog) -> None:
        self._finish(allocation_log, restarts=False)

    def _finish(self, allocation_log: AllocationLog, *, restarts: bool) -> None:
        marks, self._marks = self._marks, collections.deque()
        count, allocated, reserved, now = self._began, self._allocated, self._reserved, time.time_ns()
        trace = []
        if self._is_recording:
            device = self._backend.current_device()
            trace = stop_history(self._backend)[device]
            self._is_recording = False
            trace = trace if allocation_log.follows(f"{self._name}:{device}") else []
        if restarts:
            self.start()
        for entry in trace:
            if entry["action"] not in ("alloc", "free_requested"):
                continue
            while marks and marks[0][0] <= count:
                counted, *totals, now, action, argument = marks.popleft()
                allocated, reserved = totals if counted == count and any(totals) else (allocated, reserved)
                action(argument)
            count += 1
            size = -(-entry["size"] // _GRAIN) * _GRAIN
            allocated += size if entry["action"] == "alloc" else -size
            reserved = max(reserved, allocated)
            if entry["action"] == "alloc":
                allocation_log.allocate(entry["addr"], size, now, allocated, reserved)
            else:
                allocation_log.free(entry["addr"], now, allocated, reserved)
        for *_, action, argument in marks:
            action(argument)
