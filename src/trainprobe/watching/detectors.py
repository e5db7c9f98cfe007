"""What is wrong with a running job just now."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator

from trainprobe.findings import Finding
from trainprobe.spans import format_spans
from trainprobe.store.live import Pace, Pulse
from trainprobe.units import duration_text
from trainprobe.watching.cluster import Cluster

PATIENCE_SECONDS = 5.0
_LEAD_SHARE, _LEAD_SECONDS = 0.2, 0.01
_SLOWER = 1.3
_HANG_PATIENCES = 12
_NAMED = 20  # ranks or nodes for one code
_STACKS = "`trainprobe watch RUN --stacks` shows where each rank is."


def _text(seconds: float) -> str:
    return duration_text(seconds * 1e9)


def _about(pulse: Pulse, code: str, message: str, advice: str, **evidence: object) -> Finding:
    file, line, evidence = pulse.file or None, pulse.line or None, {"host": pulse.host, **evidence}
    return Finding("error", code, message, advice, pulse.rank, pulse.step, file=file, line=line, evidence=evidence)


def detect(cluster: Cluster, patience: float = PATIENCE_SECONDS) -> list[Finding]:
    """A rank that has stopped explains every other symptom, and a straggler explains a slow-down."""
    running = cluster.running()
    failed = [pulse for pulse in cluster.pulses.values() if pulse.state == "failed"]
    findings = [
        _about(pulse, "rank-failed", f"rank {pulse.rank} has failed", "Read its log, or run `trainprobe diagnose`.")
        for pulse in sorted(failed, key=lambda pulse: pulse.time)[:1]
    ]
    findings += _silent(cluster, running, patience)
    if not findings and not any(pulse.is_capturing for pulse in running):
        paces = [(pulse, pulse.pace) for pulse in running if pulse.pace is not None and pulse.pace.low_step]
        findings = list(_stalled(running, patience)) or list(_stragglers(paces)) or list(_slow_down(paces))
    return findings + _alarms(cluster)


def _silent(cluster: Cluster, running: list[Pulse], patience: float) -> list[Finding]:
    """A profiler holds the interpreter's lock while it writes, and so stops the pulse."""
    silent = collections.defaultdict(list)
    for pulse in running:
        limit = max(patience, 3 * pulse.interval) * (_HANG_PATIENCES if pulse.is_capturing else 1)
        if cluster.silence(pulse.rank) > limit:
            silent[pulse.host].append(pulse)
    if not silent:
        return []
    # Pulses stop within an interval of each other, so a node's are judged together.
    beating = {pulse.host for pulse in running if cluster.silence(pulse.rank) <= 2.5 * pulse.interval}
    hosts = {pulse.host for pulse in cluster.pulses.values()}
    if not beating and len(running) == len(cluster.pulses):
        message = f"no rank has given a sign for {_text(min(cluster.silence(p.rank) for p in running))}"
        return [
            Finding("error", "job-silent", message, "The job was killed or stopped, or its disk cannot be reached.")
        ]
    findings = []
    for host, pulses in list(silent.items())[:_NAMED]:
        if host not in beating and len(hosts) > 1:
            ranks = format_spans(pulse.rank for pulse in running if pulse.host == host)
            message = (
                f"node {host} is lost: rank {ranks} has given no sign for {_text(cluster.silence(pulses[0].rank))}"
            )
            advice = "Check the node's power, its network, and its kernel's log."
            findings.append(Finding("error", "lost-node", message, advice, evidence={"host": host, "ranks": ranks}))
            continue
        for pulse in pulses[:_NAMED]:
            message = f"rank {pulse.rank} on {host} has given no sign for {_text(cluster.silence(pulse.rank))}"
            advice = "Its process is stopped, dead, or in one long call that holds the interpreter's lock."
            findings.append(_about(pulse, "stalled-rank", message, advice))
    return findings[:_NAMED]


def _stalled(running: list[Pulse], patience: float) -> Iterator[Finding]:
    """Until the pace is known, a long wait may be another rank's compilation."""
    usual = [pulse.pace.step for pulse in running if pulse.pace is not None]
    limit = max(patience, 2 * statistics.median(usual)) if usual else patience * _HANG_PATIENCES
    waiting = [pulse for pulse in running if pulse.activity == "communication" and pulse.activity_age > limit]
    if not waiting:
        return
    absent = [pulse for pulse in running if pulse.activity != "communication" and pulse.activity_age > limit]
    for pulse in absent[:_NAMED]:
        doing = "waited for a batch" if pulse.activity == "data" else "been in one step"
        message = f"rank {pulse.rank} has {doing} for {_text(pulse.step_age)}, and {len(waiting):,} other(s) wait"
        yield _about(pulse, "stalled-rank", message, _STACKS, seconds=pulse.step_age)
    if len(waiting) == len(running) and (least := min(p.activity_age for p in waiting)) > limit * _HANG_PATIENCES:
        message = f"every rank has waited in a collective for {_text(least)}"
        yield Finding("error", "job-stalled", message, f"They may be in different ones: {_STACKS}")


def _stragglers(paces: list[tuple[Pulse, Pace]]) -> Iterator[Finding]:
    if len(paces) < 2:
        return
    step, own, data = (statistics.median_low(getattr(pace, n) for _, pace in paces) for n in ("step", "own", "data"))
    waiting = statistics.median_high(pace.communication for _, pace in paces)
    least = max(_LEAD_SHARE * step, _LEAD_SECONDS)
    slow = [(pulse, pace) for pulse, pace in paces if pace.low_own - own > least < waiting - pace.communication]
    for pulse, pace in sorted(slow, key=lambda pair: -pair[1].own)[:_NAMED]:
        lead, is_starved = pace.own - own, pace.data - data > (pace.own - own) / 2
        yield _about(
            pulse,
            "straggler",
            f"rank {pulse.rank} on {pulse.host} is slow: it {'waits for data' if is_starved else 'computes'} "
            f"{_text(lead)} a step longer than the others, which wait for it",
            f"`trainprobe watch RUN --profile 5` shows why{', but check its storage first' * is_starved}.",
            lead_seconds=lead,
        )


def _slow_down(paces: list[tuple[Pulse, Pace]]) -> Iterator[Finding]:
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
            f"a step takes {_text(step)}, where it took {_text(usual)}; of that, {_text(data)} is data "
            f"and {_text(communication)} communication",
            "`trainprobe watch RUN --profile 5` shows why.",
            evidence={"seconds": step, "usual_seconds": usual},
        )


def _alarms(cluster: Cluster) -> list[Finding]:
    """The monitor's own findings. Replicas have the same ones."""
    found: dict[tuple[str, int | None, str | None], Finding] = {}
    for pulse in cluster.pulses.values():
        for alarm in pulse.alarms:
            if (key := (alarm.code, alarm.step, alarm.module)) not in found and len(found) < _NAMED:
                found[key] = Finding("error", alarm.code, alarm.message, alarm.advice, pulse.rank, *key[1:])
                found[key].evidence["source"] = "monitor"
    return list(found.values())
