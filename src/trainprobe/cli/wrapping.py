"""What the commands that wrap a job share."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainprobe.errors import TrainprobeError, notify

if TYPE_CHECKING:
    from trainprobe.collect.settings import Settings
    from trainprobe.store.folder import Folder

_COLLECTORS = ("record", "selfcheck", "precheck", "monitor", "profile", "memory")


def add_job(parser: Any, group: Any = None, *, ranks: str = "all; with over 64 ranks, only rank 0") -> None:
    """A command that can also report on a run passes a `group`. There, an option that was not given is None."""
    add, words = (group or parser).add_argument, "write the run to this new folder, or to a URL such as s3://..."
    add("-o", "--output", metavar="RUN", required=group is None, help=words)
    add("--ranks", help=f"the ranks to collect from, as in 0,1 (default: {ranks})")
    add("--overwrite", action="store_true", default=None, help="replace RUN if it exists")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job: a program or a .py script"
    )


def command_words(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def innermost(arguments: argparse.Namespace) -> list[str]:
    """The job without the collectors nested around it, which would refuse to run again into the same folders."""
    words = command_words(arguments)
    own = words[2:] if words[1:2] == ["-m"] else words
    if own[2:] and os.path.basename(own[0]) == "trainprobe" and own[1] in _COLLECTORS:
        return innermost(arguments.parse_nested(own[1:]))
    return words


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


def collect(arguments: argparse.Namespace, settings: Settings) -> tuple[int, bool]:
    """Runs the job. Returns its exit code, negative after a signal, and whether the run was written."""
    from trainprobe.collect.job import resolve_command, run_job
    from trainprobe.collect.preparing import PreparedRun

    command = resolve_command(command_words(arguments))
    with contextlib.closing(
        PreparedRun(settings, innermost(arguments), overwrite=bool(arguments.overwrite))
    ) as prepared:
        code = run_job(command, settings if prepared.is_written else None)
    return prepared.exit_code(code), prepared.is_written


def collect_for_verdict(arguments: argparse.Namespace, settings: Settings) -> int:
    """Runs the job for a command that then judges its run. Returns the job's exit code."""
    from trainprobe.store.folder import open_folder
    from trainprobe.store.run.reader import find_workers

    words = command_words(arguments)
    if len(words) == 1 and not (words[0].endswith(".py") or os.path.exists(words[0]) or shutil.which(words[0])):
        raise TrainprobeError(f"there is no run or command {words[0]}; check the path")
    with _stdout_to_stderr(arguments.json):
        code, is_written = collect(arguments, settings)
    if not is_written or (code >= 0 and not find_workers(open_folder(settings.run))):
        cause = f"the job failed with exit code {code}" if code else "no chosen step of a chosen rank ran a model"
        raise TrainprobeError(
            f"nothing was recorded: {cause}; check the job, --steps, and that its Python has trainprobe installed"
        )
    return code


@contextlib.contextmanager
def _stdout_to_stderr(is_wanted: bool) -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        if is_wanted:
            os.dup2(2, 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def collect_steps(
    arguments: argparse.Namespace,
    settings: Settings,
    verb: tuple[str, str],
    steps_by_rank: Callable[[Folder], Mapping[int, Collection[int]]],
    following: str,
) -> int:
    """Runs the job, then says which steps the run holds, or why none. `verb` is as in ("recorded", "recording")."""
    from trainprobe.common.spans import format_spans
    from trainprobe.store.folder import open_folder

    (done, doing), shown = verb, arguments.output
    code, is_written = collect(arguments, settings)
    if not is_written:
        return end_as_the_job_did(code)
    try:
        folder = open_folder(settings.run)
        if by_rank := {rank: steps for rank, steps in steps_by_rank(folder).items() if steps}:
            steps = format_spans({step for steps in by_rank.values() for step in steps})
            notify(f"{done} step {steps} of rank {format_spans(by_rank)} in {shown}")
            notify(f"next: {following}")
        elif any(name.startswith("rank") for name in folder.names()):
            notify(f"no step was {done} in {shown}: the job, or the {doing}, ended before the chosen --steps")
        elif "://" in settings.run or shutil.disk_usage(settings.run).free:  # of a full disk the job has told
            notify(
                f"nothing was {done}: no process of the chosen --ranks ran a model, or trainprobe is not installed "
                "in the job's Python environment"
            )
    except (OSError, TrainprobeError) as error:
        notify(f"cannot read the run back: {error}")
    return end_as_the_job_did(code)


def end_as_the_job_did(code: int) -> int:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
