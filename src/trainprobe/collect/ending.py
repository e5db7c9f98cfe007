"""Ending a job on purpose: a follower, or one that is self-checked. Neither must go on to save its weights."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError, notify


class JobEnded(BaseException):
    """Leaves the Python API's `with` block. No handler of the script's for errors must catch it."""

    def __init__(self, error: TrainprobeError | None) -> None:
        self.error = error


def end_job(
    settings: Settings, close: Callable[[BaseException | None], None], error: Exception | None = None
) -> NoReturn:
    """Under a command, not even a `finally` block of the script's may run."""
    refusal = None
    if error is not None:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        problem = f"following failed ({cause}); record both jobs without --lead and --follow"
        problem = f"self-checking failed ({cause})" if settings.selfcheck else problem
        refusal = error if isinstance(error, TrainprobeError) else TrainprobeError(problem)
    if not settings.command_id:
        raise JobEnded(refusal) from error
    code = 0 if refusal is None else 2
    try:
        if refusal is not None:
            notify(str(refusal))
        close(SystemExit(code))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        for child in multiprocessing.active_children():
            if child.daemon:  # a data loader's worker
                child.terminate()
    finally:
        os._exit(code)
