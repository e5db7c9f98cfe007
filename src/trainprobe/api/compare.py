"""trainprobe.compare"""

from __future__ import annotations

import os

from trainprobe.accuracy.mapping import Mapping, read_mapping
from trainprobe.accuracy.result import Comparison
from trainprobe.accuracy.subjects import Location, compare_paths
from trainprobe.configcheck.beside_runs import configuration_findings
from trainprobe.findings import worst_first


def compare(
    bench: Location,
    target: Location | None = None,
    *,
    tolerance: float = 5e-7,
    mapping: Location | Mapping | None = None,
) -> Comparison:
    """Compare two runs, dumps or checkpoints, or with no `target` the ranks of one run. `mapping` is a mapping file.

    The result has `verdict`, `origin`, `findings` and `to_json()`.
    """
    names = read_mapping(mapping) if isinstance(mapping, str | os.PathLike) else mapping
    return with_configuration(compare_paths(bench, target, tolerance=tolerance, mapping=names))


def with_configuration(comparison: Comparison) -> Comparison:
    if len(comparison.runs) == 2:
        comparison.findings = worst_first([*comparison.findings, *configuration_findings(*comparison.runs)])
    return comparison
