"""trainprobe selfcheck"""

from __future__ import annotations

import argparse
import signal
import time
from typing import Any

from trainprobe.cli import options, wrapping
from trainprobe.errors import TrainprobeError

_STEPS = 2
_EXIT_CODES = {"match": 0, "diverged": 1, "inconclusive": 2}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "selfcheck",
        help="find silent bugs in the training code, with no run to compare with",
        description="Rerun a job's model on its first batches in ways that must agree, and name the first module, "
        "operator and line at which they do not. The job is ended before it saves anything. Exits with 0 (all that "
        "applies holds), 1 (a check fails) or 2 (cannot tell).",
        usage="trainprobe selfcheck [-o RUN] [options] [--] COMMAND...\n       trainprobe selfcheck RUN [--json]",
        epilog="example: trainprobe selfcheck -o runs/check -- torchrun --nproc-per-node 8 train.py",
    )
    add = parser.add_argument
    add("-o", "--output", metavar="RUN", help="write the run to this new folder (default: selfcheck-DATE-TIME)")
    add("--steps", type=int, metavar="N", help=f"watch N steps before the checks (default: {_STEPS})")
    add(
        "--no-dropout", action="store_true", default=None, help="turn dropout off, so that compiled code can be checked"
    )
    add("--overwrite", action="store_true", default=None, help="replace RUN if it exists")
    options.add_json(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program, a .py script, or a RUN")
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    from trainprobe.analysis.selfcheck.verdict import judge_run
    from trainprobe.cli.screens.selfcheck import show_selfcheck

    words = wrapping.command_words(arguments)
    if not words:
        raise TrainprobeError("name a command or a run, as in `trainprobe selfcheck train.py`")
    if wrapping.names_a_run(words):
        location = wrapping.run_to_report_on(arguments, ("steps", "no_dropout", "overwrite"), "check")
    else:
        location, code = _check_job(arguments)
        if code in (-signal.SIGINT, -signal.SIGTERM):
            return wrapping.end_as_the_job_did(code)
    result = judge_run(location)
    show_selfcheck(result, stderr=arguments.json)
    return options.finish(arguments, result, _EXIT_CODES[result.verdict])


def _check_job(arguments: argparse.Namespace) -> tuple[str, int]:
    """Returns the run and the job's exit code."""
    from trainprobe.api.selfcheck import selfcheck_settings

    location = time.strftime("selfcheck-%Y%m%d-%H%M%S") if arguments.output is None else arguments.output
    steps = _STEPS if arguments.steps is None else arguments.steps
    settings = selfcheck_settings(location, steps, dropout=not arguments.no_dropout)
    return location, wrapping.collect_for_verdict(arguments, settings)
