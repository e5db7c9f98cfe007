"""The pre-check of a run: plan here, judge in a clean process, write the report."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator

from trainprobe.analysis.precheck import reproducers
from trainprobe.analysis.precheck.cases import Case, Planner
from trainprobe.analysis.precheck.checker import Checker, Options
from trainprobe.analysis.precheck.judge import Verdict
from trainprobe.analysis.precheck.result import COLUMNS, Precheck
from trainprobe.common.progress import tracked
from trainprobe.common.spans import Spans, covers
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.replay.calls import Unchecked
from trainprobe.replay.process import Process
from trainprobe.replay.references import Sources
from trainprobe.report.tables import staged_report
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged
from trainprobe.store.run.reader import Run
from trainprobe.store.steps.step import Step

REPORT = schema.PRECHECK  # the folder inside the run, and the table's name


def check_run(
    run: Run,
    *,
    references: Sources,
    report: Folder | None,
    steps: Spans | None = None,
    ranks: Spans | None = None,
    device: str | None = None,
) -> Precheck:
    """Make each distinct call of a run again in higher precision, and judge the device's result.

    Args:
        run: Recorded at the level `api`. Inputs that it does not hold are generated.
        references: The user's own reference functions.
        report: The folder for reproducers. With None, none is written.
        steps: The steps to take calls from, or None for all.
        ranks: The ranks to take calls from, or None for all.
        device: Where to make the calls again, in place of judging the stored results.
    """
    is_online = run.manifest.get("precheck") is True
    needs_device = device is not None or not (is_online or run.manifest.get("tensors"))
    options = Options(framework_of(run), references, device, report.path if report else None, needs_device)
    with clean_process(options) as process:
        result = Precheck()
        cases = plan(run, steps, ranks, result.notes)
        if report is not None:
            _remove_reproducers(report)
        result.checks = [(case, check_case(process, case)) for case in tracked(cases, "calls")]
    return result


@contextlib.contextmanager
def clean_process(options: Options) -> Iterator[Process]:
    process = Process(f"{Checker.__module__}:Checker", options, clean=True)
    try:
        process.start()
        yield process
    finally:
        process.close()


def check_case(process: Process, case: Case) -> Verdict:
    try:
        verdict: Verdict = process.request("check", case)
    except Unchecked as reason:
        return Verdict("skipped", str(reason))
    return verdict


def framework_of(run: Run) -> str:
    framework = str(run.workers[min(run.workers)].describe().get("framework"))
    found = re.fullmatch("[a-z]+", framework) and importlib.util.find_spec(f"trainprobe.replay.{framework}")
    if not found or found.submodule_search_locations is None:
        raise TrainprobeError(
            f"{run.folder.path} is a run of {framework[:40]}, which has no pre-check; upgrade trainprobe"
        )
    return framework


def plan(run: Run, steps: Spans | None, ranks: Spans | None, notes: list[Finding]) -> list[Case]:
    planner = Planner(is_online=run.manifest.get("precheck") is True)
    unseen: set[str] = set()
    levels = set()
    for rank, worker in run.workers.items():
        for number, folder in worker.steps.items():
            if (ranks is None or covers(ranks, rank)) and (steps is None or covers(steps, number)):
                step = Step(folder)
                unseen.update(step.notes)
                levels.add(step.level)
                try:
                    planner.add(step, rank, number)
                except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
                    raise damaged(folder, schema.CALLS, error) from error
    cases, path = planner.cases(), run.folder.path
    if not levels:
        raise TrainprobeError(f"{path} holds none of the chosen --steps and --ranks; choose others")
    if not cases:
        cause = "was recorded with --level module" if "module" in levels else "holds no API call"
        remedy = "check the job online" if "module" in levels else "for compiled code set TORCH_COMPILE_DISABLE=1"
        raise TrainprobeError(f"{path} {cause}; {remedy}")
    notes += [
        Finding("warning", "unseen-calls", f"not checked: {note}")
        for note in sorted(unseen)
        if "collectives" not in note
    ]
    return cases


def _remove_reproducers(report: Folder) -> None:
    """An earlier pre-check's, and nothing else."""
    with contextlib.suppress(OSError):
        parent = report.child(reproducers.FOLDER)
        for folder in map(parent.child, parent.names()):
            with contextlib.suppress(OSError):
                if set(folder.names()) == set(reproducers.FILES):
                    folder.remove()


def write_report(result: Precheck, report: Folder) -> list[str]:
    """Returns the files' paths."""
    with staged_report(report, REPORT, COLUMNS) as table:
        for row in result.rows():
            table.add(row)
        table.add_result(result.findings, result.to_json())
    return [report.child(name).path for name in table.names]
