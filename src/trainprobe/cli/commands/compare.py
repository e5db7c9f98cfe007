"""trainprobe compare"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from typing import TYPE_CHECKING, Any

from trainprobe.analysis.compare.thresholds import DEFAULT_TOLERANCE
from trainprobe.cli import options
from trainprobe.cli.overhead import cut_overhead
from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.analysis.compare.options import OnRow
    from trainprobe.analysis.compare.verdict import Comparison
    from trainprobe.store.folder import Folder
    from trainprobe.viewer.site import Site

_EXIT_CODES = {"match": 0, "diverged": 1, "inconclusive": 2}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="name the call at which two runs diverge",
        description="Name the call at which two runs diverge. It also takes two monitored runs, two of "
        "msprobe's dumps, two checkpoints, or the curves in two logs, TensorBoard folders, Weights & Biases runs, "
        "CSV or JSON files. Exits with 0 (match), 1 (diverged) or 2 (cannot tell).",
        allow_abbrev=True,
    )
    parser.add_argument("bench", metavar="BENCH", help="the run that trains well")
    parser.add_argument(
        "target",
        metavar="TARGET",
        nargs="?",
        help="the run to check; without it, BENCH's ranks are checked against each other",
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="write a page, the per-call table, and a reproducer if it can"
    )
    options.add_json(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        metavar="ERROR",
        help="a relative error up to this is never an origin (default: 5e-7)",
    )
    parser.add_argument("--exact", action="store_true", help="name the first call whose bits differ")
    parser.add_argument(
        "--by-token",
        action="store_true",
        help="compare generation with the training pass over the same tokens, in one run or between two",
    )
    parser.add_argument(
        "--offset",
        type=int,
        metavar="N",
        help="for a resumed job: the target's step 0 is the benchmark's step N (default: found by itself)",
    )
    parser.add_argument(
        "--mapping", metavar="FILE", help="which of the benchmark's modules and weights the target's are"
    )
    parser.add_argument("--save-mapping", metavar="FILE", help="write the pairing of names that was used, to edit")
    options.add_cluster(parser)
    parser.set_defaults(run=run, other_words=[])


def run(arguments: argparse.Namespace) -> int:
    cut_overhead()
    from trainprobe.analysis.compare.next_steps import next_commands
    from trainprobe.analysis.compare.readers.subjects import are_logged_curves, monitored_pair
    from trainprobe.cli.screens.compare import show_comparison

    # argparse leaves an optional TARGET over when an option stands before it.
    if arguments.target is None and arguments.other_words and not arguments.other_words[0].startswith("-"):
        arguments.target = arguments.other_words.pop(0)
    if arguments.other_words:
        raise TrainprobeError(
            f"unrecognized arguments: {' '.join(arguments.other_words)}; see `trainprobe compare --help`"
        )
    if arguments.by_token:
        return _run_by_token(arguments)
    has_mapping = (arguments.mapping, arguments.save_mapping) != (None, None)
    if arguments.target is None and has_mapping:
        raise TrainprobeError("a mapping pairs the names of two runs; name a TARGET too")
    if has_mapping and are_logged_curves(arguments.bench, arguments.target):
        raise TrainprobeError("logged curves hold no calls and no layers; leave the mapping out")
    by_role = _choose_role(arguments)
    monitored_pair(arguments.bench, arguments.target, has_mapping=has_mapping)  # it refuses a mapping to save
    written: list[str] = []
    if arguments.output is None:
        comparison = by_role or _compare(arguments, None)
        if comparison.runs and not by_role and arguments.cluster is None:
            _site_with(comparison, arguments)  # `view` then finds it in the cache
    else:
        comparison, names = _compare_with_report(arguments)
        written = [os.path.join(arguments.output, name) for name in names]
        comparison = by_role or comparison
    scripts = [shlex.join(["python", path]) for path in written if path.endswith(".py")]
    arguments.offset = comparison.compared.get("offset") or arguments.offset  # later steps may not show it
    commands = scripts or next_commands(comparison, _words(arguments), wrote_report=bool(written))
    if arguments.save_mapping is not None:
        written.append(_save_mapping(comparison, arguments.save_mapping))
    show_comparison(comparison, written, commands, stderr=arguments.json)
    return options.finish(arguments, comparison, _EXIT_CODES[comparison.verdict])


def _choose_role(arguments: argparse.Namespace) -> Comparison | None:
    """Runs with several roles are compared whole. The report, and what to type next, are for the role that leads."""
    from trainprobe.store.run.roles import locations_in

    sides = {side: locations_in(path) for side in ("bench", "target") if (path := getattr(arguments, side)) is not None}
    comparison = _compare(arguments, None) if max(map(len, sides.values())) > 1 else None
    for side, roles in sides.items():
        setattr(arguments, side, roles[comparison.compared["role"]] if comparison else next(iter(roles.values())))
    return comparison


def _run_by_token(arguments: argparse.Namespace) -> int:
    from trainprobe.analysis.compare.checks.by_token.result import COLUMNS, TokenComparison
    from trainprobe.analysis.compare.next_steps import token_commands
    from trainprobe.cli.screens.by_token import show_tokens
    from trainprobe.errors import os_errors
    from trainprobe.report.tables import staged_report
    from trainprobe.store.folder import open_folder
    from trainprobe.viewer.report import PAGE, report

    comparison, written = _compare(arguments, None), []
    assert isinstance(comparison, TokenComparison)
    if arguments.output is not None:
        output, columns = open_folder(arguments.output), [*COLUMNS, *comparison.layers]
        with (
            os_errors(f"cannot write to {output.path}", "choose another -o"),
            staged_report(output, "tokens", columns) as table,
        ):
            for token in comparison.tokens:
                table.add([*(token[name] for name in COLUMNS), *token["errors"]])
            table.add_result(comparison.findings, comparison.to_json())
            table.folder.write(PAGE, report(_site_with(comparison, arguments)))
            table.names = [PAGE, *table.names]
        written = [os.path.join(arguments.output, name) for name in table.names]
    if arguments.save_mapping is not None:
        written.append(_save_mapping(comparison, arguments.save_mapping))
    show_tokens(comparison, written, token_commands(comparison, _words(arguments)[1]), stderr=arguments.json)
    return options.finish(arguments, comparison, _EXIT_CODES[comparison.verdict])


def _compare(arguments: argparse.Namespace, on_row: OnRow) -> Comparison:
    from trainprobe.analysis.compare.align.mapping import read_mapping
    from trainprobe.analysis.compare.engine import compare
    from trainprobe.analysis.compare.options import Options
    from trainprobe.common.pools import local_pool

    mapping = None if arguments.mapping is None else read_mapping(arguments.mapping)
    pool, exact = options.pool(arguments, local_pool), arguments.exact
    keeps_marks = on_row is not None or arguments.cluster is None  # for the page; a cluster would send every rank's
    chosen = Options(
        arguments.tolerance, mapping, pool, on_row, keeps_marks, exact, arguments.offset, arguments.by_token
    )
    return compare(arguments.bench, arguments.target, chosen)


def _site_with(comparison: Comparison, arguments: argparse.Namespace) -> Site:
    from trainprobe.viewer.handover import site_with

    chosen = {name: getattr(arguments, name) for name in ("mapping", "tolerance", "offset", "exact", "by_token")}
    return site_with(comparison, _words(arguments)[0], **chosen)


def _words(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """What was compared, and the options that a later comparison should keep."""
    kept = {"--mapping": arguments.mapping, "--cluster": arguments.cluster}
    kept["--tolerance"] = None if arguments.tolerance == DEFAULT_TOLERANCE else str(arguments.tolerance)
    kept["--offset"] = None if arguments.offset is None else str(arguments.offset)
    words = [word for name, value in kept.items() if value is not None for word in (name, value)]
    words += ["--exact"] * arguments.exact
    return [path for path in (arguments.bench, arguments.target) if path is not None], words


def _save_mapping(comparison: Comparison, path: str) -> str:
    from trainprobe.analysis.compare.align.mapping import Mapping

    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write((comparison.mapping or Mapping()).to_text())
    except OSError as error:
        raise TrainprobeError(f"cannot write {path}: {error.strerror}; choose another --save-mapping") from error
    return path


def _compare_with_report(arguments: argparse.Namespace) -> tuple[Comparison, list[str]]:
    from trainprobe.analysis.compare.engine import table_of
    from trainprobe.replay.calls import REPRODUCER_FILES
    from trainprobe.report.tables import staged_report
    from trainprobe.store.folder import open_folder
    from trainprobe.viewer.report import PAGE, report

    output = open_folder(arguments.output)
    try:
        with staged_report(output, *table_of(arguments.bench, arguments.target)) as table:
            comparison = _compare(arguments, table.add)
            table.add_result(comparison.findings, comparison.to_json())
            table.folder.write(PAGE, report(_site_with(comparison, arguments)))
            names, reproducible = [PAGE, *table.names], _write_reproducer(comparison, table.folder)
            table.names = [*names, *(REPRODUCER_FILES if reproducible else ())]
        if not reproducible and REPRODUCER_FILES[1] in output.names() and "://" not in output.path:
            for name in REPRODUCER_FILES:  # an earlier comparison's
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(output.child(name).path)
    except OSError as error:
        raise TrainprobeError(f"cannot write to {output.path}: {error.strerror or error}; choose another -o") from error
    return comparison, [*names, *(REPRODUCER_FILES[:1] if reproducible else ())]


def _write_reproducer(comparison: Comparison, folder: Folder) -> bool:
    from trainprobe.analysis.compare.origins import Cause
    from trainprobe.replay.compiled_reproducer import write_compiled_reproducer
    from trainprobe.replay.reproducer import write_reproducer
    from trainprobe.store.steps.step import Step

    origin = comparison.first_origin
    if origin is not None and origin.cause is Cause.COMPILED:
        run = comparison.runs[0 if origin.in_benchmark else -1]
        return write_compiled_reproducer(folder, Step(run.workers[origin.rank].steps[origin.step]), origin.call)
    if origin is None or origin.in_benchmark or origin.tensors is None or "elements" not in origin.evidence:
        return False
    if len(comparison.runs) != 2 or any(origin.rank not in run.workers for run in comparison.runs):
        return False
    bench, target = (Step(run.workers[origin.rank].steps[origin.step]) for run in comparison.runs)
    return write_reproducer(folder, bench, target, origin.call, origin.tensors)
