"""The rule about gradients that reach the optimizer at the wrong scale."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from trainprobe.analysis.monitor.layers import Order
from trainprobe.analysis.monitor.rules import Rule, fault, warning
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_SCALE = 16  # less than this may be a sum over ranks
_UNDECLARED_SCALE = 1024  # a smaller factor of the script's own may be a batch size
_CRUSHED = 1e-2  # of the gradient, by clipping
_SMALLEST_MEAN_LOSS, _SMALLEST_LOSS = 1e-2, 0.1
_STEEP = 10  # times the loss, for doubling one typical element of a weight
_UNSCALE = "Divide the gradients by the loss scale once, as `scaler.unscale_` and `scaler.step` do."


def _is_a_scale(factor: float) -> bool:
    """Large, and a power of two."""
    return _UNDECLARED_SCALE * 0.99 < factor < math.inf and abs(math.log2(factor) - round(math.log2(factor))) < 1e-3


def _applied_share(frame: Frame) -> float:
    """The gradient's norm as the optimizer gets it, over its norm after the backward pass."""
    before, after = frame.named("gradient.norm"), frame.named("applied_gradient.norm")
    whole, applied = (math.hypot(*(own[name] for name in before.keys() & after.keys())) for own in (before, after))
    return applied / whole if whole else math.nan


class GradientScale(Rule):
    """A summed loss is as large as its gradients, so their size counts only beside the loss's."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._loss = 0.0  # the largest so far

    def check(self, frame: Frame) -> Iterator[Finding]:
        if "skipped" in frame.metrics or not math.isfinite(frame.number("grad_norm")):
            return
        self._loss = max(self._loss, abs(frame.number("loss", 0)))
        kept = self._kept_scale(frame)
        found = kept or self._divided(frame) or self._steep(frame)
        if self.is_news(self.twice_running(["gradients"] if found else [])) and found:
            finding = fault(frame, "gradient-scale", found[0], found[1], None, factor=found[2])
            # A large factor that is no power of two may be a weight of the loss.
            is_sure = kept is None or "loss_factor" not in frame.metrics or _is_a_scale(frame.number("loss_factor"))
            yield finding if is_sure or self._steep(frame) else warning(finding)

    def _kept_scale(self, frame: Frame) -> tuple[str, str, float] | None:
        kept, is_declared = frame.number("loss_scale.kept", 1), "loss_factor" not in frame.metrics
        scale = frame.number("loss_scale" if is_declared else "loss_factor", 1)
        if not (kept >= max(_SCALE, scale / 4) and (is_declared or scale >= _UNDECLARED_SCALE)):
            return None
        if "clipped" not in frame.metrics:
            return f"the optimizer gets gradients that still hold the loss scale of {scale:g}", _UNSCALE, kept
        share = _applied_share(frame) * (1 if "loss_scale" in frame.metrics else scale)
        if not (share < _CRUSHED or share > 1.5):  # the script has scaled its threshold too
            return None
        message = f"the gradients are clipped while they still hold the loss scale of {scale:g}"
        return message, "Unscale the gradients before clipping them, as `scaler.unscale_(optimizer)` does.", share

    def _divided(self, frame: Frame) -> tuple[str, str, float] | None:
        """Dividing a summed loss's gradients by the number of tokens leaves a plausible mean loss."""
        share = _applied_share(frame)
        if frame.number("loss_scale.kept", 0) > 0.5:  # the script has divided a scaler's gradients by hand, and once
            return None
        if not (share > 0 and _is_a_scale(1 / share) and _SMALLEST_LOSS < self._loss < _SMALLEST_MEAN_LOSS / share):
            return None
        message = f"the gradients are divided by {1 / share:.0f}, a loss scale that they do not hold"
        return message, "Multiply the loss by the scale before `backward()`, and unscale only once.", share

    def _steep(self, frame: Frame) -> tuple[str, str, float] | None:
        norms, sizes, gradients = (frame.named(m) for m in ("weight.norm", "weight.size", "applied_gradient.norm"))
        slopes = [gradients[name] * norms[name] / sizes[name] for name in gradients if norms.get(name)]
        factor = statistics.median(slopes) / max(self._loss, 1.0) if slopes and "loss" in frame.metrics else 0.0
        if not factor > _STEEP:
            return None
        norm = math.hypot(*gradients.values())
        message = f"the gradient norm of {norm:.3g} is implausibly large for a loss of {frame.number('loss'):.3g}"
        return message, "Look for a loss scale, or another factor, that the gradients keep. " + _UNSCALE, factor
