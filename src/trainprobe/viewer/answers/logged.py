"""Curves that another program has logged: one job's, or their comparison with another's."""

from __future__ import annotations

from collections.abc import Iterator

from trainprobe.analysis.compare.checks.curves.compare_curves import CurveComparison
from trainprobe.analysis.compare.checks.curves.compare_logged import compare_logged
from trainprobe.analysis.compare.checks.curves.pairing import renumbered
from trainprobe.analysis.compare.readers.logged import Job, read_job
from trainprobe.findings import Finding
from trainprobe.formats.curves.names import METRICS
from trainprobe.formats.curves.scalars import Curve
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def holders(site: Site) -> list[str]:
    """Logged curves can be set against those of a run too."""
    kinds = {Data.CURVES, Data.METRICS, Data.RECORDING, Data.TENSORS, Data.LOGS}
    return [given.path for given in site.inputs if given.data & kinds]


def _jobs(site: Site) -> list[Job]:
    return site.remember("jobs", None, lambda: list(map(read_job, holders(site))))


def compared(site: Site) -> CurveComparison | None:
    def compare() -> CurveComparison | None:
        return compare_logged(jobs[0], jobs[1], site.options()) if len(jobs := _jobs(site)) == 2 else None

    return site.remember("logged", None, compare)


def differences(site: Site) -> list[Finding]:
    return found.findings if (found := compared(site)) else []


def curves(site: Site) -> Iterator[tuple[str, str, Curve]]:
    """The metric, the side, and all that was logged, in the target's steps."""
    offset = found.compared["offset"] if (found := compared(site)) else 0
    for metric in METRICS:
        for side, job in zip(("bench", "target")[-len(_jobs(site)) :], _jobs(site), strict=True):
            if (curve := job.logged.curves.get(metric)) is not None:
                yield metric, side, renumbered(curve, offset * (side == "bench"))
