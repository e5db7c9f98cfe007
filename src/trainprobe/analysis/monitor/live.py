"""Applying the rules to one rank's steps. The job does so as it trains, and the analysis does so again."""

from __future__ import annotations

import collections

import numpy as np

from trainprobe.analysis.monitor.data import RepeatedBatches, SameOrder, StaleRollouts
from trainprobe.analysis.monitor.layers import Order
from trainprobe.analysis.monitor.rules import (
    CollapsedRouting,
    LostUpdates,
    NeverZeroed,
    NoGradient,
    NonFinite,
    NotOptimized,
    SkippedSteps,
    Underflow,
    Vanishing,
)
from trainprobe.analysis.monitor.scales import GradientScale
from trainprobe.analysis.monitor.spikes import Spikes
from trainprobe.analysis.monitor.updates import (
    AllFrozen,
    MastersNotCopied,
    NeverMoves,
    Rebound,
    StaleCasts,
    StateNotLoaded,
    ZeroRate,
)
from trainprobe.errors import notify, printable
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_EVERY_STEP = (
    *(NonFinite, SkippedSteps, Spikes, NoGradient, ZeroRate, Rebound, StaleCasts, StateNotLoaded),
    *(RepeatedBatches, SameOrder, StaleRollouts),
)
_EVERY_SAMPLE = (
    *(Underflow, Vanishing, GradientScale, NotOptimized, NeverMoves, MastersNotCopied, LostUpdates, NeverZeroed),
    *(AllFrozen, CollapsedRouting),
)
_TIMES_TOLD = 10  # for each code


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


def tell(finding: Finding) -> None:
    notify(printable(f"step {finding.step}, rank {finding.rank}: {finding.message} [{finding.code}]. {finding.advice}"))


class Observer:
    def __init__(self, rank: int) -> None:
        self._rules = RankRules(rank)
        self._told: collections.Counter[str] = collections.Counter()

    def __call__(self, frame: Frame) -> list[Finding]:
        findings = self._rules.check(frame)
        for finding in findings:
            self._told[finding.code] += 1
            if self._told[finding.code] <= _TIMES_TOLD:
                tell(finding)
        return findings
