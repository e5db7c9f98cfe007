"""The rules that judge one rank's steps: numbers that do not fit their dtype, faulty gradients, and idle experts."""

from __future__ import annotations

import abc
import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainprobe.analysis.monitor.layers import Order, some_of
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_LISTED = 20
_UNDERFLOW = 0.05  # the relative error that it adds
_LOST = 0.9  # of the elements that have a gradient
_KEPT = 0.3  # of the smallest weights' motion, by the larger ones
_VECTOR = 16  # times the side of the largest weight: up to this size, a weight is a norm's scale or the like
_SKIPS = 25  # a scaler needs 16 to come down from its usual start to 1
STEPS_WITHOUT_GRADIENT = 20
_VANISHED_SHARE = 1e-5  # of the largest layer's gradient
_STILL_ZERO = 1e-2  # of the weights of the layer before
_VANISHED_SIZE = 1e-12  # of an element, whatever the other layers have
_BUSIEST, _IDLE = 0.95, 0.5
_CHOICES = 8  # for each expert, were they even: with fewer, chance leaves experts idle


class Rule(abc.ABC):
    def __init__(self, order: Order) -> None:
        self.order = order
        self._suspects: set[str] = set()
        self._reported: set[str] = set()

    @abc.abstractmethod
    def check(self, frame: Frame) -> Iterator[Finding]: ...

    def twice_running(self, suspects: Iterable[str]) -> list[str]:
        """Those that were suspects in the last sample too."""
        names, earlier = list(suspects), self._suspects
        self._suspects = set(names)
        return [name for name in names if name in earlier]

    def is_news(self, names: list[str]) -> bool:
        """One finding stands for a lasting fault, however many layers it goes on to reach."""
        is_new = bool(names) and self._reported.isdisjoint(names)
        self._reported.update(names)
        return is_new


def fault(frame: Frame, code: str, message: str, advice: str, module: str | None, **evidence: Any) -> Finding:
    listed = {key: value[:_LISTED] if isinstance(value, list) else value for key, value in evidence.items()}
    return Finding("error", code, message, advice, step=frame.step, module=module, evidence=listed)


def warning(finding: Finding) -> Finding:
    finding.severity = "warning"
    return finding


def _not_finite(frame: Frame, metric: str) -> list[str]:
    return [name for name, value in frame.named(metric).items() if not math.isfinite(value)]


class NonFinite(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._masked: set[str] = set()  # layers whose results are infinite by design
        self._is_sick = False

    def check(self, frame: Frame) -> Iterator[Finding]:
        loss, norm = frame.number("loss", 0), frame.number("grad_norm", 0)
        # Under a loss scale, an infinite gradient is how the scale is found.
        is_sick = not math.isfinite(loss) or not (math.isfinite(norm) or "loss_scale" in frame.metrics)
        was_sick, self._is_sick = self._is_sick, is_sick
        if not is_sick and frame.is_sample:
            self._masked = set(_not_finite(frame, "activation.rms"))
        if was_sick or not is_sick:
            return
        forward = [name for name in _not_finite(frame, "activation.rms") if name not in self._masked]
        backward = [*_not_finite(frame, "activation_gradient.rms"), *map(owner_of, _not_finite(frame, "gradient.norm"))]
        if not math.isfinite(loss):
            message, phase, module = f"the loss is {loss}", "forward", next(iter(forward), None)
        else:
            message, phase = f"the gradient norm is {norm}, though the loss is finite", "backward"
            module = max(backward, key=self.order.place, default=None)
        steps = f"{max(0, frame.step - 2)}-{frame.step}"
        advice = f"`trainprobe overflow` names the call, in a run recorded with --steps {steps}."
        yield fault(frame, "not-finite", message, advice, module, phase=phase)


class SkippedSteps(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._skips = 0

    def check(self, frame: Frame) -> Iterator[Finding]:
        self._skips = self._skips + 1 if "skipped" in frame.metrics else 0
        if self._skips == _SKIPS:
            yield fault(
                frame,
                "steps-skipped",
                f"the loss scaler has skipped {_SKIPS} updates in a row",
                "The gradient overflows at any scale; `trainprobe overflow` names the call.",
                None,
                loss_scale=frame.number("loss_scale"),
            )


def underflowing(frame: Frame) -> list[str]:
    """A gradient of nothing but zeros may be meant, unless its neighbours are on their way there."""
    sizes, errors = frame.named("activation_gradient.rms"), frame.named("activation_gradient.underflow")
    layers = [name for name, error in errors.items() if error > _UNDERFLOW]
    is_all = len(layers) == len(errors) and abs(frame.number("loss", 1)) > 0
    return [name for name in layers if sizes.get(name) or is_all]


class Underflow(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        if "skipped" in frame.metrics:
            return
        layers = self.twice_running(underflowing(frame))
        if self.is_news(layers):
            error, scale = frame.named("activation_gradient.underflow")[layers[0]], frame.number("loss_scale", 1)
            yield fault(
                frame,
                "float16-underflow",
                f"the gradient at {some_of(layers)} is too small for float16, which adds {error:.0%} of error",
                "Scale the loss, or use bfloat16."
                if scale == 1
                else f"Raise the loss scale from {scale:g}, or use bfloat16.",
                layers[0],
                layers=layers,
                error=error,
            )


class LostUpdates(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._rate = math.inf
        self._motion = {"small": 0.0, "large": 0.0}  # of the smallest and the larger weights, over all samples

    def check(self, frame: Frame) -> Iterator[Finding]:
        rate = max(frame.series("lr").values, default=0.0)
        is_warming_up, self._rate = rate > self._rate or not rate, rate
        for kind in self._motion:
            self._motion[kind] += frame.named("update.motion").get(kind, 0.0)
        rounds_stochastically = self._motion["large"] > _KEPT * self._motion["small"] > 0
        shares = {} if is_warming_up or rounds_stochastically else frame.named("update.lost")
        missed, sizes = frame.named("update.missed"), frame.named("weight.size")
        lost = self.twice_running(name for name, share in shares.items() if share > _LOST and name not in missed)
        # Scales near 1 stay as they are in most training with 16-bit weights, and the matrices make up for it.
        largest = max(sizes.values(), default=0.0)
        least = min(_VECTOR * math.sqrt(largest), largest / 8)
        matrices = [name for name in lost if sizes.get(name, largest) >= least]
        weights = matrices or lost
        if self.is_news(weights):
            finding = fault(
                frame,
                "update-rounds-away",
                f"{shares[weights[0]]:.0%} of the update of {some_of(weights)} is lost in rounding to 16 bits",
                "Keep the weights, or master copies of them, in float32, and compute under autocast.",
                owner_of(weights[0]),
                weights=weights,
            )
            yield finding if matrices else warning(finding)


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

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._behind_zeros: set[str] = set()  # in any sample so far

    def check(self, frame: Frame) -> Iterator[Finding]:
        sizes, layers = frame.named("weight.size"), dict[str, float]()
        norms = frame.named("gradient.norm")
        if not math.isfinite(frame.number("grad_norm")) or underflowing(frame):
            return
        for name in self.order.of_weights(name for name in norms if name in sizes):
            size = norms[name] / math.sqrt(max(sizes[name], 1))
            layers[owner_of(name)] = max(layers.get(owner_of(name), 0.0), size)
        largest = max(layers.values(), default=0.0)
        self._behind_zeros.update(_behind_zeros(frame, list(layers)))
        for layer in self._behind_zeros & layers.keys():
            del layers[layer]
        least = max(largest * _VANISHED_SHARE, 0 if abs(frame.number("loss")) < 1e-4 else _VANISHED_SIZE)
        first = itertools.takewhile(lambda layer: not layers[layer] >= least, layers)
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


class CollapsedRouting(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        busiest, idle = frame.named("routing.busiest"), frame.named("routing.idle")
        routers = self.twice_running(
            name
            for name, choices in frame.named("routing.choices").items()
            if choices >= _CHOICES and (busiest.get(name, 0) >= _BUSIEST or idle.get(name, 0) >= _IDLE)
        )
        if self.is_news(routers):
            share, unused = busiest.get(routers[0], 0), idle.get(routers[0], 0)
            yield fault(
                frame,
                "routing-collapsed",
                f"{some_of(routers)} makes the same choice {share:.0%} of the time, and leaves {unused:.0%} of its "
                "experts idle",
                "Add or raise the balancing loss, and compute the router in float32.",
                routers[0],
                routers=routers,
                busiest=share,
                idle=unused,
            )
