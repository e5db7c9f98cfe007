"""Looking at a rank whose worker agent does not answer: it is stopped, blocked in the kernel, or holds the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal

from trainprobe.analysis.diagnose.stacks import parse_crash_dump
from trainprobe.launch.workers import Worker
from trainprobe.store import worker_agent as files
from trainprobe.store.job import Frame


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
