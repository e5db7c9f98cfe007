"""A sampled step's readings of the weights, and of what an optimizer does to them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from trainprobe.collect.monitor.readings import Readings, Tensors, probe, rms
from trainprobe.store.run.metrics import Values

MOMENTS = {"exp_avg": "moment1.rms", "exp_avg_sq": "moment2.rms"}
_MOSTLY = 0.9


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


def _note_motion(readings: Readings, weights: Values, changes: Values) -> None:
    """Rounding to the nearest moves only the smallest weights. Stochastic rounding moves all as far on average."""
    sizes, moved = np.abs(weights), np.abs(changes)
    small, large = np.quantile(sizes, [0.1, 0.5])
    if large > 3 * small:
        readings.add("update.motion", float(moved[sizes <= small].mean()) * len(sizes), "small")
        readings.add("update.motion", float(moved[sizes >= large].mean()) * len(sizes), "large")


class Update:
    """Made as an optimizer starts. An update is measured on sampled elements: a copy of the weights would not fit."""

    def __init__(self, readings: Readings, weights: Tensors, gradients: Tensors) -> None:
        self._readings, self._weights = readings, weights
        self._before = read_weights(readings, weights)
        self._gradients: dict[str, Values] = {}
        readings.samples(gradients, self._gradients.update)

    def finish(self, states: Mapping[str, Tensors], *, loses_nothing: bool = False) -> None:
        """`states` are the optimizer's, by their names in PyTorch. One that keeps remainders, or rounds stochastically,
        `loses_nothing` of an update on average.
        """
        readings = self._readings
        narrow = {name for name, weight in self._weights.items() if readings.gauge.dtype(weight).endswith("float16")}

        def use(after: dict[str, Values]) -> None:
            for name, before in self._before.items():
                gradient, change = self._gradients.get(name), after[name] - before
                readings.put("update.ratio", rms(change) / (rms(before) or math.nan), name)
                if gradient is None or gradient.shape != change.shape or not gradient.any():
                    continue
                readings.put("gradient.probe", probe(gradient), name)
                if name in narrow and not loses_nothing:
                    readings.put("update.lost", lost := float(np.mean(change[gradient != 0] == 0)), name)
                    if lost > _MOSTLY:
                        _note_motion(readings, before[gradient != 0], change[gradient != 0])

        readings.samples(self._weights, use)
        for state, metric in MOMENTS.items():
            self._read_moment(metric, states.get(state, {}))

    def _read_moment(self, metric: str, moments: Tensors) -> None:
        readings = self._readings
        readings.samples(moments, lambda found: readings.put_each(metric, {n: rms(s) for n, s in found.items()}))
