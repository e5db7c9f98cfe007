"""Numbers that do not fit their dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainprobe.analysis.monitor.layers import Order, owner_of, some_of
from trainprobe.analysis.monitor.rules.rule import Rule, fault
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_UNDERFLOW = 0.05  # the relative error that it adds
_LOST = 0.9  # of the elements that have a gradient
_KEPT = 0.3  # of the smallest weights' motion, by the larger ones
_SKIPS = 25  # a scaler needs 16 to come down from its usual start to 1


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
        weights = self.twice_running(name for name, share in shares.items() if share > _LOST)
        if self.is_news(weights):
            yield fault(
                frame,
                "update-rounds-away",
                f"{shares[weights[0]]:.0%} of the update of {some_of(weights)} is lost in rounding to 16 bits",
                "Keep the weights, or master copies of them, in float32, and compute under autocast.",
                owner_of(weights[0]),
                weights=weights,
            )
