"""One look at a job each second, and what has begun or ended since the last."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from trainprobe.analysis.watch.cluster import Cluster
from trainprobe.analysis.watch.detectors import PATIENCE_SECONDS, detect
from trainprobe.analysis.watch.heartbeats import Source
from trainprobe.findings import Finding, worst_first

_LOOKS_TO_RAISE = {"straggler": 2, "slow-down": 3}  # the ranks' windows do not end together
_LOOKS_TO_RESOLVE = 3
_GIVING_UP_PATIENCES = 12
_REMEMBERED = 200
_Key = tuple[Any, ...]


@dataclasses.dataclass
class Change:
    event: Literal["raised", "resolved"]
    finding: Finding


def _key(finding: Finding) -> _Key:
    if finding.evidence.get("source") == "monitor":
        return finding.code, finding.step, finding.module
    return finding.code, finding.rank, finding.evidence.get("host")


class Watcher:
    def __init__(
        self, source: Source, patience: float = PATIENCE_SECONDS, more: Callable[[bool], list[Finding]] = lambda _: []
    ) -> None:
        """Follows the heartbeats of `source`. A rank counts as stalled after `patience` seconds without progress.

        `more` gives the findings that no heartbeat holds. It is told whether the job is over.
        """
        self._more = more
        self.cluster = Cluster()
        self.active: dict[_Key, Finding] = {}
        self.raised: dict[_Key, Finding] = {}  # also those that have ended
        self._source, self._patience = source, patience
        self._seen: dict[_Key, int] = {}
        self._missed: dict[_Key, int] = {}

    def look(self, now: float | None = None, *, is_only_look: bool = False) -> list[Change]:
        self.cluster.update(self._source.heartbeats(), now)
        findings = [*detect(self.cluster, self._patience), *self._more(self.is_over)]
        found = {_key(finding): finding for finding in findings}
        self._seen = {key: self._seen.get(key, 0) + 1 for key in found}
        self._missed = {key: self._missed.get(key, 0) + 1 for key in self.active if key not in found}
        changes = []
        for key, finding in found.items():
            if key in self.active or is_only_look or self._seen[key] >= _LOOKS_TO_RAISE.get(finding.code, 1):
                changes += [] if key in self.active else [Change("raised", finding)]
                self.active[key] = self.raised[key] = finding
        for key in [key for key, looks in self._missed.items() if looks >= _LOOKS_TO_RESOLVE]:
            if (ended := self.active.pop(key)).evidence.get("source") != "monitor":
                changes.append(Change("resolved", ended))
        while len(self.raised) > _REMEMBERED:
            del self.raised[next(iter(self.raised))]
        return changes

    @property
    def is_over(self) -> bool:
        """Every rank has ended, or has long been silent."""
        cluster = self.cluster
        return bool(cluster.heartbeats) and all(
            cluster.silence(heartbeat.rank) > max(self._patience, heartbeat.interval) * _GIVING_UP_PATIENCES
            for heartbeat in cluster.running()
        )

    def findings(self) -> list[Finding]:
        return worst_first(self.raised.values())
