"""The rules that judge one rank's steps. The job runs them as it trains, and the analysis runs them again."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.monitor.layers import Order
from trainprobe.analysis.monitor.rules.gradients import NeverZeroed, NoGradient, NotOptimized, Vanishing
from trainprobe.analysis.monitor.rules.precision import LostUpdates, NonFinite, SkippedSteps, Underflow
from trainprobe.analysis.monitor.rules.routing import CollapsedRouting
from trainprobe.analysis.monitor.rules.spikes import Spikes
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_EVERY_STEP = (NonFinite, SkippedSteps, Spikes, NoGradient)
_EVERY_SAMPLE = (Underflow, Vanishing, NotOptimized, LostUpdates, NeverZeroed, CollapsedRouting)


class RankRules:
    def __init__(self, rank: int) -> None:
        self._rank, self._order = rank, Order()
        self._every_step = [rule(self._order) for rule in _EVERY_STEP]
        self._every_sample = [rule(self._order) for rule in _EVERY_SAMPLE]

    def check(self, frame: Frame) -> list[Finding]:
        """What is new. A spike's finding comes a second time if the next step places it better."""
        self._order.learn(frame)
        rules = [*self._every_step, *self._every_sample] if frame.is_sample else self._every_step
        with np.errstate(all="ignore"):
            findings = [f for rule in rules[: 1 if "unfinished" in frame.metrics else None] for f in rule.check(frame)]
        for finding in findings:
            finding.rank = self._rank
        return findings
