"""From what each rank could save to what the job could, as findings."""

from __future__ import annotations

import collections
import re
import statistics
from typing import Any

from trainprobe.analysis.profile.advice import peers
from trainprobe.analysis.profile.advice.unexplained import unexplained
from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.summary import Opportunity
from trainprobe.common.spans import format_spans
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.findings import Finding, Severity

_SHARES: dict[Severity, float] = {"error": 0.10, "warning": 0.03, "info": 0.01}  # of a step
_ORDER = list(_SHARES)
_OCCASIONAL_BY_NATURE = ("gc-pauses",)


def advise(job: Job) -> list[Finding]:
    by_code: dict[str, dict[int, Opportunity]] = collections.defaultdict(dict)
    for number, rank in job.ranks.items():
        for opportunity in sorted(rank.opportunities, key=lambda opportunity: -sum(opportunity.savings.values())):
            known = by_code[opportunity.code].setdefault(number, opportunity)
            known.savings = opportunity.savings | known.savings  # from another window of steps
    opportunities = peers.across_ranks(job, by_code)
    step_time = job.step_time - statistics.fmean(step.overhead for step in job.steps)
    step_time = max(step_time, job.step_time / 2, 1)
    findings = [found for by_rank in opportunities.values() if by_rank and (found := _finding(job, by_rank, step_time))]
    return sorted(
        [*findings, *unexplained(job, findings, step_time)], key=lambda finding: -finding.evidence["saving_ms"]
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
