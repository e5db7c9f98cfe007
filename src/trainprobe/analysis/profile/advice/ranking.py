"""From what each rank could save to what the job could, as findings."""

from __future__ import annotations

import collections
import re
import statistics
from collections.abc import Sequence
from typing import Any

from trainprobe.analysis.profile.advice import balance, peers
from trainprobe.analysis.profile.experts import Mixture
from trainprobe.analysis.profile.job import Job, Rank
from trainprobe.analysis.profile.pipeline.schedule import Pipeline
from trainprobe.analysis.profile.summary import IDLE_CAUSES, Opportunity
from trainprobe.common.spans import format_spans
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.findings import Finding, Severity

_SHARES: dict[Severity, float] = {"error": 0.10, "warning": 0.03, "info": 0.01}  # of a step
_ORDER = list(_SHARES)
_OCCASIONAL_BY_NATURE = ("gc-pauses",)
_WARNING, _ERROR = 0.25, 0.5  # of a step
_IDLE_ADVICE = {
    "queued": "Its next kernel had been launched already. Look for a wait on another stream or device, another "
    "process on the same device, or work that the profiler does not record.",
    "unknown": "The profile does not show what the host did meanwhile. Profile its activity too, as "
    "`trainprobe profile` does.",
}
_HOST_ADVICE = "The host issues the work late. The timeline of `trainprobe view` shows what it does meanwhile."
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


def advise(job: Job, pipeline: Pipeline | None, mixtures: list[Mixture]) -> list[Finding]:
    by_code: dict[str, dict[int, Opportunity]] = collections.defaultdict(dict)
    for number, rank in job.ranks.items():
        for opportunity in sorted(rank.opportunities, key=lambda opportunity: -sum(opportunity.savings.values())):
            known = by_code[opportunity.code].setdefault(number, opportunity)
            known.savings = opportunity.savings | known.savings  # from another window of steps
    opportunities = peers.across_ranks(job, by_code)
    balance.judge_experts(job, mixtures, opportunities)
    is_judged = pipeline is not None and balance.judge_pipeline(job, pipeline, opportunities)
    step_time = job.step_time - statistics.fmean(step.overhead for step in job.steps)
    step_time = max(step_time, job.step_time / 2, 1)
    findings = [found for by_rank in opportunities.values() if by_rank and (found := _finding(job, by_rank, step_time))]
    return sorted(
        [*findings, *unexplained(job, findings, step_time, is_judged)],
        key=lambda finding: -finding.evidence["saving_ms"],
    )


def _job_savings(job: Job, by_rank: dict[int, Opportunity]) -> dict[int, float]:
    """All ranks wait for the slowest, so the job gains only what the slowest one does."""
    savings: dict[int, float] = {}
    is_waiting = next(iter(by_rank.values())).is_waiting
    for step, ranks in peers.ranks_by_step(job).items():
        saved = {rank: by_rank[rank].savings.get(step, 0) if rank in by_rank else 0 for rank in ranks}
        # A rank of which only totals are known is taken to be like the others.
        known = [rank for rank in ranks if job.ranks[rank].heaviest] or list(ranks)
        if is_waiting:
            savings[step] = min(saved[rank] for rank in known)
        else:
            savings[step] = max(ranks[r].own for r in known) - max(ranks[r].own - saved[r] for r in known)
    return savings


def _finding(job: Job, by_rank: dict[int, Opportunity], step_time: float) -> Finding | None:
    savings = _job_savings(job, by_rank)
    saving = statistics.fmean(savings.values())
    totals = {rank: sum(opportunity.savings.values()) for rank, opportunity in by_rank.items()}
    # A wait is described from the rank that waits least: the others' includes their wait for it.
    rank = (min if next(iter(by_rank.values())).is_waiting else max)(totals, key=totals.__getitem__)
    opportunity, share = by_rank[rank], min(saving / step_time, 1)
    earned = next((severity for severity, least in _SHARES.items() if share >= least), None)
    if share < opportunity.usual_share and opportunity.ceiling != "info":
        return None
    worst_step = max(savings, key=savings.__getitem__)
    is_once = len(savings) > 2 and savings[worst_step] > 0.8 * sum(savings.values())
    is_doubtful = (is_once and opportunity.code not in _OCCASIONAL_BY_NATURE) or not job.ranks[rank].is_whole
    limits: list[Severity] = [earned or "info", opportunity.ceiling, "warning" if is_doubtful else "error"]
    severity = max(limits, key=_ORDER.index)
    message = opportunity.message + (f" (almost all in step {worst_step})" if is_once else "")
    if saving:
        message += f"; a fix would save about {duration_text(saving)} per step ({share:.0%})"
    affected = [number for number, total in totals.items() if total >= totals[rank] / 2]
    evidence: dict[str, Any] = {"saving_ms": milliseconds(saving), "share": round(share, 4)}
    site = re.fullmatch(r"(.+):(\d+)", opportunity.place.site)
    return Finding(
        severity,
        opportunity.code,
        message,
        opportunity.advice,
        rank,
        worst_step,
        opportunity.place.module or None,
        opportunity.place.op or None,
        site[1] if site else None,
        int(site[2]) if site else None,
        evidence | {"ranks": format_spans(affected)} | opportunity.evidence,
    )


def _mean(rank: Rank, part: str) -> float:
    if part != "idle":
        return rank.mean(part)
    return statistics.fmean(max(sum(step.idle.values()) - step.overhead, 0) for step in rank.steps.values())


def unexplained(job: Job, findings: Sequence[Finding], step_time: float, knows_bubble: bool) -> list[Finding]:
    """A large part of a step without compute, for which neither other advice nor a pipeline's schedule accounts."""
    explained = sum(finding.evidence["saving_ms"] for finding in findings) * 1e6
    found = []
    for part, (code, says, advice) in _PARTS.items():
        # The others' communication includes their wait for the rank that has least.
        rank = (min if part == "exposed" else max)(job.ranks.values(), key=lambda rank: _mean(rank, part))
        time, is_on_host = _mean(rank, part), rank.facts.device == "cpu"
        time -= rank.mean("bubble") if knows_bubble and part == "exposed" else 0
        share = min(time / step_time, 1)
        # On a CPU, Python's own time between two operators counts as idle.
        if share < (_ERROR if is_on_host else _WARNING) or explained > time / 2:
            continue
        message = f"{says} for {duration_text(time)} per step ({share:.0%})"
        evidence = {"saving_ms": milliseconds(time - explained), "share": round((time - explained) / step_time, 4)}
        if part == "idle":
            cause = max(IDLE_CAUSES, key=rank.mean)
            message, advice = f"{message}, mostly counted as `{cause}`", _IDLE_ADVICE.get(cause, _HOST_ADVICE)
        may_wait_for_absent = part == "exposed" and len(job.ranks) < job.world_size
        is_sure = share >= _ERROR and rank.is_whole and not (is_on_host or may_wait_for_absent)
        severity: Severity = "error" if is_sure else "warning"
        if part != "exposed" or not any(f.code == "poor-overlap" and f.severity == severity for f in findings):
            found.append(Finding(severity, code, message, advice, rank.number, evidence=evidence))
    return found
