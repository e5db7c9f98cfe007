"""The one way into a comparison: tell what was given, run the check for it, and judge the coverage."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from trainprobe.analysis.compare import table
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks import tensors
from trainprobe.analysis.compare.checks.calls.compare_runs import compare_runs
from trainprobe.analysis.compare.checks.curves import compare_curves as curves
from trainprobe.analysis.compare.checks.curves.later_losses import later_divergence
from trainprobe.analysis.compare.checks.dumps.compare_dumps import compare_dumps
from trainprobe.analysis.compare.checks.replicas.compare_replicas import compare_replicas
from trainprobe.analysis.compare.checks.sharded.compare_layouts import compare_layouts
from trainprobe.analysis.compare.coverage import judge_whole_job
from trainprobe.analysis.compare.readers.runs import layouts_differ
from trainprobe.analysis.compare.readers.subjects import Location, Subject, monitored_pair, subject_of
from trainprobe.analysis.compare.table import OnRow
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.analysis.config.beside_runs import configuration_findings
from trainprobe.analysis.pooled import open_for_pool
from trainprobe.common.pools import OpenPool, no_pool
from trainprobe.errors import TrainprobeError


def compare(
    bench: Location,
    target: Location | None,
    *,
    tolerance: float = th.DEFAULT_TOLERANCE,
    mapping: Mapping | None = None,
    executor: OpenPool | None = None,
    on_row: OnRow = None,
    keeps_marks: bool = False,
) -> Comparison:
    """As `compare_paths`, but monitored runs are compared by their curves, and recorded ones get their settings too."""
    if runs := monitored_pair(bench, target, has_mapping=mapping is not None):
        _check_tolerance(tolerance)
        return curves.compare_curves(*runs, tolerance, on_row)
    comparison = compare_paths(
        bench, target, tolerance=tolerance, mapping=mapping, executor=executor, on_row=on_row, keeps_marks=keeps_marks
    )
    if len(comparison.runs) == 2:
        comparison.remarks += configuration_findings(*comparison.runs)
    return comparison


def compare_paths(
    bench: Location,
    target: Location | None,
    *,
    tolerance: float = th.DEFAULT_TOLERANCE,
    mapping: Mapping | None = None,
    executor: OpenPool | None = None,
    on_row: OnRow = None,
    keeps_marks: bool = False,
) -> Comparison:
    """Compare the tensors of two recorded runs, two dumps or two checkpoints.

    Args:
        bench: The one that is known to be right.
        target: The one to check. With None, the ranks of `bench` are checked against each other.
        tolerance: A relative error up to this is never a fault.
        mapping: Pairs of names that the user has stated. The rest is inferred.
        executor: Opens the pool in which ranks are read. With None, they are read in this process.
        on_row: Is given each row of the table that `table_of` describes.
        keeps_marks: Whether to fill the result's `marks`.
    """
    subject, open_pool = subject_of(bench, target), executor or no_pool
    if target is None and subject is not Subject.RUN:
        raise TrainprobeError(f"{bench} is {subject.value}, and only a run can be checked alone; name a second one")
    _check_tolerance(tolerance)
    if target is None:
        comparison = compare_replicas(open_for_pool(bench, executor), tolerance, open_pool)
    elif subject is Subject.RUN:
        runs = open_for_pool(bench, executor), open_for_pool(target, executor)
        if layouts_differ(*runs):
            comparison = compare_layouts(*runs, tolerance, mapping or Mapping(), open_pool, on_row)
        else:
            comparison = compare_runs(*runs, tolerance, mapping, open_pool, on_row, keeps_marks=keeps_marks)
    else:
        paths = os.path.expanduser(bench), os.path.expanduser(target)
        if subject is Subject.DUMP:
            return compare_dumps(*paths, tolerance, mapping, open_pool, on_row)
        return tensors.compare_checkpoints(*paths, tolerance, mapping, on_row)
    judge_whole_job(comparison, later_divergence)
    return comparison


def table_of(bench: Location, target: Location | None) -> tuple[str, Sequence[str]]:
    """The name and the columns of the rows that `compare` gives for these paths."""
    if monitored_pair(bench, target, has_mapping=False):
        return "curves", curves.COLUMNS
    return ("tensors", tensors.COLUMNS) if subject_of(bench, target) is Subject.CHECKPOINT else ("calls", table.COLUMNS)


def _check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < math.inf:
        raise TrainprobeError(f"tolerance {tolerance} is not a relative error; give one such as 1e-4")
