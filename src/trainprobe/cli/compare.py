"""trainprobe compare"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import tempfile
from typing import TYPE_CHECKING, Any

from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from trainprobe.accuracy.comparison import Comparison
    from trainprobe.store.folder import Folder

_EXIT_CODES = {"match": 0, "diverged": 1, "inconclusive": 2}
_MAX_WORKERS = 8  # each holds one step of both runs in memory


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="name the call at which two runs diverge",
        description="Name the call at which two runs diverge. Exits with 0 (match), 1 (diverged) or 2 (cannot tell).",
    )
    parser.add_argument("bench", metavar="BENCH", help="the run that trains well")
    parser.add_argument("target", metavar="TARGET", help="the run to check")
    parser.add_argument("-o", "--output", metavar="DIR", help="write the per-call table, and a reproducer if possible")
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout, and the rest on stderr")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=5e-7,
        metavar="ERROR",
        help="a relative error up to this is never an origin (default: 5e-7)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are 8 by 8; threads only slow the start
    from trainprobe.accuracy.comparison import compare_runs
    from trainprobe.accuracy.next_steps import next_commands
    from trainprobe.api import with_configuration
    from trainprobe.cli.comparison_screen import show_comparison

    written: list[str] = []
    if arguments.output is None:
        comparison = compare_runs(arguments.bench, arguments.target, tolerance=arguments.tolerance, executor=_pool)
        with_configuration(comparison)
    else:
        comparison, names = _compare_with_report(arguments)
        written = [os.path.join(arguments.output, name) for name in names]
    scripts = [shlex.join(["python", path]) for path in written if path.endswith(".py")]
    commands = scripts or next_commands(comparison, wrote_report=bool(written))
    show_comparison(comparison, written, commands, stderr=arguments.json)
    if arguments.json:
        print(json.dumps(comparison.to_json(), allow_nan=False))
    return _EXIT_CODES[comparison.verdict]


def _pool(ranks: int) -> Executor:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = min(ranks, os.cpu_count() or 1, _MAX_WORKERS)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _compare_with_report(arguments: argparse.Namespace) -> tuple[Comparison, list[str]]:
    """The report is made aside, so that a failed comparison leaves an earlier one as it was."""
    from trainprobe.accuracy.comparison import compare_runs
    from trainprobe.accuracy.table import COLUMNS
    from trainprobe.api import with_configuration
    from trainprobe.replay.reproducer import FILES
    from trainprobe.report.tables import TableFiles
    from trainprobe.store.folder import Folder, open_folder

    output = open_folder(arguments.output)
    try:
        with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
            table, staged = TableFiles(scratch, "calls", COLUMNS), Folder(scratch)
            findings = []
            try:
                comparison = compare_runs(
                    arguments.bench, arguments.target, tolerance=arguments.tolerance, on_row=table.add
                )
                findings = with_configuration(comparison).findings
            finally:
                table.close(findings)
            staged.write("result.json", json.dumps(comparison.to_json(), indent=1).encode())
            reproducible = _write_reproducer(comparison, staged)
            for name in [*table.names, "result.json", *(FILES if reproducible else ())]:
                output.write(name, staged.read(name))
        if not reproducible and FILES[1] in output.names() and "://" not in output.path:
            for name in FILES:  # an earlier comparison's
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(output.child(name).path)
    except OSError as error:
        raise TrainprobeError(f"cannot write to {output.path}: {error.strerror or error}; choose another -o") from error
    return comparison, [*table.names, "result.json", *(FILES[:1] if reproducible else ())]


def _write_reproducer(comparison: Comparison, folder: Folder) -> bool:
    from trainprobe.replay.reproducer import write_reproducer
    from trainprobe.store.step import Step

    origin = comparison.first_origin
    if origin is None or origin.in_benchmark or origin.tensors is None or "elements" not in origin.evidence:
        return False
    bench, target = (Step(run.workers[origin.rank].steps[origin.step]) for run in comparison.runs)
    return write_reproducer(folder, bench, target, origin.call, origin.tensors)
