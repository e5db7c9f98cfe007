"""Judging what follows the gradients: the optimizer's update of each parameter, and moving averages of the weights.

An update is judged on the sampled elements. No loss depends on a moving average, yet it is often what the job saves.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.given_tensors import judge_state
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.weights import UpdateCheck, samples_of_update, weigh
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import parse_arguments

_EARLY_EPSILON = "mindspore.nn.Adam"  # adds epsilon before the bias correction, where the others add it after
Mixture = dict[int, float]  # a tensor as a sum of tensors that no call made, each with its factor
_KEEPS = ("data", "detach", "to", "clone", "contiguous", "memory written in place")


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
    is_unbounded = math.inf in map(bench.error, (weight, gradient))
    if is_unbounded or bench.tensors.size[result] != target.tensors.size[other_result]:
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


class Average(NamedTuple):
    calls: list[int]
    old: float | None  # the factor of the earlier average, if that was seen
    new: float  # and of the weight
    dtype: str

    @property
    def formula(self) -> str:
        old = "" if self.old is None else f"{self.old:.7g} × "
        return f"{old}average {'-' if self.new < 0 else '+'} {abs(self.new):.4g} × weight"


def judge_averages(pair: StepPair) -> dict[int, Origin]:
    """The first that differs, by the target's call at which it begins."""
    ours, theirs = _averages(pair.bench), _averages(pair.target)
    if bool(ours) != bool(theirs) and pair.bench.step.level == pair.target.step.level:
        message = f"only the {'benchmark' if ours else 'target'} updates a moving average of the weights"
        pair.tally.remark(Finding("warning", Cause.AVERAGE.value, message, "Check that this is intended."))
    for name in (name for name in theirs if name in ours):
        for first, second in zip(ours[name], theirs[name], strict=False):
            for side, average in ((pair.bench, first), (pair.target, second)):
                for call in average.calls:
                    side.accounted[call] = True
            if detail := _difference(pair, first, second):
                origin = Origin.at(Cause.AVERAGE, pair.target, second.calls[-1], detail, phase=Phase.OPTIMIZER)
                origin.tensor, origin.module = name, name.rpartition(".")[0]
                origin.error = abs(second.new / first.new - 1)
                pair.target.blamed.update(c for found in theirs.values() for each in found for c in each.calls)
                pair.target.blamed.discard(origin.call)
                return {second.calls[0]: origin}
    return {}


def _difference(pair: StepPair, ours: Average, theirs: Average) -> str:
    old = 0.0 if ours.old is None or theirs.old is None else abs(ours.old - theirs.old)
    if max(old, abs(ours.new - theirs.new)) > th.SAME_DECAY * abs(ours.new) + th.SAME_CONSTANT:
        return str(Difference("its formula", ours.formula, theirs.formula))
    is_lower = unit(theirs.dtype) > unit(ours.dtype) and not pair.precision.run_wide
    return str(Difference("its dtype", ours.dtype, theirs.dtype)) if is_lower else ""


def _averages(side: Side) -> dict[str, list[Average]]:
    """By weight: the script's results that mix it with one other tensor, and that no call reads."""
    calls, tensors = side.calls, side.tensors
    trained = side.updates
    mixtures: dict[int, tuple[Mixture, list[int]]] = {}
    read: set[int] = set()
    for call in (call for call, parent in enumerate(calls.parent) if parent < 0 and calls.forward[call] < 0):
        if calls.kind[call] not in (Kind.API, Kind.ALIAS) or len(calls.outputs[call]) != 1:
            continue
        result, operands, history = calls.outputs[call][0], [], set()
        for tensor in calls.inputs[call]:
            if is_float(tensors.dtype[tensor]) and tensors.shape[tensor] == tensors.shape[result]:
                mixture, earlier = mixtures.get(tensor, ({tensor: 1.0} if tensors.call[tensor] < 0 else {}, []))
                operands.append(mixture)
                history.update(earlier)
        if result not in calls.inputs[call]:
            read.update(calls.inputs[call])
            if operands and all(operands) and (mixture := _combine(side, call, operands)):
                mixtures[result] = mixture, [*sorted(history), call]
    found: dict[str, list[Average]] = {}
    for result, (mixture, steps) in mixtures.items():
        weights = [tensor for tensor in mixture if tensors.name[tensor] in trained]
        others = [tensor for tensor in mixture if tensor not in weights]
        is_written_back = tensors.name[result] in trained
        if len(weights) == len(others) == 1 and mixture[weights[0]] and result not in read and not is_written_back:
            old, new, role = mixture[others[0]], mixture[weights[0]], tensors.role[others[0]]
            if math.isfinite(old + new) and role is not Role.UNREAD:
                # Until it has met a weight, the average passes for data, and calls on data are not recorded.
                average = Average(steps, None if role is Role.INPUT and old == 1 else old, new, tensors.dtype[result])
                found.setdefault(tensors.name[weights[0]], []).append(average)
    return found


def _combine(side: Side, call: int, operands: list[Mixture]) -> Mixture:
    """Empty unless the call is linear."""
    name, values, tensors = canonical(side.calls.op[call]), parse_arguments(side.calls.args[call]), side.tensors
    numbers = [float(value) for value in values.values() if type(value) in (int, float)]
    if tensors.size[side.calls.outputs[call][0]] > 1:
        numbers += [float(tensors.sketch[n, 0]) for n in side.calls.inputs[call] if tensors.size[n] == 1]
    number = numbers[0] if len(numbers) == 1 else math.nan if numbers else None
    factors: list[float] = []
    if name in _KEEPS or name == "copy":
        factors = [0.0] * (len(operands) - 1) + [1.0]
    elif name in ("add", "sub") and len(operands) == 2:
        factors = [1.0, (1.0 if number is None else number) * (1 if name == "add" else -1)]
    elif name == "lerp" and number is not None:
        factors = [1 - number, number]
    elif name in ("mul", "div", "neg") and (number or name == "neg"):
        factors = [-1.0 if not number else number if name == "mul" else 1 / number]
    if len(factors) != len(operands):
        return {}
    total: Mixture = {}
    for factor, operand in zip(factors, operands, strict=True):
        for tensor, share in operand.items() if factor else ():
            total[tensor] = total.get(tensor, 0.0) + factor * share
    return total
