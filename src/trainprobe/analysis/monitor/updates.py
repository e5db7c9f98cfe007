"""The rules about updates that have no effect: a weight that stays, a learning rate of zero, and a stale cast."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.monitor.layers import Order, some_of
from trainprobe.analysis.monitor.rules import Rule, fault, warning
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_SAME_DIRECTION = 1e-5  # weight decay changes the length alone
_SEEN = 1e-4  # an update of this relative size changes some elements of a 16-bit copy
_STILL_STEPS = 20  # an optimizer may wait for its turn
_CLAMPED = 64  # a weight with fewer elements may rest at the bounds that the script clamps it to
_ZERO_STEPS, _ZERO_SHARE = 10, 0.02  # of the steps so far: a schedule may end a few steps early
_NOTHING = 1e-8  # of the highest learning rate so far
_NEARLY_NOTHING = 1e-2
_MIRRORED = 4  # changes of the rate, on each side of its lowest
_CURVED = 3.0  # times the first rise. A parabola's fourth is 3.5 to 7 times that.
_SCHEDULE_ADVICE = "Check that the schedule is as long as the training, and that it advances once for each update."


class _Seen(NamedTuple):
    since: int  # the first step with these values
    probe: float
    norm: float
    was_missed: bool


class NeverMoves(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._seen: dict[str, _Seen] = {}
        self._has_learnt = False  # an optimizer has moved a weight
        self._waiting: Finding | None = None  # about an optimizer that may yet have its turn

    def check(self, frame: Frame) -> Iterator[Finding]:
        if "skipped" in frame.metrics or not math.isfinite(frame.number("grad_norm", 0)):
            return
        norms, sizes, gradients = (frame.named(metric) for metric in ("weight.norm", "weight.size", "gradient.norm"))
        missed, ratios, idle = (frame.named(metric) for metric in ("update.missed", "update.ratio", "weight.idle"))
        any_moves = any(ratio > 0 for ratio in ratios.values())
        self._has_learnt |= any_moves
        self._take_back(frame, ratios)
        earlier, self._seen, causes = self._seen, {}, dict[str, str]()
        for name, probe in frame.named("weight.probe").items():
            now, before = _Seen(frame.step, probe, norms.get(name, 0.0), name in missed), earlier.get(name)
            if before is not None:
                is_same = (probe, now.norm) == (before.probe, before.norm)
                is_decayed = abs(probe - before.probe) < _SAME_DIRECTION and ratios.get(name, 0) > 0
                is_undone = ratios.get(name, 0) > _SAME_DIRECTION and sizes.get(name, 0) >= _CLAMPED
                if now.was_missed and before.was_missed and (is_same or is_decayed):
                    causes[name] = "missed"
                elif is_same and gradients.get(name, 0) > 0 and (name in idle or is_undone):
                    now = now._replace(since=before.since)
                    if frame.step - now.since >= _STILL_STEPS:
                        causes[name] = "idle" if name in idle else "undone"
            self._seen[name] = now
        weights = self.order.of_weights(causes)
        if self.is_news(weights):
            reason, advice = _CAUSES[causes[weights[0]]]
            message = f"{some_of(weights)} has gradients and never moves: {reason}"
            finding = fault(frame, "weight-never-moves", message, advice, owner_of(weights[0]), weights=weights)
            self._waiting = finding if causes[weights[0]] == "idle" else self._waiting
            # An optimizer with a tolerance, such as L-BFGS, stops once it has converged.
            may_stop = "update.may_stop" in frame.metrics
            has_converged = may_stop and self._has_learnt and not any_moves and causes[weights[0]] == "missed"
            yield warning(finding) if has_converged else finding

    def _take_back(self, frame: Frame, updated: dict[str, float]) -> None:
        if self._waiting is not None and (weights := self._waiting.evidence["weights"])[0] in updated:
            self._waiting.severity, self._waiting.code, self._waiting.advice = "info", "optimizer-starts-late", ""
            self._waiting.message = f"the optimizer of {weights[0]} starts late, and has stepped by step {frame.step}"
            self._waiting = None


_CAUSES = {
    "missed": (
        "the optimizer's step does not apply its gradient",
        "Check that the optimizer writes into the weight itself. If the weight is not contiguous, make it so.",
    ),
    "idle": ("its optimizer does not step", "Call `step()` on every optimizer."),
    "undone": (
        "each update is undone before the next step",
        "Look for a `load_state_dict` or a copy into the weight inside the training loop.",
    ),
}


class AllFrozen(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        if self.is_news(self.twice_running(["all"] * (frame.number("update.weights", 1) == 0))):
            message = "the optimizer holds only frozen weights, so no weight is ever updated"
            advice = "Give the optimizer the weights that have `requires_grad`, or unfreeze those that it has."
            yield fault(frame, "weight-never-moves", message, advice, None)


class StateNotLoaded(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        if "update.state_skipped" in frame.metrics and self.is_news(["all"]):
            message = "the checkpoint holds the optimizer's state, but the resume has not loaded it"
            advice = "Load into the result of `get_optimizer_state_dict`; a new optimizer's `state_dict()` is empty."
            yield fault(frame, "optimizer-state-not-loaded", message, advice, None)


class MastersNotCopied(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._checksum, self._since = math.nan, 0

    def check(self, frame: Frame) -> Iterator[Finding]:
        if "model.checksum" not in frame.metrics:
            return
        checksum, masters_move = frame.number("model.checksum"), (frame.series("update.ratio").values > _SEEN).any()
        if checksum != self._checksum or not masters_move:
            self._checksum, self._since = checksum, frame.step
        if frame.step - self._since >= _STILL_STEPS and self.is_news(["model"]):
            message = "the model's weights have gradients and never move: the optimizer updates only copies of them"
            advice = "Copy the master weights into the model after each update."
            yield fault(frame, "weight-never-moves", message, advice, None)


class ZeroRate(Rule):
    """A group that has never had a learning rate is frozen on purpose, if another group learns."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._highest: dict[str, float] = {}
        self._steps: collections.Counter[str] = collections.Counter()  # by group, at zero
        self._ignores_rate = False

    def check(self, frame: Frame) -> Iterator[Finding]:
        if not (rates := frame.named("lr")):
            return
        for group, rate in rates.items():
            self._highest[group] = highest = max(rate, self._highest.get(group, 0.0))
            self._steps[group] = self._steps[group] + 1 if rate <= _NOTHING * highest else 0
        if not any(rates.values()) and (frame.series("update.ratio").values > 0).any():
            self._ignores_rate = True  # the optimizer sets its own step size
        stopped = [group for group in rates if self._steps[group] >= max(_ZERO_STEPS, _ZERO_SHARE * frame.step)]
        ended = [group for group in stopped if self._highest[group] > 0]
        if self._ignores_rate or not stopped:
            return
        steps = min(self._steps[group] for group in ended or stopped)
        advice = _SCHEDULE_ADVICE
        evidence = {"groups": stopped, "since": frame.step - steps + 1}
        if len(stopped) == len(rates):
            if self.is_news(["all"]):
                rate = max(rates.values())
                message = f"the learning rate has been {'zero' if rate >= 0 else 'negative'} for {steps} steps"
                advice = advice if ended else "Set a learning rate, and advance its schedule after each update."
                yield fault(frame, "learning-rate-zero", f"{message}, and training goes on", advice, None, **evidence)
        elif not all(self._steps[group] for group in rates) and self.is_news(ended):
            message = f"the learning rate of group {some_of(ended)} has been zero for {steps} steps"
            yield warning(fault(frame, "learning-rate-zero", message, advice, None, **evidence))


class Rebound(Rule):
    """Past its end, a cosine climbs back the way it came. A restart jumps, and a cyclic schedule climbs evenly."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._rates: collections.deque[float] = collections.deque(maxlen=2 * _MIRRORED + 1)
        self._highest = 0.0
        self._end: int | None = None  # the step at which the schedule has turned

    def check(self, frame: Frame) -> Iterator[Finding]:
        rates, rate = self._rates, max(frame.series("lr").values, default=math.nan)
        if math.isnan(rate) or (rates and rate == rates[-1]):
            return
        self._end = self._end if rates and rate > rates[-1] else None
        rates.append(rate)
        self._highest = max(self._highest, rate)
        if len(rates) == rates.maxlen and min(rates) == rates[_MIRRORED] <= _NEARLY_NOTHING * self._highest:
            before, after = list(rates)[_MIRRORED::-1], list(rates)[_MIRRORED:]
            is_mirrored = all(before[k - 1] <= after[k] <= before[k + 1] for k in range(1, _MIRRORED))
            is_curved = after[-1] - after[-2] > _CURVED * (after[1] - after[0])
            self._end = frame.step - _MIRRORED if is_mirrored and is_curved else None
        if self._end is not None and frame.step - self._end >= _ZERO_SHARE * frame.step and self.is_news(["all"]):
            message = f"the learning rate reached zero at step {self._end}, and climbs again: its schedule has run out"
            yield fault(frame, "learning-rate-zero", message, _SCHEDULE_ADVICE, None, since=self._end)


class StaleCasts(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._times: collections.Counter[str] = collections.Counter()

    def check(self, frame: Frame) -> Iterator[Finding]:
        if not (stale := frame.series("weight.stale").names) or not frame.series("lr").values.any():
            return
        self._times.update(stale)
        weights = self.order.of_weights(name for name in stale if self._times[name] > 1)
        if self.is_news(weights):
            yield fault(
                frame,
                "stale-autocast",
                f"{some_of(weights)} is updated, but the forward pass uses a stale cast of its old values",
                "End the outermost `autocast` block before `optimizer.step()`, or call `torch.clear_autocast_cache()` "
                "after it. If the script casts the weight itself, do so in every pass.",
                owner_of(weights[0]),
                weights=weights,
            )
