"""trainprobe precheck"""

from __future__ import annotations

import argparse
import os
import signal
import time
from typing import TYPE_CHECKING, Any

from trainprobe.cli import options, wrapping
from trainprobe.common.spans import parse_optional_spans, parse_spans
from trainprobe.errors import TrainprobeError, notify

if TYPE_CHECKING:
    from trainprobe.replay.references import Sources


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "precheck",
        help="find wrong operators, with no run to compare with",
        description="Make each distinct call of a job again on the CPU in float64, forward and backward, and judge "
        "the device's result. Exits with 0 (nothing wrong), 1 (a wrong operator) or 2 (cannot tell).",
        usage="trainprobe precheck [-o RUN] [options] [--] COMMAND...\n       trainprobe precheck RUN [options]",
        epilog="example: trainprobe precheck -o runs/npu -- torchrun --nproc-per-node 8 train.py",
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", help="with COMMAND, the run; with RUN, the report (default: RUN/precheck)")
    add("--steps", help="as in 0-2,10 or 5- or all (default: 0-9,12,16,24,32,48 and so on; of a RUN, all)")
    add("--ranks", help="as in 0,1 (default: all; past 64 ranks, rank 0)")
    add("--references", action="append", metavar="FILE", help="a Python file that registers some; may be repeated")
    add("--device", help="make the calls again on this device, as in npu:1, and judge that")
    options.add_seeding(parser)
    add("--no-dropout", action="store_true", help="turn dropout off, so that attention can be checked")
    add("--overwrite", action="store_true", help="replace the run that -o holds")
    options.add_json(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program, a .py script, or a RUN")
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    from trainprobe.replay.references import Sources

    words = wrapping.command_words(arguments)
    if not words:
        raise TrainprobeError("name a command or a run, as in `trainprobe precheck train.py`")
    is_offline = wrapping.names_a_run(words)
    if is_offline:
        arguments.parser.parse_args(words[1:], arguments)  # the options after RUN
        for_jobs = {"--no-dropout": arguments.no_dropout, "a seed": options.seed(arguments) is not None}
        if extra := next(iter(arguments.command + [name for name in for_jobs if for_jobs[name]]), None):
            raise TrainprobeError(
                f"{words[0]} is a recorded run, so {extra} has no use; see `trainprobe precheck --help`"
            )
    references = Sources([os.path.abspath(os.path.expanduser(path)) for path in arguments.references or ()])
    for path in references.files:
        if not os.path.isfile(path):
            raise TrainprobeError(f"there is no file {path}; check --references")
    if is_offline:
        return _check(words[0], arguments.output, references, arguments, 0)
    location, code = _record(references, arguments)
    if code in (-signal.SIGINT, -signal.SIGTERM):
        notify(f"the job was stopped; next: trainprobe precheck {location}")
        return wrapping.end_as_the_job_did(code)
    return _check(location, None, references, arguments, code)


def _record(references: Sources, arguments: argparse.Namespace) -> tuple[str, int]:
    """Returns the run and the job's exit code."""
    import tempfile

    from trainprobe.collect.settings import Settings
    from trainprobe.replay.references import HANDOVER_VARIABLE
    from trainprobe.replay.signatures import DEFAULT_STEPS
    from trainprobe.store.folder import Folder

    location = time.strftime("precheck-%Y%m%d-%H%M%S") if arguments.output is None else arguments.output
    steps = parse_spans(arguments.steps or DEFAULT_STEPS, "--steps")
    ranks = parse_optional_spans(arguments.ranks, "--ranks")
    settings = Settings(
        location, steps, ranks, "api", seed=options.seed(arguments), dropout=not arguments.no_dropout, precheck=True
    )
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as handover:
        os.environ[HANDOVER_VARIABLE] = handover
        try:
            code = wrapping.collect_for_verdict(arguments, settings)
        finally:
            del os.environ[HANDOVER_VARIABLE]
        references.packed = list(dict.fromkeys(map(Folder(handover).read, os.listdir(handover))))
    return location, code


def _check(location: str, output: str | None, references: Sources, arguments: argparse.Namespace, code: int) -> int:
    from trainprobe.analysis.precheck.check import REPORT, check_run, write_report
    from trainprobe.cli.screens.precheck import show_precheck
    from trainprobe.findings import Finding
    from trainprobe.store.folder import open_folder
    from trainprobe.store.run.reader import open_run

    steps, ranks = parse_optional_spans(arguments.steps, "--steps"), parse_optional_spans(arguments.ranks, "--ranks")
    recorded = open_run(location)
    report = recorded.folder.child(REPORT) if output is None else open_folder(output)
    result = check_run(
        recorded,
        references=references,
        report=report,
        steps=steps,
        ranks=ranks,
        device=arguments.device,
    )
    if code:
        advice = "Only the calls made until then were checked."
        result.notes.append(Finding("warning", "job-failed", f"the job failed with exit code {code}", advice))
    written = []
    try:
        written = write_report(result, report)
    except OSError as error:
        reason = f"cannot write to {report.path}: {error.strerror or error}"
        if output is not None:
            raise TrainprobeError(f"{reason}; choose another -o") from error
        notify(f"{reason}; give -o FOLDER for the table and the reproducers")
    has_errors = any(finding.severity == "error" for finding in result.findings)
    can_tell = has_errors or (result.checked > 0 and not code)
    show_precheck(result, written, can_tell=can_tell, stderr=arguments.json)
    return options.finish(arguments, result, int(has_errors) if can_tell else 2)
