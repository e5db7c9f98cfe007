"""One look at a job each second: what is wrong with it just now, and what has begun or ended since the last look."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterator
from typing import Any, Literal

from trainprobe.analysis.watch.heartbeats import Cluster, Source
from trainprobe.common.spans import format_spans
from trainprobe.common.units import duration_text
from trainprobe.findings import Finding, worst_first
from trainprobe.store.run.live import Heartbeat, Pace

_LOOKS_TO_RAISE = {"straggler": 2, "slow-down": 3}  # the ranks' windows do not end together
_LOOKS_TO_RESOLVE = 3
_GIVING_UP_PATIENCES = 12
_REMEMBERED = 200
_Key = tuple[Any, ...]
PATIENCE_SECONDS = 5.0
_LEAD_SHARE, _LEAD_SECONDS = 0.2, 0.01
_SLOWER = 1.3
_HANG_PATIENCES = 12
_NAMED = 20  # ranks or nodes for one code
_LOG = "Read its log, or run `trainprobe diagnose`."
_STACKS = "`trainprobe watch RUN --stacks` shows where each rank is."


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

    def current(self) -> list[Finding]:
        """In the order of the last look, which has the cause first. It may have been seen after what it has caused."""
        return [self.active[key] for key in dict.fromkeys([*self._seen, *self.active]) if key in self.active]

    def findings(self) -> list[Finding]:
        return worst_first([*self.current(), *(own for key, own in self.raised.items() if key not in self.active)])


def _text(seconds: float) -> str:
    return duration_text(seconds * 1e9)


def _about(heartbeat: Heartbeat, code: str, message: str, advice: str, **evidence: object) -> Finding:
    file, line, evidence = heartbeat.file or None, heartbeat.line or None, {"host": heartbeat.host, **evidence}
    return Finding(
        "error", code, message, advice, heartbeat.rank, heartbeat.step, file=file, line=line, evidence=evidence
    )


def detect(cluster: Cluster, patience: float = PATIENCE_SECONDS) -> list[Finding]:
    """A rank that has stopped explains every other symptom, and a straggler explains a slow-down."""
    running = cluster.running()
    failed = (heartbeat for heartbeat in cluster.heartbeats.values() if heartbeat.state == "failed")
    first = min(failed, key=lambda heartbeat: (heartbeat.activity == "communication", heartbeat.time), default=None)
    findings = _silent(cluster, running, patience)
    if first is not None and first.activity == "communication":
        # It has lost another rank, and that one comes first.
        causes = [*_left(cluster, first), *_held_up(running, patience, "the others have given up")]
        findings = [*causes, *(own for own in findings if own.rank not in {cause.rank for cause in causes})]
        findings.append(_about(first, "rank-failed", f"rank {first.rank} has failed in a collective", _LOG))
    elif first is not None:
        findings.insert(0, _about(first, "rank-failed", f"rank {first.rank} has failed", _LOG))
    elif [own.code for own in findings] == ["job-silent"]:  # a watchdog or a user may have ended a hang
        findings[:0] = _stalled(running, patience)
    if not findings and not any(heartbeat.is_capturing for heartbeat in running):
        paces = [(beat, beat.pace) for beat in running if beat.pace is not None and beat.pace.low_step]
        findings = list(_stalled(running, patience)) or list(_stragglers(paces)) or list(_slow_down(paces))
    return findings + _alarms(cluster)


def _left(cluster: Cluster, victim: Heartbeat) -> list[Finding]:
    ended = (own for own in cluster.heartbeats.values() if own.state == "finished" and own.time < victim.time)
    return [
        _about(own, "rank-failed", f"rank {own.rank} has ended while other ranks were still training", _LOG)
        for own in sorted(ended, key=lambda own: own.time)[:1]
    ]


def _held_up(running: list[Heartbeat], patience: float, others: str) -> Iterator[Finding]:
    late = [own for own in running if own.activity != "communication" and own.activity_age > patience]
    for heartbeat in late[:_NAMED]:
        doing = "waited for a batch" if heartbeat.activity == "data" else "been in one step"
        message = f"rank {heartbeat.rank} has {doing} for {_text(heartbeat.step_age)}, and {others}"
        yield _about(heartbeat, "stalled-rank", message, _STACKS, seconds=heartbeat.step_age)


def _silent(cluster: Cluster, running: list[Heartbeat], patience: float) -> list[Finding]:
    """A profiler holds the interpreter's lock while it writes, and so stops the heartbeat."""
    silent = collections.defaultdict(list)
    for heartbeat in running:
        limit = max(patience, 3 * heartbeat.interval) * (_HANG_PATIENCES if heartbeat.is_capturing else 1)
        if cluster.silence(heartbeat.rank) > limit:
            silent[heartbeat.host].append(heartbeat)
    if not silent:
        return []
    # Heartbeats stop within an interval of each other, so a node's are judged together.
    beating = {heartbeat.host for heartbeat in running if cluster.silence(heartbeat.rank) <= 2.5 * heartbeat.interval}
    hosts = {heartbeat.host for heartbeat in cluster.heartbeats.values()}
    if not beating and len(running) == len(cluster.heartbeats):
        message = f"no rank has sent a heartbeat for {_text(min(cluster.silence(p.rank) for p in running))}"
        return [
            Finding("error", "job-silent", message, "The job was killed or stopped, or its disk cannot be reached.")
        ]
    findings = []
    for host, heartbeats in list(silent.items())[:_NAMED]:
        if host not in beating and len(hosts) > 1:
            ranks = format_spans(heartbeat.rank for heartbeat in running if heartbeat.host == host)
            silence = _text(cluster.silence(heartbeats[0].rank))
            message = f"node {host} is lost: rank {ranks} has sent no heartbeat for {silence}"
            advice = "Check the node's power, its network, and its kernel's log."
            findings.append(Finding("error", "lost-node", message, advice, evidence={"host": host, "ranks": ranks}))
            continue
        for heartbeat in heartbeats[:_NAMED]:
            message = (
                f"rank {heartbeat.rank} on {host} has sent no heartbeat for {_text(cluster.silence(heartbeat.rank))}"
            )
            advice = "Its process is stopped, dead, or in one long call that holds the interpreter's lock."
            findings.append(_about(heartbeat, "stalled-rank", message, advice))
    return findings[:_NAMED]


def _stalled(running: list[Heartbeat], patience: float) -> Iterator[Finding]:
    """Until the pace is known, a long wait may be another rank's compilation."""
    usual = [heartbeat.pace.step for heartbeat in running if heartbeat.pace is not None]
    limit = max(patience, 2 * statistics.median(usual)) if usual else patience * _HANG_PATIENCES
    if not (waiting := [own for own in running if own.activity == "communication" and own.activity_age > limit]):
        return
    yield from _held_up(running, limit, f"{len(waiting):,} other(s) wait")
    if len(waiting) == len(running) and (least := min(p.activity_age for p in waiting)) > limit * _HANG_PATIENCES:
        message = f"every rank has waited in a collective for {_text(least)}"
        yield Finding("error", "job-stalled", message, f"They may be in different collectives: {_STACKS}")


def _stragglers(paces: list[tuple[Heartbeat, Pace]]) -> Iterator[Finding]:
    if len(paces) < 2:
        return
    step, own, data = (statistics.median_low(getattr(pace, n) for _, pace in paces) for n in ("step", "own", "data"))
    waiting = statistics.median_high(pace.communication for _, pace in paces)
    least = max(_LEAD_SHARE * step, _LEAD_SECONDS)
    slow = [(heartbeat, pace) for heartbeat, pace in paces if pace.low_own - own > least < waiting - pace.communication]
    for heartbeat, pace in sorted(slow, key=lambda pair: -pair[1].own)[:_NAMED]:
        lead, is_starved = pace.own - own, pace.data - data > (pace.own - own) / 2
        yield _about(
            heartbeat,
            "straggler",
            f"rank {heartbeat.rank} on {heartbeat.host} is slow: it {'waits for data' if is_starved else 'computes'} "
            f"{_text(lead)} per step longer than the others, which wait for it",
            f"`trainprobe watch RUN --profile 5` shows why{', but check its storage first' * is_starved}.",
            lead_seconds=lead,
        )


def _slow_down(paces: list[tuple[Heartbeat, Pace]]) -> Iterator[Finding]:
    known = [(pace, pace.usual_step) for _, pace in paces if pace.usual_step]
    if not known:
        return
    low, usual = statistics.median(pace.low_step for pace, _ in known), statistics.median(own for _, own in known)
    if low > _SLOWER * usual and low - usual > _LEAD_SECONDS:
        step, data, communication = (
            statistics.median(getattr(pace, name) for pace, _ in known) for name in ("step", "data", "communication")
        )
        yield Finding(
            "warning",
            "slow-down",
            f"a step takes {_text(step)}, up from {_text(usual)}; of that, {_text(data)} is data "
            f"and {_text(communication)} communication",
            "`trainprobe watch RUN --profile 5` shows why.",
            evidence={"seconds": step, "usual_seconds": usual},
        )


def _alarms(cluster: Cluster) -> list[Finding]:
    """The monitor's own findings. Replicas have the same ones."""
    found: dict[tuple[str, int | None, str | None], Finding] = {}
    for heartbeat in cluster.heartbeats.values():
        for alarm in heartbeat.alarms:
            if (key := (alarm.code, alarm.step, alarm.module)) not in found and len(found) < _NAMED:
                found[key] = Finding("error", alarm.code, alarm.message, alarm.advice, heartbeat.rank, *key[1:])
                found[key].evidence["source"] = "monitor"
    return list(found.values())
