"""Whether two updates of a weight agree on the sampled elements, and how far the weight may then drift."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.numerics.dtypes import FLOAT32, unit
from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.store.steps.step import Step, Tensors, parse_arguments

Samples = dict[str, NDArray[np.float64]]


@dataclasses.dataclass
class UpdateCheck:
    error: float
    expected: float
    is_wrong: bool
    bound: float  # on the norm of the whole update


def samples_of(tensors: Tensors, named: Iterable[tuple[str, int]]) -> Samples:
    return {
        name.removeprefix("sample."): tensors.sketch[tensor, : tensors.size[tensor]].astype(np.float64)
        for name, tensor in named
        if name.startswith("sample.")
    }


def samples_of_update(step: Step, call: int) -> Samples:
    named = zip(step.calls.input_names[call], step.calls.inputs[call], strict=True)
    return samples_of(step.tensors, [*named, ("sample.update", step.calls.outputs[call][0])])


def weigh(
    bench: Side,
    b: int,
    theirs: Samples,
    weight_unit: float,
    held: NDArray[np.bool_] | None = None,
    leeway: float | NDArray[np.float64] = 0.0,
) -> UpdateCheck:
    """Element by element, an update may differ as much as that element's gradient and state do.

    With `held`, only those elements are judged. `leeway` is a further relative difference that is allowed.
    """
    ours = samples_of_update(bench.step, b)
    update, other, weights = ours.pop("update"), theirs["update"], ours.pop("weight")
    held = np.ones(len(update), bool) if held is None else held
    # Some optimizers mix the elements of a gradient, so its overall error counts for each.
    # One that works in less than its weights' dtype, as Muon does, iterates and amplifies that rounding.
    working = unit(bench.tensors.dtype[bench.calls.outputs[b][0]])
    gradient_error = bench.relative_error(bench.calls.inputs[b][1:2])
    moved = (
        np.full(len(update), gradient_error + working * (th.ITERATED_ROUNDINGS if working > weight_unit else 2))
        + leeway
    )
    for name in ours.keys() & theirs.keys():
        moved += np.abs(ours[name] - theirs[name]) / np.maximum(np.abs(ours[name]), 1e-300)
    size = math.sqrt(float(update @ update) / len(update))
    magnitudes = np.maximum(np.abs(update), np.abs(other))
    last_place = 4 * max(weight_unit, FLOAT32) * np.maximum(np.abs(weights), np.abs(update))
    drift = th.UPDATE_PER_DRIFT * np.abs(weights - theirs["weight"])
    allowed = (th.UPDATE_MARGIN * np.minimum(moved, 2) * np.maximum(magnitudes, size) + last_place + drift)[held]
    gaps = np.abs(update - other)[held]
    active = int(np.count_nonzero(magnitudes[held]))
    scale = float(np.linalg.norm(update[held])) or float(np.linalg.norm(other[held])) or 1.0
    return UpdateCheck(
        error=float(np.linalg.norm(gaps)) / scale,
        expected=float(np.median(allowed)) / th.UPDATE_MARGIN / (size or 1.0),
        is_wrong=int(np.count_nonzero(gaps > allowed)) > max(th.WRONG_UPDATE_SHARE * active, min(3, len(gaps) - 1)),
        bound=update_bound(bench.step, b, magnitudes),
    )


def update_bound(step: Step, call: int, magnitudes: NDArray[np.float64]) -> float:
    weight, gradient = step.calls.inputs[call][:2]
    size = step.tensors.size[weight]
    sampled = float(magnitudes.max()) * math.sqrt(size)
    sample = samples_of_update(step, call).get("gradient")
    if sample is not None and (size <= SKETCH or np.count_nonzero(sample) >= SKETCH // 2):
        return sampled
    # The samples missed the rows that an embedding's gradient touches.
    rate = parse_arguments(step.calls.args[call]).get("lr")
    if not isinstance(rate, int | float):
        return math.inf
    return sampled + float(rate) * max(math.sqrt(size), step.tensors.norm[gradient])


@dataclasses.dataclass
class _Weight:
    step: int
    error: float
    norm: float  # in the benchmark: tells whether anything has changed the weight since
    update: float = math.inf  # a bound on one update's norm


class WeightHistory:
    """How far apart each weight may have drifted.

    Adam turns a gradient of pure noise into a full-size update, so a step can add as much error as the
    update is large. Whether the update was right is judged when it is made.
    """

    def __init__(self) -> None:
        self._weights: dict[str, _Weight] = {}
        self._states: dict[str, tuple[int, float]] = {}  # the step, and the relative errors that went into the state

    def state_allowance(self, name: str, step: int) -> float:
        seen, error = self._states.get(name, (-1, 0.0))
        return error if seen == step - 1 else math.inf

    def observe_state(self, name: str, step: int, error: float) -> None:
        self._states[name] = step, error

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
