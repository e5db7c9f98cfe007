"""trainprobe.compare"""

from __future__ import annotations

import os

from trainprobe.analysis.compare.align.mapping import Mapping, read_mapping
from trainprobe.analysis.compare.checks.curves.compare_curves import CurveComparison, compare_curves
from trainprobe.analysis.compare.engine import Location, Subject, compare_paths, subject_of
from trainprobe.analysis.compare.result import Comparison
from trainprobe.analysis.config.beside_runs import configuration_findings
from trainprobe.analysis.monitor.analysis import is_monitored
from trainprobe.errors import TrainprobeError
from trainprobe.findings import worst_first
from trainprobe.store.folder import Folder, open_folder


def compare(
    bench: Location,
    target: Location | None = None,
    *,
    tolerance: float = 5e-7,
    mapping: Location | Mapping | None = None,
) -> Comparison | CurveComparison:
    """Compare two runs, dumps or checkpoints, or with no `target` the ranks of one run. `mapping` is a mapping file.

    The result has `verdict`, `origin`, `findings` and `to_json()`.
    """
    if runs := monitored_pair(bench, target, has_mapping=mapping is not None):
        return compare_curves(*runs, tolerance)
    names = read_mapping(mapping) if isinstance(mapping, str | os.PathLike) else mapping
    return with_configuration(compare_paths(bench, target, tolerance=tolerance, mapping=names))


def monitored_pair(bench: Location, target: Location | None, *, has_mapping: bool) -> tuple[Folder, Folder] | None:
    """A monitored run's few recorded steps can still be compared with a recording, or with each other."""
    if target is None or subject_of(bench, target) is not Subject.RUN:
        return None
    runs = open_folder(bench), open_folder(target)
    if not all(map(is_monitored, runs)):
        return None
    if has_mapping:
        raise TrainprobeError("monitored runs are paired by their layers' names; leave the mapping out")
    return runs


def with_configuration(comparison: Comparison) -> Comparison:
    if len(comparison.runs) == 2:
        comparison.findings = worst_first([*comparison.findings, *configuration_findings(*comparison.runs)])
    return comparison
