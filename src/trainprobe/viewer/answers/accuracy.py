"""What the recorded steps give: a comparison, a trace of NaN, and the pre-check's report."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from trainprobe.analysis.compare.checks.resumes import offset_between
from trainprobe.analysis.compare.checks.sharded.boundaries import Side
from trainprobe.analysis.compare.engine import compare_paths
from trainprobe.analysis.compare.options import COLUMNS, Options, Row
from trainprobe.analysis.compare.readers import subjects
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.analysis.overflow.tracing import trace_run
from trainprobe.analysis.precheck.check import REPORT
from trainprobe.common.pools import local_pool
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.folder import open_folder
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.reader import Run, open_run
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_STEP, _PHASE, _MODULE, _TENSOR, _ERROR = map(COLUMNS.index, ("step", "phase", "module", "tensor", "error"))


@dataclasses.dataclass
class Compared:
    comparison: Comparison | None = None
    # Between two layouts, only modules' boundaries are compared: the largest error by step, phase and module.
    boundaries: dict[tuple[int, str, str], float] = dataclasses.field(default_factory=dict)

    def add_row(self, row: Row) -> None:
        if row[_ERROR] is not None and row[_TENSOR].startswith((Side.OUTPUT.value, Side.INPUT_GRADIENT.value)):
            key = row[_STEP], row[_PHASE], row[_MODULE]
            self.boundaries[key] = max(self.boundaries.get(key, 0.0), row[_ERROR])


def runs(site: Site) -> list[Run]:
    """The steps of a benchmark go by the target's numbers, as in a comparison."""

    def read() -> list[Run]:
        found = [open_run(given.path) for given in site.having(Data.RECORDING)]
        if len(found) == 2 and (offset := offset_between(found[0], found[1], site.offset)).steps and offset.is_shared:
            found[0] = found[0].renumbered(offset.steps)
        return found

    return site.remember("runs", None, read)


def layouts_differ(site: Site) -> bool:
    return site.remember("layouts", None, lambda: len(runs(site)) == 2 and subjects.layouts_differ(*runs(site)))


def compared(site: Site, made: Comparison | None = None) -> Compared:
    """`made` spares the work to a caller that has just done it."""

    def compare() -> Compared:
        if made is not None and not layouts_differ(site):
            return Compared(made)
        found, paths = Compared(), [held.path for held in site.having(Data.RECORDING) or site.having(Data.TENSORS)]
        if len(paths) == 2 or not runs(site) or len(runs(site)[0].workers) > 1:
            on_row = found.add_row if layouts_differ(site) else None
            options = Options(site.tolerance, site.mapping, local_pool, on_row, keeps_marks=True, offset=site.offset)
            found.comparison = compare_paths(paths[0], paths[1] if paths[1:] else None, options)
        return found

    return site.remember("comparison", None, compare)


def differences(site: Site) -> list[Finding]:
    """Monitored runs record a step after an alarm, so theirs may have none in common."""
    comparison = compared(site).comparison
    if comparison is None or (comparison.verdict == "inconclusive" and site.having(Data.METRICS)):
        return []
    return [finding for finding in comparison.findings if "item" not in finding.evidence]


def summary(site: Site) -> dict[str, Any] | None:
    if not (site.having(Data.RECORDING) or site.having(Data.TENSORS)):
        return None
    if (comparison := compared(site).comparison) is None:
        return None
    origin = comparison.first_origin
    return {
        "verdict": comparison.verdict,
        "losses": comparison.losses,
        "since": origin and [origin.step, origin.position],
    }


def recorded(site: Site) -> dict[int, list[int]]:
    """The target's steps, by rank."""
    return {rank: list(worker.steps) for run in runs(site)[-1:] for rank, worker in run.workers.items()}


def overflows(site: Site) -> list[Finding]:
    findings = trace_run(site.path_of(Data.RECORDING), local_pool).findings
    return [finding for finding in findings if finding.code not in ("unseen", "restarted", "rank-missing")]


def precheck_report(site: Site) -> tuple[list[Finding], dict[str, str]]:
    """The findings and each operator's status. It is read, not made: that needs the job's framework and device."""
    folder = open_folder(site.path_of(Data.RECORDING)).child(REPORT)
    if not folder.child("result.json").exists():
        return [], {}
    report = read_json(folder, "result.json")
    try:
        findings = [msgspec.convert(finding, Finding) for finding in report["findings"]]
        return findings, {str(api["op"]): str(api["status"]) for api in report["apis"]}
    except (KeyError, TypeError, ValueError, TrainprobeError) as error:
        raise damaged(folder, "result.json", error) from error


def wrong_operators(site: Site) -> list[Finding]:
    return precheck_report(site)[0]
