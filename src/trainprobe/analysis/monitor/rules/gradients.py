"""Gradients that do not arrive, are not used, or are used twice."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.monitor.layers import Order, owner_of, some_of
from trainprobe.analysis.monitor.rules.precision import underflowing
from trainprobe.analysis.monitor.rules.rule import Rule, fault
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

STEPS_WITHOUT_GRADIENT = 20
_VANISHED_SHARE = 1e-5  # of the largest layer's gradient
_STILL_ZERO = 1e-2  # of the weights of the layer before
_VANISHED_SIZE = 1e-12  # of an element, whatever the other layers have


class NoGradient(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._steps: collections.Counter[str] = collections.Counter()
        self._shards: set[str] = set()

    def check(self, frame: Frame) -> Iterator[Finding]:
        if frame.is_sample:
            self._shards = set(frame.series("weight.piece").names)
        if "skipped" in frame.metrics or "lr" not in frame.metrics:
            return
        names, norms = frame.series("gradient.norm")
        # A shard may hold only unused rows, an expert may be out of favour, and a loss of 0 has nothing to teach.
        zeros = [names[place] for place in np.flatnonzero(norms == 0)] if frame.number("loss") != 0 else []
        without = [*frame.series("gradient.missing").names, *(name for name in zeros if name not in self._shards)]
        self._steps = collections.Counter({name: self._steps[name] + 1 for name in without if "expert" not in name})
        starved = self.order.of_weights(name for name, count in self._steps.items() if count >= STEPS_WITHOUT_GRADIENT)
        if self.is_news(starved):
            yield fault(
                frame,
                "no-gradient",
                f"{some_of(starved[::-1])} got no gradient in {STEPS_WITHOUT_GRADIENT} steps",
                "Look for a `detach()`, a `no_grad` block or a dead activation after it. If it is unused, freeze it.",
                owner_of(starved[-1]),
                weights=starved[::-1],
            )


def _behind_zeros(frame: Frame, layers: list[str]) -> list[str]:
    """The next layer began at zero, as LoRA's second does, and passes gradient on only as it grows."""
    sizes, typical = frame.named("weight.size"), dict[str, float]()
    for name, norm in frame.named("weight.norm").items():
        typical[owner_of(name)] = max(typical.get(owner_of(name), 0.0), norm / math.sqrt(max(sizes.get(name, 1), 1)))
    pairs = itertools.pairwise(layer for layer in layers if layer in typical)
    return [layer for layer, following in pairs if typical[following] < _STILL_ZERO * typical[layer]]


class Vanishing(Rule):
    """Only the first layers count: a branch with a small gate, or a key's bias, has a tiny gradient by design."""

    def check(self, frame: Frame) -> Iterator[Finding]:
        sizes, layers = frame.named("weight.size"), dict[str, float]()
        norms = frame.named("gradient.norm")
        if not math.isfinite(frame.number("grad_norm")) or underflowing(frame):
            return
        for name in self.order.of_weights(name for name in norms if name in sizes):
            size = norms[name] / math.sqrt(max(sizes[name], 1))
            layers[owner_of(name)] = max(layers.get(owner_of(name), 0.0), size)
        largest = max(layers.values(), default=0.0)
        for layer in _behind_zeros(frame, list(layers)):
            del layers[layer]
        least = max(largest * _VANISHED_SHARE, 0 if abs(frame.number("loss")) < 1e-4 else _VANISHED_SIZE)
        first = []
        for layer, size in layers.items():
            if size >= least:
                break
            first.append(layer)
        vanished = self.twice_running(layer for layer in first if layers[layer] > 0)
        if self.is_news(vanished):
            yield fault(
                frame,
                "vanishing-gradients",
                f"the gradient falls from {largest:.1e} to {layers[vanished[0]]:.1e} per element; "
                f"{vanished[-1] or 'the model'} and the layers before it hardly learn",
                "Check the initialisation and saturated activations; add residual connections or normalisation.",
                vanished[-1],
                layers=vanished,
            )


class NotOptimized(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._probes: dict[str, float] = {}

    def check(self, frame: Frame) -> Iterator[Finding]:
        earlier, self._probes = self._probes, frame.named("weight.probe")
        # One that changes is updated by other means, such as a moving average.
        left_out = self.twice_running(frame.series("weight.left_out").names)
        still = [name for name in left_out if earlier.get(name) == self._probes.get(name)]
        if self.is_news(still):
            yield fault(
                frame,
                "not-in-optimizer",
                f"{some_of(still)} can be trained, but no optimizer has it",
                "Create the optimizer from all parameters, after the last change to the model, or freeze this weight.",
                owner_of(still[0]),
                weights=still,
            )


class NeverZeroed(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        carried = self.twice_running(frame.series("gradient.carried").names)
        if self.is_news(carried):
            yield fault(
                frame,
                "gradients-not-zeroed",
                f"the gradient of {some_of(carried)} still contains the previous step's gradient",
                "Clear the gradients after each update, as `optimizer.zero_grad()` does.",
                owner_of(carried[0]),
                weights=carried,
            )
