"""A large part of a step without compute, for which no other advice accounts."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from trainprobe.analysis.profile.job import Job, Rank
from trainprobe.analysis.profile.summary import IDLE_CAUSES
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.findings import Finding, Severity

_WARNING, _ERROR = 0.25, 0.5  # of a step
_IDLE_ADVICE = {
    "queued": "Its next kernel had been launched already. Look for a wait on another stream or device, another "
    "process on the same device, or work that the profiler does not record.",
    "unknown": "The profile does not show what the host did meanwhile. Profile its activity too, as "
    "`trainprobe profile` does.",
}
_HOST_ADVICE = "The host issues the work late. `trainprobe profile` shows which line it is executing."
_PARTS = {
    "idle": ("device-idle", "the device is idle", ""),
    "exposed": (
        "communication-bound",
        "the device communicates without computing",
        "There is too little compute to hide it. Raise the micro-batch, shard over fewer ranks, or keep the group "
        "inside a node, and check the links' bandwidth.",
    ),
    "copies": (
        "copy-bound",
        "the device copies data without computing",
        "Copy less, or on another stream while it computes.",
    ),
}


def _mean(rank: Rank, part: str) -> float:
    steps = rank.steps.values()
    if part == "idle":
        return statistics.fmean(max(sum(step.idle.values()) - step.overhead, 0) for step in steps)
    return statistics.fmean(step.idle.get(part, 0) if part in IDLE_CAUSES else getattr(step, part) for step in steps)


def unexplained(job: Job, findings: Sequence[Finding], step_time: float) -> list[Finding]:
    explained = sum(finding.evidence["saving_ms"] for finding in findings) * 1e6
    found = []
    for part, (code, says, advice) in _PARTS.items():
        # The others' communication includes their wait for the rank that has least.
        rank = (min if part == "exposed" else max)(job.ranks.values(), key=lambda rank: _mean(rank, part))
        time, is_on_host = _mean(rank, part), rank.facts.device == "cpu"
        share = min(time / step_time, 1)
        # On a CPU, Python's own time between two operators counts as idle.
        if share < (_ERROR if is_on_host else _WARNING) or explained > time / 2:
            continue
        message = f"{says} for {duration_text(time)} per step ({share:.0%})"
        evidence = {"saving_ms": milliseconds(time - explained), "share": round((time - explained) / step_time, 4)}
        if part == "idle":
            cause = max(IDLE_CAUSES, key=lambda cause: _mean(rank, cause))
            message, advice = f"{message}, mostly counted as `{cause}`", _IDLE_ADVICE.get(cause, _HOST_ADVICE)
        may_wait_for_absent = part == "exposed" and len(job.ranks) < job.world_size
        is_sure = share >= _ERROR and rank.is_whole and not (is_on_host or may_wait_for_absent)
        severity: Severity = "error" if is_sure else "warning"
        if part != "exposed" or not any(f.code == "poor-overlap" and f.severity == severity for f in findings):
            found.append(Finding(severity, code, message, advice, rank.number, evidence=evidence))
    return found
