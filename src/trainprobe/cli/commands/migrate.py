"""trainprobe migrate"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from trainprobe.cli import options, wrapping
from trainprobe.errors import TrainprobeError
from trainprobe.findings import has_error

if TYPE_CHECKING:
    from trainprobe.migrate.project import Migration


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "migrate",
        help="move a PyTorch project from CUDA to an NPU, or to any device",
        description="List what a CUDA project must change to run on an Ascend NPU, rewrite the project, or run it "
        "without edits on this machine's device. The exit code is 1 if an error is left, and otherwise 0.",
        usage="trainprobe migrate PATH [-o DIR | --diff | --in-place] [options]\n"
        "       trainprobe migrate --run [--] COMMAND...",
        epilog="example: trainprobe migrate nanoGPT -o nanoGPT-npu",
    )
    parser.add_argument("path", metavar="PATH", nargs="?", help="a project's folder, one file, or a recorded run")
    writing = parser.add_mutually_exclusive_group()
    writing.add_argument("-o", "--output", metavar="DIR", help="write the rewritten project into this new folder")
    writing.add_argument("--diff", action="store_true", help="print the edits as a patch, and write nothing")
    writing.add_argument("--in-place", action="store_true", help="rewrite the files where they are")
    parser.add_argument(
        "--to",
        type=str.lower,
        choices=("npu", "any"),
        help="the target: npu (the default), or any for code that runs on CPU, CUDA and NPU",
    )
    parser.add_argument(
        "--release", help="the torch_npu release, or its PyTorch version, as in 2.7.1 (default: the newest stable one)"
    )
    parser.add_argument("--recorded", metavar="RUN", help="also check the APIs and dtypes that ran in this run")
    parser.add_argument("--all", action="store_true", help="list every place (default: the first few of each kind)")
    options.add_json(parser)
    parser.add_argument(
        "--run", dest="command", nargs=argparse.REMAINDER, help="run COMMAND, with its CUDA calls redirected"
    )
    parser.set_defaults(run=run)


def without_separator(words: list[str]) -> list[str]:
    """argparse ends an option's words at `--`."""
    place = words.index("--") if "--" in words else 0
    return (
        words[:place] + words[place + 1 :] if words[0] == "migrate" and place and words[place - 1] == "--run" else words
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.command is not None:
        return _run_redirected(arguments)
    if not arguments.path:
        raise TrainprobeError("name a project's folder, or give --run and a command; see `trainprobe migrate --help`")
    from trainprobe.cli.screens.migrate import show_migration
    from trainprobe.migrate import writing

    if arguments.output is not None:
        writing.check_output(arguments.path, arguments.output)
    migration = _examine(arguments)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that nothing is left behind
    report = migration.to_json() if arguments.json else {}
    if arguments.output is not None:
        writing.write_copy(migration, arguments.output)
    elif arguments.in_place:
        writing.write_in_place(migration)
    elif arguments.diff and arguments.json:
        report["diff"] = b"".join(writing.diff(migration, for_report=True)).decode(errors="replace")
    elif arguments.diff:
        sys.stdout.buffer.writelines(writing.diff(migration))
        sys.stdout.flush()
    show_migration(migration, arguments)
    if arguments.json:
        print(json.dumps(report))
    return int(has_error(migration.findings))


def _examine(arguments: argparse.Namespace) -> Migration:
    from trainprobe.common.pools import forking_pool
    from trainprobe.migrate.places import Goal
    from trainprobe.migrate.project import Migration, examine_project
    from trainprobe.migrate.support import choose_release
    from trainprobe.store.run.schema import MANIFEST

    path, goal = arguments.path, Goal(arguments.to or "npu", choose_release(arguments.release))
    rewrites = arguments.output is not None or arguments.diff or arguments.in_place
    runs = [arguments.recorded] * (arguments.recorded is not None)
    if "://" in path or all(os.path.exists(os.path.join(path, name)) for name in (MANIFEST, "rank0")):
        if rewrites:
            raise TrainprobeError(
                f"{path} is a recorded run, so it has no source to rewrite; "
                "name the project, and pass the run with `--recorded`"
            )
        migration, runs = Migration(path, goal, []), [path, *runs]
    else:
        migration = examine_project(path, goal, forking_pool)
    for recorded in runs:
        from trainprobe.migrate.recorded import examine_run

        migration.recorded += examine_run(recorded, goal.release)
    migration.is_rewritten = rewrites
    return migration


def _run_redirected(arguments: argparse.Namespace) -> int:
    from trainprobe.collect.job import resolve_command, run_job
    from trainprobe.common.variables import REDIRECT_VARIABLE

    others = ("path", "output", "diff", "in_place", "to", "release", "recorded", "all")
    if any(getattr(arguments, name) for name in others):
        raise TrainprobeError(
            "`--run` cannot be combined with a path or other options; "
            "give it alone, as in `trainprobe migrate --run train.py`"
        )
    if not arguments.command:
        raise TrainprobeError("no command to run; add one, as in `trainprobe migrate --run train.py`")
    os.environ[REDIRECT_VARIABLE] = "1"
    with options.keeping_stdout(arguments):
        code = run_job(resolve_command(arguments.command), None)
    if arguments.json:
        options.print_json(exit_code=wrapping.shell_code(code))
    return wrapping.end_as_the_job_did(code)
