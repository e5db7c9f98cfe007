"""Whether a node's workers make progress, and where one is that does not answer.

Any sign of work counts, so that a slow job is left alone. A rank whose worker agent does not answer is stopped, is
blocked in the kernel, or holds the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Sequence
from typing import Any

from trainprobe.analysis.diagnose.stacks import parse_crash_dump
from trainprobe.launch.workers import Worker
from trainprobe.store import worker_agent as files
from trainprobe.store.job import Frame

_BUSY_CORES = 0.1  # the threads of an idle rank stay well below this
_BUSY_BYTES_PER_SECOND = 200_000
_FRESH_SECONDS = 1.5


def _is_waiting(heartbeat: dict[str, Any]) -> bool:
    """A long call that holds the GIL keeps the rank from saying that its last wait is over."""
    return bool(heartbeat.get("waiting")) and time.monotonic() - heartbeat["waiting"] < _FRESH_SECONDS


class Progress:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._positions: object = None
        self._usage: dict[Worker, tuple[float, float, int]] = {}

    def is_made(self) -> bool:
        """Since the last call."""
        heartbeats = {worker: worker.read(files.HEARTBEAT) for worker in self._workers if worker.is_running}
        positions = [
            [heartbeat.get(name) for name in ("stack", "counters", "step")] for heartbeat in heartbeats.values()
        ]
        has_moved, self._positions = positions != self._positions, positions
        if has_moved or any(worker.pid is None and worker.exit_code is None for worker in self._workers):
            self._usage.clear()
            return True
        # A device's collective spins while it waits, so a rank that has one under way is not working.
        working = [self._is_working(worker) for worker, heartbeat in heartbeats.items() if not _is_waiting(heartbeat)]
        return any(working)

    def _is_working(self, worker: Worker) -> bool:
        """It, or its loader workers, compute, read or write."""
        import psutil

        seconds, moved = 0.0, 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(worker.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error, NotImplementedError, OSError, ValueError):
                    seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    moved += counters.read_chars + counters.write_chars
        now = time.monotonic()
        then, earlier_seconds, earlier_moved = self._usage.get(worker, (now, seconds, moved))
        self._usage[worker] = now, seconds, moved
        elapsed = now - then
        return (
            seconds - earlier_seconds > _BUSY_CORES * elapsed
            or moved - earlier_moved > _BUSY_BYTES_PER_SECOND * elapsed
        )


def condition_of(worker: Worker) -> str:
    import psutil

    with contextlib.suppress(psutil.Error):
        status = psutil.Process(worker.read(files.HEARTBEAT)["pid"]).status()
        return {"stopped": "stopped", "tracing-stop": "stopped", "disk-sleep": "disk-sleep"}.get(status, "")
    return ""


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
            tgkill(pid, pid, int(files.STACK_SIGNAL))  # any thread of a stopped process could take a plain signal
        else:
            os.kill(pid, files.STACK_SIGNAL)
        os.kill(pid, signal.SIGCONT)


def signalled_stack(worker: Worker) -> list[Frame]:
    with contextlib.suppress(OSError), open(os.path.join(worker.folder, files.STACK), errors="replace") as file:
        return parse_crash_dump(file)
    return []
