"""A loss or a gradient that jumps out of its own noise, and the layer where the jump is first seen."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.monitor.layers import Order, aligned
from trainprobe.analysis.monitor.rules import Rule, fault
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame, Series

_LEVEL_STEPS = 5
_MIN_HISTORY, _HISTORY = 5, 200
_LASTING = 10  # after so many high steps, that is the new level
_LAYER_JUMP = 3.0
_GRADIENT_JUMP = 5.0
_SURROGATE = 1e-2  # of the gradient's norm


class Curve:
    """A curve's level, and how far its steps have risen above the level before them."""

    def __init__(self) -> None:
        self.first = math.nan
        self.high_steps = 0
        self._latest: collections.deque[float] = collections.deque(maxlen=_LEVEL_STEPS)
        self._rises: collections.deque[float] = collections.deque(maxlen=_HISTORY)

    @property
    def level(self) -> float:
        return statistics.median(self._latest) if self._latest else math.nan

    def begins_spike(self, value: float, least: float) -> bool:
        rise = value - self.level
        if rise > least and self._is_beyond_noise(rise):
            self.high_steps += 1
            if self.high_steps < _LASTING:
                return self.high_steps == 1
            self._latest.clear()
        elif len(self._latest) >= 3:
            self._rises.append(rise)
        self.high_steps = 0
        self._latest.append(value)
        if math.isnan(self.first) and len(self._latest) == _LEVEL_STEPS:
            self.first = self.level
        return False

    def _is_beyond_noise(self, rise: float) -> bool:
        """The largest rise so far allows for heavy tails, and for more while few have been seen."""
        if len(self._rises) < _MIN_HISTORY:
            return False
        middle = statistics.median(self._rises)
        noise = 1.48 * statistics.median(abs(earlier - middle) for earlier in self._rises)
        return rise > max(8 * noise, (1.5 + 20 / len(self._rises)) * max(self._rises))


class Spikes(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._loss, self._norm = Curve(), Curve()
        self._passes = 0.0
        self._rates: collections.deque[float] = collections.deque(maxlen=_LEVEL_STEPS)
        self._usual_norms = Series((), np.zeros(0))  # as logarithms
        self._usual: Frame | None = None  # the last calm sample
        self._unplaced: list[Finding] = []

    def check(self, frame: Frame) -> Iterator[Finding]:
        yield from self._placed_better(frame)
        passes, self._passes = self._passes, frame.number("losses", 0)
        found = []
        if passes == self._passes:  # otherwise a step is cut short, or is two with a skipped update between them
            found = [finding for finding in (self._loss_spike(frame), self._gradient_spike(frame)) if finding]
        if found:
            forward = self._first_activation(frame)
            for finding in found:
                self._place(finding, frame, forward)
            self._unplaced = found if found[0].code == "loss-spike" and not frame.is_sample else []
        elif not (self._loss.high_steps or self._norm.high_steps):
            self._remember(frame)
        self._rates.append(frame.number("lr"))
        yield from found

    def _loss_spike(self, frame: Frame) -> Finding | None:
        loss, level = frame.number("loss"), self._loss.level
        # A model that has learnt its data by heart jumps by large factors, and by amounts that do not matter.
        least = min(0.05 * abs(self._loss.first), max(10 * abs(level), 0.25))
        # A policy gradient's loss is near 0 whatever its gradient is, so its own size is no measure.
        if abs(self._loss.first) < _SURROGATE * math.exp(self._norm.first):
            least = max(least, _SURROGATE * math.exp(self._norm.level))
        if not math.isfinite(loss) or not self._loss.begins_spike(loss, least):
            return None
        message = f"the loss jumps from {level:.4g} to {loss:.4g}"
        return fault(frame, "loss-spike", message, "", None, value=loss, usual=level)

    def _gradient_spike(self, frame: Frame) -> Finding | None:
        norm, level = frame.number("grad_norm"), self._norm.level
        if not 0 < norm < math.inf:
            return None
        least = min(max(math.log(_GRADIENT_JUMP), self._norm.first - level - math.log(10)), math.log(1000))
        if not self._norm.begins_spike(math.log(norm), least):
            return None
        message = f"the gradient norm jumps from {math.exp(level):.3g} to {norm:.3g}"
        return fault(frame, "gradient-spike", message, "", None, value=norm, usual=math.exp(level))

    def _remember(self, frame: Frame) -> None:
        names, norms = frame.series("gradient.norm")
        if names:
            logs, usual = np.log(norms), aligned(self._usual_norms, names, math.nan)
            blend = np.where(np.isfinite(usual), 0.8 * usual + 0.2 * logs, logs)
            self._usual_norms = Series(names, np.where(np.isfinite(logs), blend, usual))
        if frame.is_sample:
            self._usual = frame

    def _factors(self, frame: Frame, metric: str) -> dict[str, float]:
        usual = self._usual.named(metric) if self._usual is not None else {}
        return {name: value / usual[name] for name, value in frame.named(metric).items() if usual.get(name, 0) > 0}

    def _first_activation(self, frame: Frame) -> tuple[str, float] | None:
        return next(iter(_jumped(self._factors(frame, "activation.rms"))), None)

    def _first_gradient(self, frame: Frame) -> tuple[str, float] | None:
        """The backward pass meets the last layer first, and a module's result before what lies inside it."""
        names, norms = frame.series("gradient.norm")
        factors = dict(zip(names, (norms / np.exp(aligned(self._usual_norms, names, math.nan))).tolist(), strict=True))
        jumped = [(owner_of(name), factor) for name, factor in _jumped(factors)]
        jumped += _jumped(self._factors(frame, "activation_gradient.rms"))
        return max(reversed(jumped), key=lambda jump: self.order.place(jump[0]), default=None)

    def _place(self, finding: Finding, frame: Frame, forward: tuple[str, float] | None) -> None:
        rate, usual_rate = frame.number("lr"), min(self._rates, default=math.nan)
        if forward is not None:
            _in_activations(finding, *forward)
        elif backward := self._first_gradient(frame):
            finding.module = backward[0]
            finding.evidence |= {"phase": "backward", "factor": backward[1]}
            finding.message += f"; the gradient is first large at {backward[0] or 'the output'} ({backward[1]:.3g}×)"
            finding.advice = "Check the backward pass of this layer and the one after it, and clip the gradient."
        if finding.code == "loss-spike" and forward is None:
            finding.advice = "Look at this step's batch and labels; --save-batch keeps them."
        if max(rate, self._rates[-1] if self._rates else 0) > 3 * usual_rate > 0:
            finding.evidence["lr"] = [usual_rate, rate]
            finding.advice = f"The learning rate has just risen from {usual_rate:.3g}; check its schedule."
        finding.advice = finding.advice or "Clip the gradient, and look at this step's batch."

    def _placed_better(self, frame: Frame) -> Iterator[Finding]:
        """The step after a spike is a sample. If the loss is still high, its activations show the cause."""
        unplaced, self._unplaced = self._unplaced, []
        if not unplaced or not (forward := self._first_activation(frame)):
            return
        spike = unplaced[0].evidence
        if frame.number("loss") - spike["usual"] > (spike["value"] - spike["usual"]) / 10:
            for finding in unplaced:
                advice, finding.message = finding.advice, finding.message.partition(";")[0]
                _in_activations(finding, *forward)
                finding.advice = advice if "lr" in finding.evidence else finding.advice
                yield finding


def _jumped(factors: dict[str, float]) -> list[tuple[str, float]]:
    """Those that have a good part of the largest jump. A lone small weight's noise does not set the bar."""
    finite = sorted(factor for factor in factors.values() if 0 <= factor < math.inf)
    least = max(_LAYER_JUMP, math.sqrt(finite[-2:][0])) if finite else math.inf
    return [(name, factor) for name, factor in factors.items() if least <= factor < math.inf]


def _in_activations(finding: Finding, module: str, factor: float) -> None:
    finding.module = module
    finding.evidence |= {"phase": "forward", "factor": factor}
    finding.message += f"; activations are first large at {module or 'the output'} ({factor:.3g}×)"
    finding.advice = "Check this layer's weights and inputs. If they grew in training, lower the learning rate."
