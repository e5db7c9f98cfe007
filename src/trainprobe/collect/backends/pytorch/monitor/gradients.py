"""Reading each step's gradients once: after they are added up and reduced, and before they are clipped.

No one place in every script is that moment. So the last step tells how many backward passes to expect, and whether
the script reduces by itself afterwards; a wrong guess costs a second reading.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch

from trainprobe.collect.backends.pytorch.internals import SAVED_GRADIENT_SHARD
from trainprobe.collect.backends.pytorch.monitor.gauge import floats
from trainprobe.collect.backends.pytorch.record.main_gradients import gradient_of
from trainprobe.collect.monitor.readings import Readings, rms
from trainprobe.store.run.metrics import Values

Weights = Mapping[str, torch.Tensor]
_FEW_NUMBERS = 16  # a norm, a loss or a flag
_PASSES_CHECKED = 4  # for what they find in the gradients


def gradients_of(weights: Weights) -> dict[str, torch.Tensor]:
    return {name: part for name, weight in weights.items() if (part := floats(gradient_of(weight))) is not None}


class StepGradients:
    def __init__(self, readings: Readings, weights: Callable[[], Weights], previous: StepGradients | None) -> None:
        self._readings, self._weights = readings, weights
        self.expected: int = (previous.passes or previous.expected) if previous else 1
        self._waits_for_reduction: bool = previous is not None and previous.was_reduced
        self.was_reduced: bool = False
        self._is_clipped = False
        self._read: set[str] = set()
        self._stepped: set[str] = set()
        self._found: dict[str, float] = {}
        self.passes: int = 0
        self._first_values: dict[str, Values] = {}
        self.awaits_unscaling = False
        self.may_be_scaled = False  # the script multiplies its loss by something
        self._watched: dict[str, torch.Tensor] = {}  # the weight whose gradient shows whether it divides by that again

    def backward_starts(self, *, is_sampling: bool) -> None:
        """What a weight's gradient held before each pass. Two optimizers may each clear theirs before one of them."""
        if not is_sampling or self.passes >= _PASSES_CHECKED:
            return
        weights = {name: weight for name, weight in self._weights().items() if name not in self._stepped}
        held = gradients_of(weights)
        for name, weight in weights.items():
            if (saved := floats(getattr(weight, SAVED_GRADIENT_SHARD, None))) is not None:
                held[name] = saved
        self._found |= dict.fromkeys(weights.keys() - held.keys(), 0.0)

        def use(samples: dict[str, Values]) -> None:
            for name, sample in samples.items():
                self._found[name] = min(self._found.get(name, float("inf")), rms(sample))

        self._readings.samples(held, use)

    def backward_ended(self) -> None:
        self.passes += 1
        self._read, self._is_clipped = set(self._stepped), False
        if self.may_be_scaled and self.passes >= self.expected:
            for name, weight in reversed(list(self._weights().items())):
                if weight.ndim > 1 and (gradient := floats(gradient_of(weight))) is not None:
                    self._watched = {name: weight}
                    self._readings.scale_evidence(gradient, is_applied=False)
                    break
        if self.passes >= self.expected and not self._waits_for_reduction:
            self._take(self._weights(), scaled=True)

    def watch_for_updates(self) -> None:
        """A step that never ends lacks an optimizer's step, unless the script moves the weights by hand."""
        if self._stepped or self.passes & (self.passes - 1):
            return
        trained = [(name, weight) for name, weight in self._weights().items() if weight.requires_grad][-2:]

        def use(samples: dict[str, Values]) -> None:
            first = self._first_values = self._first_values or samples
            if first is not samples:
                self._readings.put("unmoved", all(np.array_equal(first.get(n, ()), samples[n]) for n in samples))

        self._readings.samples({name: part for name, weight in trained if (part := floats(weight)) is not None}, use)

    def reducing(self, tensor: torch.Tensor) -> None:
        """Outside the passes. A sum of a few numbers is how a sharded job begins to clip."""
        if self.passes < self.expected or self._is_clipped:
            return
        if tensor.numel() > _FEW_NUMBERS or self._is_a_gradient(tensor):
            self.was_reduced, self._read = True, set(self._stepped)
        else:
            self._take(self._weights(), scaled=self.awaits_unscaling)

    def _is_a_gradient(self, tensor: torch.Tensor) -> bool:
        small = {name: weight for name, weight in self._weights().items() if weight.numel() == tensor.numel()}
        return any(gradient.data_ptr() == tensor.data_ptr() for gradient in gradients_of(small).values())

    def _note_applied(self) -> None:
        watched, self._watched = self._watched, {}
        for gradient in gradients_of(watched).values():
            self._readings.scale_evidence(gradient, is_applied=True)

    def scaler_steps(self) -> None:
        """The scaler unscales now, or has a fused optimizer do so."""
        self._watched = {}

    def clipping(self) -> None:
        if self._watched:
            self._readings.put("clipped", 1)
        self._note_applied()
        self._take(self._weights(), scaled=self.awaits_unscaling)
        self._is_clipped = True

    def unscaling(self) -> None:
        self._take(self._weights(), scaled=True)
        self.awaits_unscaling = False

    def stepping(self, weights: Weights) -> None:
        self._note_applied()
        self._take(weights, scaled=self.awaits_unscaling)
        self._stepped |= weights.keys()
        readings = self._readings
        missing = (name for name, weight in weights.items() if weight.requires_grad and gradient_of(weight) is None)
        readings.put_each("gradient.missing", {name: 1 for name in missing if floats(weights[name]) is not None})

    def finish(self) -> None:
        if self.passes and not self._stepped:
            self._take(self._weights(), scaled=self.awaits_unscaling)

    def carried(self) -> dict[str, float]:
        """Once the readings are fetched."""
        return {name: size for name, size in self._found.items() if size and name in self._stepped}

    def _take(self, weights: Weights, *, scaled: bool) -> None:
        gradients = gradients_of({name: weight for name, weight in weights.items() if name not in self._read})
        self._read |= gradients.keys()
        self._readings.norms("gradient.norm", gradients, scaled=scaled)
