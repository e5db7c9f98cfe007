"""The one way into a comparison: tell what was given, run the check for it, and judge the coverage."""

from __future__ import annotations

import os
from collections.abc import Sequence

from trainprobe.analysis.compare.checks import tensors
from trainprobe.analysis.compare.checks.calls.compare_runs import compare_runs
from trainprobe.analysis.compare.checks.curves import compare_curves as curves
from trainprobe.analysis.compare.checks.curves.divergence import later_divergence
from trainprobe.analysis.compare.checks.dumps.compare_dumps import compare_dumps
from trainprobe.analysis.compare.checks.replicas import compare_replicas
from trainprobe.analysis.compare.checks.sharded.compare_layouts import compare_layouts
from trainprobe.analysis.compare.coverage import judge_whole_job
from trainprobe.analysis.compare.options import COLUMNS, Options
from trainprobe.analysis.compare.readers.subjects import Location, Subject, layouts_differ, monitored_pair, subject_of
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.analysis.config.compare_configs import configuration_findings
from trainprobe.analysis.pooled import open_for_pool
from trainprobe.errors import TrainprobeError


def compare(bench: Location, target: Location | None, options: Options) -> Comparison:
    """As `compare_paths`, but monitored runs are compared by their curves, and recorded ones by their settings too."""
    if runs := monitored_pair(bench, target, has_mapping=options.mapping is not None):
        return curves.compare_curves(*runs, options)
    comparison = compare_paths(bench, target, options)
    if len(comparison.runs) == 2:
        comparison.remarks += configuration_findings(*comparison.runs)
    return comparison


def compare_paths(bench: Location, target: Location | None, options: Options) -> Comparison:
    """Compare the tensors of two recorded runs, two dumps or two checkpoints.

    Args:
        bench: The one that is known to be right.
        target: The one to check. With None, the ranks of `bench` are checked against each other.
        options: The tolerance, the mapping of names, where the work is done, and what is kept of it.
    """
    if (subject := subject_of(bench, target)) is not Subject.RUN:
        if target is None:
            raise TrainprobeError(f"{bench} is {subject.value}, and only a run can be checked alone; name a second one")
        check = compare_dumps if subject is Subject.DUMP else tensors.compare_checkpoints
        return check(os.path.expanduser(bench), os.path.expanduser(target), options)
    ours = open_for_pool(bench, options.executor)
    if target is None:
        comparison = compare_replicas(ours, options)
    else:
        theirs = open_for_pool(target, options.executor)
        comparison = (compare_layouts if layouts_differ(ours, theirs) else compare_runs)(ours, theirs, options)
    judge_whole_job(comparison, later_divergence)
    return comparison


def table_of(bench: Location, target: Location | None) -> tuple[str, Sequence[str]]:
    """The name and the columns of the rows that `compare` gives for `bench` and `target`."""
    if monitored_pair(bench, target, has_mapping=False):
        return "curves", curves.COLUMNS
    return ("tensors", tensors.COLUMNS) if subject_of(bench, target) is Subject.CHECKPOINT else ("calls", COLUMNS)
