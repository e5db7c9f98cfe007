"""What the commands that wrap a job share."""

from __future__ import annotations

import argparse
import os
import signal
from typing import TYPE_CHECKING

from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.collect.settings import Settings


def command_words(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def names_a_run(words: list[str]) -> bool:
    """For the commands that take either a COMMAND or a RUN."""
    return bool(words) and ("://" in words[0] or os.path.isdir(os.path.expanduser(words[0])))


def run_to_report_on(arguments: argparse.Namespace, collecting: tuple[str, ...], verb: str) -> str:
    """Without -o, the first word is a RUN, and the options that follow it are the command's own."""
    words = command_words(arguments)
    if not words or words[0].endswith(".py") or words != arguments.command or (words[1:] and words[1][:1] != "-"):
        raise TrainprobeError(f"name a RUN to report on, or give -o RUN and a command to {verb}")
    arguments.parser.parse_args(words[1:], arguments)
    given = [name for name in ("output", *collecting) if getattr(arguments, name) is not None]
    if given or arguments.command:
        word = f"--{given[0].replace('_', '-')}" if given else arguments.command[0]
        raise TrainprobeError(f"{word} is for {verb}ing a job; put -o RUN and the options before its command")
    return words[0]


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
