"""Judging weights and optimizer updates, from one step to the next."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from trainprobe.accuracy.precision import FLOAT32, unit
from trainprobe.accuracy.side import Side
from trainprobe.fingerprint import SKETCH
from trainprobe.store.step import parse_arguments

_TOLERANCE = 4.0
_WRONG_SHARE = 0.25


@dataclasses.dataclass
class _Weight:
    step: int
    error: float
    norm: float  # in the benchmark: tells whether anything has changed the weight since
    update: float = math.inf  # a bound on one update's norm


class WeightHistory:
    """How far apart each weight may honestly have drifted.

    Adam turns a gradient of pure noise into a full-size update, so a step can add as much error as the
    update is large. Whether the update was right is judged when it is made.
    """

    def __init__(self) -> None:
        self._weights: dict[str, _Weight] = {}

    def allowance(self, name: str, step: int, norm: float) -> float:
        seen = self._weights.get(name)
        if seen is None:
            return 0.0 if step == 0 else math.inf
        if seen.norm == norm and seen.update == math.inf:
            return seen.error
        return seen.error + seen.update * max(1, step - seen.step)

    def has_seen(self, name: str) -> bool:
        return name in self._weights

    def observe(self, name: str, step: int, error: float, norm: float) -> None:
        self._weights[name] = _Weight(step, error, norm)

    def updated(self, name: str, bound: float) -> None:
        if name in self._weights:
            self._weights[name].update = bound

    def written(self, name: str) -> None:
        """By a call, which is judged like any other."""
        if name in self._weights:
            self._weights[name].error = math.inf


@dataclasses.dataclass
class UpdateVerdict:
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


def judge_update(bench: Side, b: int, target: Side, t: int, weight_unit: float) -> UpdateVerdict | None:
    """Element by element, an update may differ as much as that element's gradient and state do."""
    ours, theirs = _samples(bench, b), _samples(target, t)
    update, other = ours.pop("update"), theirs.pop("update")
    weight, gradient = bench.calls.inputs[b][:2]
    result, other_result = bench.calls.outputs[b][0], target.calls.outputs[t][0]
    if len(update) != len(other) or bench.error(gradient) == math.inf or bench.error(weight) == math.inf:
        return None
    if _non_finite(target, other_result) > _non_finite(bench, result):
        return UpdateVerdict(math.inf, 0.0, True, math.inf)
    weights = ours.pop("weight")
    # Some optimizers mix the elements of a gradient, so its overall error counts for each.
    moved = np.full(len(update), bench.relative_error([gradient]) + 2 * unit(bench.tensors.dtype[result]))
    for name in ours.keys() & theirs.keys():
        moved += np.abs(ours[name] - theirs[name]) / np.maximum(np.abs(ours[name]), 1e-300)
    size = math.sqrt(float(update @ update) / len(update))
    magnitudes = np.maximum(np.abs(update), np.abs(other))
    last_place = 4 * max(weight_unit, FLOAT32) * np.maximum(np.abs(weights), np.abs(update))
    drift = 1e-2 * np.abs(weights - theirs["weight"])
    allowed = _TOLERANCE * np.minimum(moved, 2) * np.maximum(magnitudes, size) + last_place + drift
    gaps = np.abs(update - other)
    active = np.count_nonzero((update != 0) | (other != 0))
    scale = float(np.linalg.norm(update)) or float(np.linalg.norm(other)) or 1.0
    return UpdateVerdict(
        error=float(np.linalg.norm(gaps)) / scale,
        expected=float(np.median(allowed)) / _TOLERANCE / (size or 1.0),
        is_wrong=np.count_nonzero(gaps > allowed) > max(_WRONG_SHARE * active, min(3, len(update) - 1)),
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
