"""The rules about what a job trains on: batches that repeat, and rollouts from weights that are never updated."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Iterator

from trainprobe.analysis.monitor.layers import Order, some_of
from trainprobe.analysis.monitor.rules import Rule, fault, warning
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_STRETCHES, _REGULAR = 4, 0.8  # of repeats, and the share of them that must have one lag; chance has many
_LONG_STRETCH, _NEW_AFTER = 8, 4
_STALE_STEPS, _PERIODS = 20, 2
_RELATED = 0.1  # the distance from the trained weights within which a model may be an older copy


@dataclasses.dataclass
class _Loader:
    """A repeat counts once a new batch follows it. Without one, the data has begun again or is one fixed batch."""

    lags: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # of the stretches
    lag: int = 0  # of the latest stretch of repeats
    length: int = 0
    new: int = 0  # batches since then

    def regular_lag(self, lag: int) -> int:
        """Takes the next batch's, and gives the one with which the loader repeats itself, or 0."""
        if lag < 0:
            self.lag = self.length = self.new = 0
        elif lag:
            self.length = self.length + 1 if lag == self.lag and not self.new else 1
            self.lag, self.new = lag, 0
        elif self.length:
            self.new += 1
            self.lags[self.lag] += self.new == 1
            is_usual = self.lags[self.lag] >= max(_STRETCHES, _REGULAR * self.lags.total())
            is_long = self.length >= _LONG_STRETCH and self.new == _NEW_AFTER and self.lag > 1
            return self.lag if is_usual or is_long else 0
        return 0


class RepeatedBatches(Rule):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._loaders: dict[str, _Loader] = collections.defaultdict(_Loader)
        self._streams: set[str] = set()

    def check(self, frame: Frame) -> Iterator[Finding]:
        self._streams.update(frame.series("loader.stream").names)
        for name, value in frame.named("loader.lag").items():
            loader = name.partition(".")[0]
            lag = self._loaders[loader].regular_lag(int(value) if abs(value) < 2**31 else 0)
            if lag and self.is_news([str(loader in self._streams)]):
                when = "twice in a row" if lag == 1 else f"again {lag} batches later"
                finding = fault(
                    frame,
                    "repeated-batches",
                    f"batches repeat within an epoch: the data loader gives the same batch {when}",
                    "Give each loader worker its own seed and its own part of the data; see `get_worker_info()`.",
                    None,
                    lag=lag,
                )
                yield warning(finding) if loader in self._streams else finding


class SameOrder(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        if "loader.same_order" in frame.metrics and self.is_news(["all"]):
            message = "the sampler shuffles, but this epoch has the order of the last one"
            advice = "Call `sampler.set_epoch(epoch)` before each epoch, and do not seed the generator anew."
            yield fault(frame, "same-order", message, advice, None)


class StaleRollouts(Rule):
    """A copy may be updated only now and then. So a finding is taken back if the first update comes after all."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._since: dict[str, tuple[float, int, float]] = {}  # a weight's checksum, its first step, and its gap then
        self._first_gap: float | None = None
        self._period = 0  # the longest wait for an update
        self._finding: Finding | None = None

    def check(self, frame: Frame) -> Iterator[Finding]:
        if not (checksums := frame.named("rollout.checksum")):
            return
        gaps, merged = frame.named("rollout.gap"), frame.named("rollout.merged")
        if self._first_gap is None:
            self._first_gap = statistics.median(gaps.values()) if gaps else _RELATED
        stale = []
        for name, checksum in checksums.items():
            known, since, gap = self._since.setdefault(name, (checksum, frame.step, gaps.get(name, 0.0)))
            if known != checksum:
                self._note_update(name, since, frame.step)
                self._since[name] = checksum, frame.step, gaps.get(name, 0.0)
            elif name in merged or name not in gaps or gaps[name] > gap:
                stale.append(name)
        patience = max(_STALE_STEPS, _PERIODS * self._period)
        stale = [name for name in stale if frame.step - self._since[name][1] >= patience]
        if not stale or self._finding is not None or self._first_gap > _RELATED:
            return
        steps = frame.step - self._since[stale[0]][1]
        self._finding = fault(
            frame,
            "rollout-not-updated",
            f"the model that generates has kept {some_of(stale)} for {steps} steps, while training went on",
            "Copy every trained weight into the rollout model before it generates.",
            owner_of(stale[0]),
            weights=stale,
        )
        # One that was never seen to equal the trained model may be a teacher of the same family.
        yield warning(self._finding) if self._first_gap and not self._period else self._finding

    def _note_update(self, name: str, since: int, step: int) -> None:
        self._period, finding = max(self._period, step - since), self._finding
        if finding is not None and name == finding.evidence["weights"][0]:
            finding.severity, finding.code, finding.advice = "info", "rollout-lags", ""
            finding.message = f"the model that generates kept its weights from step {since}, and had new ones by {step}"
            self._finding = None
