"""The rules inside the job."""

from __future__ import annotations

import collections

from trainprobe.analysis.monitor.rules import RankRules
from trainprobe.errors import notify, printable
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_TIMES_TOLD = 10  # for each code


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
