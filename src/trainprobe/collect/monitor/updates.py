"""A sampled step's readings of the weights, and of what an optimizer does to them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainprobe.collect.monitor.readings import Readings, Tensors, probe, rms
from trainprobe.store.run.metrics import Values

MOMENTS = {"exp_avg": "moment1.rms", "exp_avg_sq": "moment2.rms"}
_MOSTLY = 0.9
_SPACINGS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_DUE = 8  # spacings of the weight's dtype: rounding cannot lose an update of this size
_FEW = 8  # elements
_EPSILON = 1e-5  # above Adam's usual ones, so that its step is not overrated


class Group(NamedTuple):
    """An optimizer's group of weights."""

    name: str  # under which its learning rate is read
    epsilon: Any


def spacing_of(dtype: str) -> float:
    """The largest relative distance between neighbouring numbers. Readings come to the host in float32."""
    return _SPACINGS.get(dtype, 2.0**-23)


def read_weights(readings: Readings, weights: Tensors) -> dict[str, Values]:
    """What it returns holds the samples once the readings are fetched."""
    samples: dict[str, Values] = {}

    def use(found: dict[str, Values]) -> None:
        samples.update(found)
        for name, sample in found.items():
            readings.put("weight.probe", probe(sample), name)
            readings.put("weight.constant", float(sample.min() == sample.max()), name)

    readings.norms("weight.norm", weights)
    readings.put_each("weight.size", {name: readings.gauge.size(weight) for name, weight in weights.items()})
    readings.samples(weights, use)
    return samples


def read_checksum(readings: Readings, weights: Tensors) -> None:
    def use(found: dict[str, Values]) -> None:
        readings.put("model.checksum", zlib.crc32(np.concatenate(list(found.values())).tobytes()))

    readings.samples(weights, use)


def _note_motion(readings: Readings, weights: Values, changes: Values) -> None:
    """Rounding to the nearest moves only the smallest weights. Stochastic rounding moves all as far on average."""
    sizes, moved = np.abs(weights), np.abs(changes)
    small, large = np.quantile(sizes, [0.1, 0.5])
    if large > 3 * small:
        readings.add("update.motion", float(moved[sizes <= small].mean()) * len(sizes), "small")
        readings.add("update.motion", float(moved[sizes >= large].mean()) * len(sizes), "large")


def _is_missed(weights: Values, change: Values, due: Values, spacing: float) -> bool:
    """Whether an update of about `due` is absent. Weight decay, which only scales the weights, does not count."""
    rounding = spacing * rms(weights)
    if change.any():
        length = float(weights @ weights) or 1.0
        change, due = (own - weights * float(own @ weights) / length for own in (change, due))
    elif np.isfinite(due).all() and np.sum(np.abs(due) > _DUE * spacing * np.abs(weights) + 1e-7) >= _FEW:
        return True  # in 16 bits, only the smaller elements are sure to move
    return rms(change) <= rounding and _DUE * rounding < rms(due) < math.inf


class Update:
    """Made as an optimizer starts. An update is measured on sampled elements: a copy of the weights would not fit."""

    def __init__(self, readings: Readings, weights: Tensors, gradients: Tensors, groups: Mapping[str, Group]) -> None:
        self._readings, self._weights, self._groups = readings, weights, groups
        self._before = read_weights(readings, weights)
        self._gradients: dict[str, Values] = {}
        readings.samples(gradients, self._gradients.update)

    def finish(self, states: Mapping[str, Tensors], *, loses_nothing: bool = False) -> None:
        """`states` are the optimizer's, by their names in PyTorch. One that keeps remainders, or rounds stochastically,
        `loses_nothing` of an update on average.
        """
        readings = self._readings
        dtypes = {name: readings.gauge.dtype(weight) for name, weight in self._weights.items()}
        first, second = (self._read_moment(metric, states.get(state, {})) for state, metric in MOMENTS.items())

        def due(name: str, gradient: Values) -> Values:
            """Adam's step. Any other optimizer is taken to move a weight at least as far as clipped SGD."""
            group = self._groups[name]
            rate = readings.of("lr").get(group.name, 0.0)
            epsilon = max(_EPSILON, group.epsilon if isinstance(group.epsilon, int | float) else 0)
            if all(name in own and own[name].shape == gradient.shape and own[name].any() for own in (first, second)):
                return rate * np.clip(first[name] / (np.sqrt(second[name]) + epsilon), -1, 1)
            return rate * np.clip(gradient, -1, 1)

        def use(after: dict[str, Values]) -> None:
            for name, before in self._before.items():
                gradient, change = self._gradients.get(name), after[name] - before
                readings.put("update.ratio", rms(change) / (rms(before) or math.nan), name)
                if gradient is None or gradient.shape != change.shape or not gradient.any():
                    continue
                readings.put("gradient.probe", probe(gradient), name)
                if _is_missed(before, change, due(name, gradient), spacing_of(dtypes[name])):
                    readings.put("update.missed", 1, name)
                if dtypes[name] in _SPACINGS and not loses_nothing:
                    readings.put("update.lost", lost := float(np.mean(change[gradient != 0] == 0)), name)
                    if lost > _MOSTLY:
                        _note_motion(readings, before[gradient != 0], change[gradient != 0])

        readings.samples(self._weights, use)

    def _read_moment(self, metric: str, moments: Tensors) -> dict[str, Values]:
        readings, samples = self._readings, dict[str, Values]()

        def use(found: dict[str, Values]) -> None:
            samples.update(found)
            readings.put_each(metric, {name: rms(sample) for name, sample in found.items()})

        readings.samples(moments, use)
        return samples
