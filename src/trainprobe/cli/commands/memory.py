"""trainprobe memory"""

from __future__ import annotations

import argparse
import json
import shlex
from typing import Any

from trainprobe.cli import options, wrapping
from trainprobe.errors import TrainprobeError, notify

_COLLECTING = ("steps", "ranks", "host", "overwrite")
_REPORTING = ("rank", "step", "against", "against_step", "tables", "json")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "memory",
        help="say what fills the memory, what leaks, and what would save the most",
        description="With -o, run a training job, unedited, and track its memory; the exit code is the job's. "
        "Without, explain a tracked run, a CUDA or NPU memory snapshot, or Ascend's memory_record.csv and "
        "operator_memory.csv; the exit code is 1 if memory leaks or ran out.",
        usage="trainprobe memory -o RUN [options] [--] COMMAND...\n       trainprobe memory RUN [options]",
        epilog="example: trainprobe memory -o runs/full -- torchrun --nproc-per-node 8 train.py",
        allow_abbrev=False,
    )
    job = parser.add_argument_group("tracking a job")
    job.add_argument("-o", "--output", metavar="RUN", help="a new folder, or a URL such as s3://...")
    job.add_argument("--steps", help="keep each block of these, beside the highest and the last step (default: 0-9)")
    job.add_argument("--ranks", help="as in 0,1 (default: all; past 64 ranks, rank 0)")
    job.add_argument("--host", action="store_true", default=None, help="the host's tensors, not the accelerator's")
    job.add_argument("--overwrite", action="store_true", default=None, help="replace the run that RUN holds")
    report = parser.add_argument_group("explaining")
    report.add_argument("--rank", type=int, metavar="N", help="default: the one with the highest peak")
    report.add_argument("--step", type=int, metavar="N", help="default: the one with the highest peak")
    report.add_argument("--against", metavar="RUN", help="explain the difference from this run's or file's peak")
    report.add_argument("--against-step", type=int, metavar="N", help="or from this step's")
    report.add_argument("--top", type=int, default=5, metavar="N", help="rows of each table on screen (default: 5)")
    report.add_argument("--tables", metavar="DIR", help="write every table there, as xlsx and CSV")
    options.add_json(report, default=None)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program, or a .py script")
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None:
        return _collect(arguments)
    location = wrapping.run_to_report_on(arguments, _COLLECTING, "track")
    if arguments.top < 0:
        raise TrainprobeError(f"--top {arguments.top} is no count; give 0 or more")
    from trainprobe.analysis.memory.analysis import explain
    from trainprobe.cli.screens.memory import show_memory

    report = explain(location, arguments.rank, arguments.step, arguments.against, arguments.against_step)
    show_memory(report, location, arguments.top, stderr=bool(arguments.json))
    if arguments.tables is not None:
        report.write_tables(arguments.tables)
        notify(f"wrote memory.xlsx, and a CSV for each table, in {arguments.tables}")
    if arguments.json:
        print(json.dumps(report.to_json(), allow_nan=False))
    return int(any(finding.severity == "error" for finding in report.findings))


def _collect(arguments: argparse.Namespace) -> int:
    from trainprobe.api.memory import memory_settings

    if given := [name for name in _REPORTING if getattr(arguments, name) is not None]:
        option = f"--{given[0].replace('_', '-')}"
        raise TrainprobeError(f"{option} is for explaining a run; use `trainprobe memory RUN {option}` afterwards")
    steps = "0-9" if arguments.steps is None else arguments.steps
    settings = memory_settings(arguments.output, steps, arguments.ranks, host=bool(arguments.host))
    code, is_written = wrapping.collect(arguments, settings)
    if is_written:
        _after_the_job(settings.run, arguments.output, has_failed=bool(code))
    return wrapping.end_as_the_job_did(code)


def _after_the_job(location: str, shown: str, *, has_failed: bool) -> None:
    from trainprobe.analysis.memory.analysis import explain
    from trainprobe.cli.screens.memory import show_memory
    from trainprobe.common.units import memory_text

    try:
        report = explain(location)
    except TrainprobeError as error:
        notify(str(error))
        return
    if has_failed and any(finding.severity == "error" for finding in report.findings):
        show_memory(report, shown, 5, stderr=True)
    else:
        notify(f"the peak is {memory_text(report.peak['bytes'])}; next: trainprobe memory {shlex.quote(shown)}")
