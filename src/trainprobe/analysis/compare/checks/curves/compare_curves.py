"""Two monitored runs: the step and the layer at which their curves diverge."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.steps import check_shared, find_offset, offset_words
from trainprobe.analysis.compare.checks.curves.divergence import (
    NOT_FINITE,
    Gaps,
    Parting,
    find_parting,
    gaps_between,
    shifts_at,
)
from trainprobe.analysis.compare.checks.curves.resumes import Resume, timeline_of
from trainprobe.analysis.compare.coverage import judge_endings
from trainprobe.analysis.compare.options import Options, Row
from trainprobe.analysis.compare.origins import Cause
from trainprobe.analysis.compare.readers.metrics import Curves
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.common.module_paths import owner_of
from trainprobe.common.spans import shifted
from trainprobe.findings import Finding, strict_json
from trainprobe.store.folder import Folder
from trainprobe.store.run.ending import read_endings
from trainprobe.store.run.metrics import find_attempts
from trainprobe.store.run.reader import unhooked_findings
from trainprobe.store.run.schema import Phase

COLUMNS = ("step", "metric", "name", "bench", "target", "ratio")
_WHAT = {
    "lr": "the learning rate",
    "loss": "the loss",
    "weight.norm": "the norm of {name}",
    "activation.rms": "the output of {name}",
    "activation_gradient.rms": "the gradient that reaches {name}",
    "gradient.norm": "the gradient of {name}",
    "update.ratio": "the update of {name}",
}
_ADVICE = {
    "lr": "Compare the two schedules.",
    "batch": "Check the order of the data, and how each run resumes it.",
    "update.ratio": "Compare the two optimizers' settings and groups.",
}


@dataclasses.dataclass
class CurveComparison(Comparison):
    """Curves name a layer and no call, so the origin is taken from the finding, and the JSON has fewer keys."""

    shift: float = math.nan  # the logarithm of the factor at the origin
    curves: dict[str, Gaps] = dataclasses.field(default_factory=dict, repr=False)  # the whole job's, by metric
    commands: tuple[list[str] | None, ...] = (None, None)  # that started the two jobs, where they are known

    @property
    def findings(self) -> list[Finding]:
        return [*self.faults, *self.doubts, *self.remarks]

    @property
    def origin(self) -> dict[str, Any] | None:
        if not self.faults:
            return None
        place = {key: getattr(self.faults[0], key) for key in ("step", "rank", "module", "op", "file", "line")}
        error = abs(math.expm1(self.shift))
        return {"phase": self.faults[0].evidence["phase"], **place, "error": error, "inherited": None}

    @functools.cached_property
    def gaps(self) -> dict[str, dict[str, Any]]:
        return {metric: gaps.summary() for metric, gaps in self.curves.items()}

    def to_json(self) -> dict[str, Any]:
        whole = super().to_json()
        kept = {key: whole[key] for key in ("verdict", "origin", "findings", "compared")}
        return {key: strict_json(value) for key, value in (kept | {"gaps": self.gaps}).items()}


def compare_curves(bench_run: Folder, target_run: Folder, options: Options) -> Comparison:
    """Compare the folders of two monitored runs. Only the part of each gap that is above the tolerance is judged."""
    bench, target = Curves(bench_run), Curves(target_run)
    if (offset := options.offset) is None:
        offset = find_offset(timeline_of(bench), timeline_of(target)).steps
    else:
        check_shared(offset, bench.steps, target.steps)
    bench.renumber(offset)
    bench.skipped = {step for step in bench.skipped if step >= 0}
    target.skipped = {step for step in target.skipped if step >= -offset}
    found, steps = gaps_between(bench, target), sorted({*bench.steps} & {*target.steps})
    layers = found.get("activation.rms")
    compared = {"kind": "curves", "steps": len(steps), "layers": len(layers.names) if layers else 0, "offset": offset}
    comparison = CurveComparison(compared, curves={m: found[m] for m in ("loss", "grad_norm", "lr") if m in found})
    if found.keys() & {"loss", "grad_norm"}:
        # Of each job's first attempt, whose curves are compared.
        endings = (read_endings(run, find_attempts(run)).get(0) for run in (bench_run, target_run))
        comparison.doubts, stops = judge_endings(zip(RUN_NAMES, endings, strict=True), "monitor")
        for name, run in zip(RUN_NAMES, (bench_run, target_run), strict=True):
            comparison.doubts += unhooked_findings(name, find_attempts(run).get(0, {}).values())
        _judge(comparison, found, bench, target, options.tolerance, Resume(bench, target) if offset else None)
        comparison.remarks += stops
    elif offset:
        message = f"{offset_words(offset)}, so the runs share no step"
        advice = "Let the job that saves the checkpoint go on for some steps after it."
        comparison.doubts.append(Finding("warning", Cause.RESUMED.value, message, advice))
    else:
        message, advice = "the runs share no step with a loss or a gradient", "Monitor both from their first step."
        comparison.doubts.append(Finding("error", "nothing-compared", message, advice))
    options.give_rows(rows_of(found, comparison.faults[0].evidence if comparison.faults else {}))
    return comparison


def _judge(
    comparison: CurveComparison,
    found: dict[str, Gaps],
    bench: Curves,
    target: Curves,
    tolerance: float,
    resume: Resume | None,
) -> None:
    weights = found.get("weight.norm")
    starts_alike = weights is not None and bool(np.mean(np.abs(weights.logs[0]) > th.SAME_POINT) < th.OTHER_START)
    starts_alike |= resume is not None and resume.has_same_weights
    comparison.remarks += _notes(bench, target, starts_alike=starts_alike, has_layers=weights is not None)
    for finding in resume.findings() if resume is not None else ():
        (comparison.faults if finding.severity == "error" else comparison.doubts).append(finding)
    allowed = math.log1p(tolerance)
    excess = {
        metric: dataclasses.replace(g, logs=g.logs - g.logs.clip(-allowed, allowed)) for metric, g in found.items()
    }
    if parting := find_parting(excess, sorted(bench.skipped ^ target.skipped), starts_alike=starts_alike):
        culprit = blame(found, parting, bench, target)
        rank, offset = bench.ranks[0] if len(target.ranks) == 1 else None, comparison.compared["offset"]
        # What a resume has not restored explains all that comes after it.
        if all(parting.step < (fault.step or 0) - th.LASTING_STEPS for fault in comparison.faults):
            comparison.faults.insert(0, _finding(parting, culprit, rank, offset))
            comparison.shift = culprit.shift


def rows_of(found: dict[str, Gaps], evidence: dict[str, Any]) -> Iterator[Row]:
    """The job's curves, and that of the layer to blame."""
    for metric, gaps in found.items():
        for column, name in enumerate(gaps.names):
            if "." not in metric or (metric, name) == (evidence.get("metric"), evidence.get("name")):
                columns = gaps.bench[:, column], gaps.target[:, column], np.exp(gaps.logs[:, column])
                for step, *values in zip(gaps.steps.tolist(), *(own.tolist() for own in columns), strict=True):
                    yield [step, metric, name, *values]


def _finding(parting: Parting, culprit: Blame, rank: int | None, offset: int) -> Finding:
    if culprit.metric == "batch":
        cause = "the batches are no longer the same"
    else:
        named = f"module `{culprit.name}`" if culprit.metric.startswith("activation") else f"`{culprit.name}`"
        what = _WHAT[culprit.metric].format(
            name="most weights" if culprit.name is None else named if culprit.name else "the model"
        )
        factor = f"{math.exp(culprit.shift):.3g} times the benchmark's"
        cause = f"{what} is {'finite in only one run' if culprit.shift > NOT_FINITE / 2 else factor}"
    first = max(0, parting.step - 1)
    there = f"{first}-{first + 2}"
    jobs = f"the benchmark with --steps {shifted(there, offset)} and the target" if offset else "both jobs"
    advice = _ADVICE.get(
        culprit.metric, f"Record {jobs} with --steps {there}; `trainprobe compare` then names the call."
    )
    evidence = {
        "phase": culprit.phase,
        "metric": culprit.metric,
        "name": culprit.name,
        "sudden": parting.is_sudden,
        "factor": math.exp(culprit.shift),
    }
    message = f"the curves {parting.describe()}: {cause}"
    return Finding("error", "curves-part", message, advice, rank, parting.step, culprit.module, evidence=evidence)


def _notes(bench: Curves, target: Curves, *, starts_alike: bool, has_layers: bool) -> Iterator[Finding]:
    if bench.steps[-1] != target.steps[-1]:
        message = f"the benchmark ends at step {bench.steps[-1]}, and the target at step {target.steps[-1]}"
        yield Finding("warning", "lengths-differ", message, "The later steps were not compared.")
    if skips := sorted(bench.skipped ^ target.skipped):
        message = f"{len(skips)} updates were skipped by only one run's loss scaler, the first in step {skips[0]}"
        yield Finding("info", "update-skipped", message, "A jump directly after a skipped update is ignored.")
    samples = bench.points["weight.norm"], target.points["weight.norm"]
    if all(samples) and samples[0].keys().isdisjoint(samples[1]):
        message = "the runs sample their layers in different steps, so only losses and gradients are compared"
        yield Finding("warning", "samples-differ", message, "Choose an --interval that divides the step of the resume.")
    elif not has_layers:
        yield Finding("warning", "names-differ", "no weight has the same name in both runs, so no layer is compared")
    elif not starts_alike:
        message = "the runs start from different weights, so only large differences are significant"
        yield Finding("warning", "start-differs", message, "Give both the same seed or checkpoint.")


@dataclasses.dataclass(frozen=True)
class Blame:
    phase: str
    metric: str
    name: str | None = None  # of a layer or a weight
    shift: float = 0.0  # the logarithm of the factor

    @property
    def module(self) -> str | None:
        is_weight = self.metric in ("gradient.norm", "weight.norm", "update.ratio")
        return owner_of(self.name) if is_weight and self.name is not None else self.name


def _shifts(found: dict[str, Gaps], metric: str, parting: Parting) -> dict[str, float]:
    """Those that stand out of their noise."""
    gaps = found.get(metric)
    if gaps is None or (row := gaps.row_at(parting.step)) == len(gaps.steps):
        return {}
    smallest = th.LEAST_GAP.get(metric, th.LEAST_GRADIENT_GAP)
    if parting.is_sudden:
        shifts, noise = shifts_at(gaps, metric, row, points=3 if metric == "gradient.norm" else 1)
        least = np.maximum(th.OVER_NOISE * noise, smallest / 4)
    else:  # what has built up by the next point, and stays on its side
        points = gaps.logs[row : row + 3]
        is_steady = np.abs(np.sign(points).sum(axis=0)) == len(points)
        shifts, least = np.median(points, axis=0), np.where(is_steady, smallest, np.inf)
    return {name: float(shift) for name, shift, own in zip(gaps.names, shifts, least, strict=True) if abs(shift) > own}


def _largest(shifts: dict[str, float]) -> float:
    return max(map(abs, shifts.values()), default=0.0)


def _leading(shifts: dict[str, float]) -> list[str]:
    least = th.LEADING_SHARE * _largest(shifts)
    return [name for name, shift in shifts.items() if abs(shift) >= least]


def _batches_part(bench: Curves, target: Curves, step: int) -> bool:
    steps = sorted(bench.batches.keys() & target.batches.keys()) if bench.ranks == target.ranks else []
    before, after = [s for s in steps if s < step][-1:], [s for s in steps if s >= step][:1]
    return [bench.batches[s] == target.batches[s] for s in (*before, *after)] == [True, False]


def blame(found: dict[str, Gaps], parting: Parting, bench: Curves, target: Curves) -> Blame:
    culprit = _culprit(found, parting, bench, target)
    gaps = found.get(culprit.metric)
    if gaps is None or not parting.is_sudden or culprit.metric in ("lr", "update.ratio"):
        return culprit
    # The gaps are taken above a floor, which is right for finding one and makes its factor a little too small.
    column, row = gaps.names.index(culprit.name or ""), min(gaps.row_at(parting.step), len(gaps.steps) - 1)
    with np.errstate(all="ignore"):
        logs = np.log(np.abs(gaps.target[: row + 1, column] / gaps.bench[: row + 1, column]))[-6:]
        shift = float(logs[-1] - (np.median(logs[:-1]) if row else 0.0))
    return dataclasses.replace(culprit, shift=shift) if abs(shift - culprit.shift) < abs(culprit.shift) / 4 else culprit


def _scales_all_gradients(found: dict[str, Gaps], parting: Parting, gradients: dict[str, float]) -> bool:
    """A factor on the loss is in each gradient too."""
    shift = _shifts(found, "loss", parting).get("", 0.0)
    return bool(gradients) and abs(float(np.median(list(gradients.values()))) - shift) < abs(shift) / 5


def _culprit(found: dict[str, Gaps], parting: Parting, bench: Curves, target: Curves) -> Blame:
    if parting.metric == "lr":
        logs = found["lr"].logs[found["lr"].row_at(parting.step)]
        return Blame(Phase.OPTIMIZER, "lr", None, float(logs[np.abs(logs).argmax()]))
    if _batches_part(bench, target, parting.step):
        return Blame(Phase.INPUT, "batch")
    weights, activations, updates, gradients = (
        _shifts(found, metric, parting) for metric in ("weight.norm", "activation.rms", "update.ratio", "gradient.norm")
    )
    # An update follows its gradient, so only what exceeds that is the optimizer's doing.
    own_updates = {name: shift for name, shift in updates.items() if abs(shift) > 2 * abs(gradients.get(name, 0))}
    others = max(th.LEAST_GAP["update.ratio"], 2 * _largest(activations), _largest(gradients), _largest(weights))
    if _largest(own_updates) > others:
        name = max(own_updates, key=lambda name: abs(own_updates[name]))
        is_everywhere = len(_leading(own_updates)) > len(found["update.ratio"].names) / 2
        return Blame(Phase.OPTIMIZER, "update.ratio", None if is_everywhere else name, own_updates[name])
    if _largest(weights) > th.WEIGHT_SHARE * max(_largest(activations), 0.5 * _largest(gradients)):
        name = max(weights, key=lambda name: abs(weights[name]))
        return Blame(Phase.WEIGHT, "weight.norm", name, weights[name])
    if activations and (
        _largest(activations) > th.ACTIVATION_SHARE * _largest(gradients) or _loss_moved(found, parting)
    ):
        name = _leading(activations)[0]
        return Blame(Phase.FORWARD, "activation.rms", name, activations[name])
    if gradients and not (_loss_moved(found, parting) or _scales_all_gradients(found, parting, gradients)):
        name = bench.order.of_weights(_leading(gradients))[-1]
        return Blame(Phase.BACKWARD, "gradient.norm", name, gradients[name])
    if parting.metric == "activation_gradient.rms" and not gradients:  # it reaches no weight that is trained
        shifts = _shifts(found, parting.metric, parting)
        if shifts:
            name = _leading(shifts)[0]
            return Blame(Phase.BACKWARD, parting.metric, name, shifts[name])
    loss = found.get("loss")
    row = min(loss.row_at(parting.step), len(loss.steps) - 1) if loss is not None else 0
    return Blame(Phase.FORWARD, "loss", None, float(loss.logs[row, 0]) if loss is not None else 0.0)


def _loss_moved(found: dict[str, Gaps], parting: Parting) -> bool:
    """A fault of the backward pass leaves the loss of its first step as it was."""
    loss = found.get("loss")
    if loss is None or not parting.is_sudden or not 0 < (row := loss.row_at(parting.step)) < len(loss.steps):
        return False
    shift, noise = shifts_at(loss, "loss", row, points=1)
    return bool(abs(shift[0]) > max(th.SAME_POINT, th.SUDDEN * noise[0]))
