"""Judging an optimizer by its update of each parameter, on the sampled elements."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.checks.calls.given_tensors import judge_state
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.weights import UpdateCheck, samples_of_update, weigh
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.step import parse_arguments

_EARLY_EPSILON = "mindspore.nn.Adam"  # adds epsilon before the bias correction, where the others add it after


def judge_update(pair: StepPair, regions: Regions, t: int) -> None:
    bench, target, b = pair.bench, pair.target, pair.target.partner[t]
    bench.accounted[b] = target.accounted[t] = True
    weight, gradient = pair.inputs(t)[:2]
    for link in (weight, gradient):
        regions.settle(link, t, final=True)
    rounding = pair.precision.allowed(bench.dtypes([weight.bench]), target.dtypes([weight.target]))
    name, update_check = target.calls.output_names[t][0], _weigh(bench, b, target, t, rounding)
    if update_check is None:
        pair.tally.weights.written(name)
        return
    pair.tally.weights.updated(name, update_check.bound)
    if pair.observe is not None:
        link = Link(name, bench.calls.outputs[b][0], target.calls.outputs[t][0])
        norm = bench.tensors.norm[link.bench]
        pair.observe(t, link, Distance(update_check.error * norm, update_check.error), update_check.expected * norm)
    # Each release of an optimizer adds settings, and a schedule may follow the loss.
    differences = [
        difference
        for difference in arguments.differences(bench.calls.args[b], target.calls.args[t])
        if difference.is_given_in_both
        and not (difference.name == "lr" and difference.gap <= th.ESCAPE_GAIN * pair.tally.escaped)
    ]
    is_clear = not pair.disturbed or (
        update_check.error > th.CLEAR_UPDATE > th.CLEAR_UPDATE_MARGIN * update_check.expected and not pair.tally.parted
    )
    if (state := judge_state(pair, t)) is not None:
        pair.report(state)
        pair.tally.parted = True
    elif any(difference.changes_formula for difference in differences) or (update_check.is_wrong and is_clear):
        origin = Origin.at(Cause.ARGUMENT if differences else Cause.UPDATE, target, t, *map(str, differences))
        if bench.calls.op[b] != target.calls.op[t]:
            origin.details.append(f"the benchmark uses {bench.calls.op[b]}")
        origin.tensor, origin.error, origin.expected = name, update_check.error, update_check.expected
        origin.is_constant = any(difference.name != "lr" for difference in differences) or not pair.number
        origin.inherited = bench.relative_error([gradient.bench])
        pair.report(origin)


def _weigh(bench: Side, b: int, target: Side, t: int, weight_unit: float) -> UpdateCheck | None:
    weight, gradient = bench.calls.inputs[b][:2]
    result, other_result = bench.calls.outputs[b][0], target.calls.outputs[t][0]
    if bench.tensors.size[result] != target.tensors.size[other_result] or math.inf in map(
        bench.error, (weight, gradient)
    ):
        return None
    if _non_finite(target, other_result) > _non_finite(bench, result):
        return UpdateCheck(math.inf, 0.0, True, math.inf)
    return weigh(bench, b, samples_of_update(target.step, t), weight_unit, leeway=_leeway(bench, b, target, t))


def _leeway(bench: Side, b: int, target: Side, t: int) -> float | NDArray[np.float64]:
    """What two healthy updates may differ by, relatively, beyond what their samples show."""
    calls = (bench, b), (target, t)
    if any(side.tensors.role[side.calls.inputs[call][1]] is Role.UNREAD for side, call in calls):
        # In a graph the gradient is unseen. A vector's may be pure noise, as an attention key's bias is.
        is_matrix = len(bench.tensors.shape[bench.calls.inputs[b][0]]) > 1
        return max(th.UNSEEN_GRADIENT, th.UNSEEN_GRADIENT_UNITS * bench.precision.working) if is_matrix else 2.0
    if sum(side.calls.op[call] == _EARLY_EPSILON for side, call in calls) != 1:
        return 0.0
    settings, samples = parse_arguments(bench.calls.args[b]), samples_of_update(bench.step, b)
    match settings.get("eps"), settings.get("betas"):
        case float(eps), [_, float(beta)] if eps > 0 and "gradient" in samples:
            variance = beta * samples.get("exp_avg_sq", 0.0) + (1 - beta) * samples["gradient"] ** 2
            return np.asarray(eps / (np.sqrt(np.abs(variance)) + eps) / 2)
    return 0.0


def _non_finite(side: Side, tensor: int) -> float:
    return float(side.tensors.nans[tensor] + side.tensors.infs[tensor])
