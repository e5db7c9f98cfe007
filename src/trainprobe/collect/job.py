"""Running the user's command with the collectors attached."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from types import FrameType

from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.exits import Exits
from trainprobe.collect.settings import Settings
from trainprobe.common.variables import ENVIRONMENT_VARIABLE
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import open_folder
from trainprobe.store.run import schema
from trainprobe.store.run.ending import INTERRUPTS, CommandEnd
from trainprobe.store.run.roles import ranks_in, runs_in
from trainprobe.store.run.writer import write_json

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SAME_MOMENT_SECONDS = 0.05  # a terminal signals the job too, which may act on it before we do


def resolve_command(words: list[str]) -> list[str]:
    if not words:
        raise TrainprobeError("no command to run; add one, as in `trainprobe record -o RUN train.py`")
    if words[0].endswith(".py"):
        if not os.path.isfile(words[0]):
            raise TrainprobeError(f"there is no script {words[0]}; check the path")
        return [sys.executable, *words]
    program = shutil.which(words[0]) or shutil.which(words[0], path=os.path.dirname(sys.executable))
    if program is None:
        if os.path.isfile(words[0]):
            raise TrainprobeError(f"{words[0]} is not executable; put its interpreter first, as in `bash {words[0]}`")
        raise TrainprobeError(f"there is no command {words[0]}; check its name and PATH")
    return [program, *words[1:]]


def run_job(command: list[str], settings: Settings | None) -> int:
    """Returns the job's exit code, which is negative if a signal ended it."""
    environment = dict(os.environ)
    if settings is not None:
        settings.command_id = os.urandom(8).hex()
        environment[ENVIRONMENT_VARIABLE] = CollectorPlan.joined_by(settings).to_text()
        if settings.seed is not None:
            environment["PYTHONHASHSEED"] = str(settings.seed)  # read only at an interpreter's start
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise TrainprobeError(f"cannot run {command[0]}: {error.strerror}; put its interpreter first") from error

    end = CommandEnd(0)

    def forward(number: int, frame: FrameType | None) -> None:
        if number in INTERRUPTS and not end.interrupt:
            end.interrupt, end.interrupted_at = int(number), time.time() - _SAME_MOMENT_SECONDS
        # A terminal sends Ctrl-C to the job as well; a second one would cut its clean-up short.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _owns_terminal():
            job.send_signal(number)

    previous = {name: signal.signal(getattr(signal, name), forward) for name in _FORWARDED}
    try:
        if settings is None or not settings.keeps_ending:
            return job.wait()
        exits = Exits(job.pid)
        end.code = job.wait()
        times = exits.times()
        end.exits = times if end.code else {}
        _store_end(settings, end)
        return end.code
    finally:
        for name, handler in previous.items():
            signal.signal(getattr(signal, name), handler)


def _store_end(settings: Settings, end: CommandEnd) -> None:
    with contextlib.suppress(OSError):  # the job has told of a full disk
        for run in runs_in(open_folder(settings.run)).values():
            if ranks_in(run):
                write_json(run.child(schema.EXITS), f"{settings.command_id}.json", vars(end))


def _owns_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
