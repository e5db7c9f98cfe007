"""What the commands that wrap a job share."""

from __future__ import annotations

import argparse
import os
import signal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainprobe.collect.settings import Settings


def command_words(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def names_a_run(words: list[str]) -> bool:
    """For the commands that take either a COMMAND or a RUN."""
    return bool(words) and ("://" in words[0] or os.path.isdir(os.path.expanduser(words[0])))


def collect(words: list[str], settings: Settings, *, overwrite: bool) -> tuple[int, bool]:
    """Runs the job. Returns its exit code, negative after a signal, and whether the run was written."""
    from trainprobe.collect.job import prepare_run, resolve_command, run_job

    command = resolve_command(words)
    is_written = prepare_run(settings, words, overwrite=overwrite)
    return run_job(command, settings if is_written else None), is_written


def end_as_the_job_did(code: int) -> int:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
