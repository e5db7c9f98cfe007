"""Judging an optimizer by its update of each parameter, on the sampled elements."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from trainprobe.accuracy import arguments
from trainprobe.accuracy.distance import Distance
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.regions import Regions
from trainprobe.accuracy.side import Side
from trainprobe.accuracy.step_pair import Link, StepPair
from trainprobe.fingerprint import SKETCH
from trainprobe.rounding import FLOAT32, unit
from trainprobe.store.step import parse_arguments

_TOLERANCE = 4.0
_WRONG_SHARE = 0.25


def judge_update(pair: StepPair, regions: Regions, t: int) -> None:
    bench, target, b = pair.bench, pair.target, pair.target.partner[t]
    bench.accounted[b] = target.accounted[t] = True
    weight, gradient = pair.inputs(t)[:2]
    for link in (weight, gradient):
        regions.settle(link, t, final=True)
    rounding = pair.precision.allowed(bench.dtypes([weight.bench]), target.dtypes([weight.target]))
    name, weighing = target.calls.output_names[t][0], _weigh(bench, b, target, t, rounding)
    if weighing is None:
        pair.tally.weights.written(name)
        return
    pair.tally.weights.updated(name, weighing.bound)
    if pair.observe is not None:
        link = Link(name, bench.calls.outputs[b][0], target.calls.outputs[t][0])
        norm = bench.tensors.norm[link.bench]
        pair.observe(t, link, Distance(weighing.error * norm, weighing.error), weighing.expected * norm)
    # Each release of an optimizer adds settings, and a schedule may follow the loss.
    differences = [
        difference
        for difference in arguments.differences(bench.calls.args[b], target.calls.args[t])
        if difference.is_given_in_both and not (difference.name == "lr" and difference.gap <= 4 * pair.tally.escaped)
    ]
    is_clear = not pair.disturbed or (weighing.error > 0.5 > 20 * weighing.expected and not pair.tally.parted)
    if any(difference.changes_formula for difference in differences) or (weighing.is_wrong and is_clear):
        origin = Origin.at(Cause.ARGUMENT if differences else Cause.UPDATE, target, t, *map(str, differences))
        if bench.calls.op[b] != target.calls.op[t]:
            origin.details.append(f"the benchmark uses {bench.calls.op[b]}")
        origin.tensor, origin.error, origin.expected = name, weighing.error, weighing.expected
        origin.inherited = bench.relative_error([gradient.bench])
        pair.report(origin)


@dataclasses.dataclass
class _Weighing:
    error: float
    expected: float
    is_wrong: bool
    bound: float


def _samples(side: Side, call: int) -> dict[str, NDArray[np.float64]]:
    named = [*zip(side.calls.input_names[call], side.calls.inputs[call], strict=True)]
    named.append(("sample.update", side.calls.outputs[call][0]))
    return {
        name.removeprefix("sample."): side.tensors.sketch[tensor, : side.tensors.size[tensor]].astype(np.float64)
        for name, tensor in named
        if name.startswith("sample.")
    }


def _weigh(bench: Side, b: int, target: Side, t: int, weight_unit: float) -> _Weighing | None:
    """Element by element, an update may differ as much as that element's gradient and state do."""
    ours, theirs = _samples(bench, b), _samples(target, t)
    update, other = ours.pop("update"), theirs.pop("update")
    weight, gradient = bench.calls.inputs[b][:2]
    result, other_result = bench.calls.outputs[b][0], target.calls.outputs[t][0]
    if len(update) != len(other) or bench.error(gradient) == math.inf or bench.error(weight) == math.inf:
        return None
    if _non_finite(target, other_result) > _non_finite(bench, result):
        return _Weighing(math.inf, 0.0, True, math.inf)
    weights = ours.pop("weight")
    # Some optimizers mix the elements of a gradient, so its overall error counts for each.
    # One that works in less than its weights' dtype, as Muon does, iterates and amplifies that rounding.
    working = unit(bench.tensors.dtype[result])
    moved = np.full(len(update), bench.relative_error([gradient]) + working * (20 if working > weight_unit else 2))
    for name in ours.keys() & theirs.keys():
        moved += np.abs(ours[name] - theirs[name]) / np.maximum(np.abs(ours[name]), 1e-300)
    size = math.sqrt(float(update @ update) / len(update))
    magnitudes = np.maximum(np.abs(update), np.abs(other))
    last_place = 4 * max(weight_unit, FLOAT32) * np.maximum(np.abs(weights), np.abs(update))
    drift = 1e-2 * np.abs(weights - theirs["weight"])
    allowed = _TOLERANCE * np.minimum(moved, 2) * np.maximum(magnitudes, size) + last_place + drift
    gaps = np.abs(update - other)
    active = int(np.count_nonzero(magnitudes))
    scale = float(np.linalg.norm(update)) or float(np.linalg.norm(other)) or 1.0
    return _Weighing(
        error=float(np.linalg.norm(gaps)) / scale,
        expected=float(np.median(allowed)) / _TOLERANCE / (size or 1.0),
        is_wrong=int(np.count_nonzero(gaps > allowed)) > max(_WRONG_SHARE * active, min(3, len(update) - 1)),
        bound=_update_bound(bench, b, magnitudes),
    )


def _non_finite(side: Side, tensor: int) -> float:
    return float(side.tensors.nans[tensor] + side.tensors.infs[tensor])


def _update_bound(bench: Side, call: int, magnitudes: NDArray[np.float64]) -> float:
    weight, gradient = bench.calls.inputs[call][:2]
    size = bench.tensors.size[weight]
    sampled = float(magnitudes.max()) * math.sqrt(size)
    sample = _samples(bench, call).get("gradient")
    if sample is not None and (size <= SKETCH or np.count_nonzero(sample) >= SKETCH // 2):
        return sampled
    # The samples missed the rows that an embedding's gradient touches.
    rate = parse_arguments(bench.calls.args[call]).get("lr")
    if not isinstance(rate, int | float):
        return math.inf
    return sampled + float(rate) * max(math.sqrt(size), bench.tensors.norm[gradient])
