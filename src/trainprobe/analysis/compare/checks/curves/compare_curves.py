"""The verdict on two monitored runs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from trainprobe.analysis.compare.checks.curves.blame import Blame, blame
from trainprobe.analysis.compare.checks.curves.divergence import Parting, find_parting
from trainprobe.analysis.compare.checks.curves.gaps import NOT_FINITE, Curves, Gaps, gaps_between
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, strict_json
from trainprobe.store.folder import Folder
from trainprobe.store.run.ending import read_endings
from trainprobe.store.run.metrics import find_attempts

COLUMNS = ("step", "metric", "name", "bench", "target", "ratio")
_WHAT = {
    "lr": "the learning rate",
    "loss": "the loss",
    "weight.norm": "the norm of {name}",
    "activation.rms": "the output of {name}",
    "gradient.norm": "the gradient of {name}",
    "update.ratio": "the update of {name}",
}
_ADVICE = {
    "lr": "Compare the two schedules.",
    "batch": "Check the order of the data, and how each run resumes it.",
    "update.ratio": "Compare the two optimizers' settings and groups.",
}


@dataclasses.dataclass
class CurveComparison:
    """`verdict`, `origin`, `findings` and `to_json()` are what `trainprobe compare --json` prints."""

    verdict: Literal["match", "diverged", "inconclusive"]
    origin: dict[str, Any] | None
    findings: list[Finding]
    compared: dict[str, Any]
    gaps: dict[str, Gaps] = dataclasses.field(repr=False)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {
            "verdict": self.verdict,
            "origin": strict_json(self.origin),
            "findings": findings,
            "compared": self.compared,
        }

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """The job's curves, and that of the layer to blame."""
        evidence = self.findings[0].evidence if self.origin else {}
        for metric, gaps in self.gaps.items():
            for column, name in enumerate(gaps.names):
                if "." not in metric or (metric, name) == (evidence.get("metric"), evidence.get("name")):
                    columns = gaps.bench[:, column], gaps.target[:, column], np.exp(gaps.logs[:, column])
                    for step, *values in zip(gaps.steps.tolist(), *(own.tolist() for own in columns), strict=True):
                        yield step, metric, name, *values


def compare_curves(bench_run: Folder, target_run: Folder, tolerance: float = 0.0) -> CurveComparison:
    """Only the part of each relative gap that is above `tolerance` is judged."""
    if not 0 <= tolerance < math.inf:
        raise TrainprobeError(f"tolerance {tolerance} is not a relative error; give one such as 1e-4")
    bench, target = Curves(bench_run), Curves(target_run)
    found, steps = gaps_between(bench, target), sorted({*bench.steps} & {*target.steps})
    layers = found.get("activation.rms")
    compared = {"kind": "curves", "steps": len(steps), "layers": len(layers.names) if layers else 0}
    if not found.keys() & {"loss", "grad_norm"}:
        message, advice = "the runs share no step with a loss or a gradient", "Monitor both from their first step."
        return CurveComparison(
            "inconclusive", None, [Finding("error", "nothing-compared", message, advice)], compared, found
        )
    weights = found.get("weight.norm")
    starts_alike = weights is not None and bool(np.mean(np.abs(weights.logs[0]) > 1e-4) < 0.2)
    notes = list(_notes(bench, target, starts_alike=starts_alike, has_layers=weights is not None))
    failures, stops = _endings(bench_run, target_run)
    notes = [*failures, *notes, *stops]
    allowed = math.log1p(tolerance)
    excess = {
        metric: dataclasses.replace(g, logs=g.logs - g.logs.clip(-allowed, allowed)) for metric, g in found.items()
    }
    if (parting := find_parting(excess, sorted(bench.skipped ^ target.skipped), starts_alike=starts_alike)) is None:
        return CurveComparison("inconclusive" if failures else "match", None, notes, compared, found)
    culprit = blame(found, parting, bench, target)
    finding = _finding(parting, culprit, bench.ranks[0] if len(target.ranks) == 1 else None)
    origin = {
        "phase": culprit.phase,
        **{key: getattr(finding, key) for key in ("step", "rank", "module", "op", "file", "line")},
    }
    origin |= {"error": abs(math.expm1(culprit.shift)), "inherited": None}
    return CurveComparison("diverged", origin, [finding, *notes], compared, found)


def _endings(*runs: Folder) -> tuple[list[Finding], list[Finding]]:
    """Of each job's first attempt, whose curves are compared: the findings that forbid `match`, and the others."""
    failures, stops = [], []
    for name, run in zip(("the benchmark", "the target"), runs, strict=True):
        ending = read_endings(run, find_attempts(run)).get(0)
        if ending is not None and ending.how == "failed":
            failures.append(ending.finding("warning", name, "See the job's log. Fix that, and monitor it again."))
        elif ending is not None and ending.how != "finished":
            stops.append(ending.finding("warning", name, "Only the steps that it reached were compared."))
    return failures, stops


def _finding(parting: Parting, culprit: Blame, rank: int | None) -> Finding:
    if culprit.metric == "batch":
        cause = "the batches are no longer the same"
    else:
        named = f"module `{culprit.name}`" if culprit.metric == "activation.rms" else f"`{culprit.name}`"
        what = _WHAT[culprit.metric].format(
            name="most weights" if culprit.name is None else named if culprit.name else "the model"
        )
        size = (
            "finite in only one run"
            if culprit.shift > NOT_FINITE / 2
            else f"{math.exp(culprit.shift):.3g} times the benchmark's"
        )
        cause = f"{what} is {size}"
    when = (
        f"diverge at step {parting.step}" if parting.is_sudden else f"diverge gradually from about step {parting.step}"
    )
    first = max(0, parting.step - 1)
    advice = _ADVICE.get(
        culprit.metric, f"Record both jobs with --steps {first}-{first + 2}; `trainprobe compare` then names the call."
    )
    evidence = {
        "phase": culprit.phase,
        "metric": culprit.metric,
        "name": culprit.name,
        "sudden": parting.is_sudden,
        "factor": math.exp(culprit.shift),
    }
    message = f"the curves {when}: {cause}"
    return Finding("error", "curves-part", message, advice, rank, parting.step, culprit.module, evidence=evidence)


def _notes(bench: Curves, target: Curves, *, starts_alike: bool, has_layers: bool) -> Iterator[Finding]:
    if bench.steps[-1] != target.steps[-1]:
        message = f"the benchmark ends at step {bench.steps[-1]}, and the target at step {target.steps[-1]}"
        yield Finding("warning", "lengths-differ", message, "The later steps were not compared.")
    if skips := sorted(bench.skipped ^ target.skipped):
        message = f"{len(skips)} updates were skipped by only one run's loss scaler, the first in step {skips[0]}"
        yield Finding("info", "update-skipped", message, "A jump directly after a skipped update is ignored.")
    if not has_layers:
        yield Finding("warning", "names-differ", "no weight has the same name in both runs, so no layer is compared")
    elif not starts_alike:
        message = "the runs start from different weights, so only large differences are significant"
        yield Finding("warning", "start-differs", message, "Give both the same seed or checkpoint.")
