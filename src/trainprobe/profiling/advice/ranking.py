"""From what each rank could save to what the job could, as findings."""

from __future__ import annotations

import collections
import re
import statistics
from typing import Any

from trainprobe.findings import Finding, Severity
from trainprobe.profiling.advice import peers
from trainprobe.profiling.advice.unexplained import unexplained
from trainprobe.profiling.job import Job
from trainprobe.profiling.summary import Chance
from trainprobe.spans import format_spans
from trainprobe.units import duration_text, milliseconds

_SHARES: dict[Severity, float] = {"error": 0.10, "warning": 0.03, "info": 0.01}  # of a step
_ORDER = list(_SHARES)
_OCCASIONAL_BY_NATURE = ("gc-pauses",)


def advise(job: Job) -> list[Finding]:
    by_code: dict[str, dict[int, Chance]] = collections.defaultdict(dict)
    for number, rank in job.ranks.items():
        for chance in sorted(rank.chances, key=lambda chance: -sum(chance.savings.values())):
            known = by_code[chance.code].setdefault(number, chance)
            known.savings = chance.savings | known.savings  # from another window of steps
    chances = peers.across_ranks(job, by_code)
    step_time = job.step_time - statistics.fmean(step.overhead for step in job.steps)
    step_time = max(step_time, job.step_time / 2, 1)
    findings = [found for by_rank in chances.values() if by_rank and (found := _finding(job, by_rank, step_time))]
    return sorted(
        [*findings, *unexplained(job, findings, step_time)], key=lambda finding: -finding.evidence["saving_ms"]
    )


def _job_savings(job: Job, by_rank: dict[int, Chance]) -> dict[int, float]:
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


def _finding(job: Job, by_rank: dict[int, Chance], step_time: float) -> Finding | None:
    savings = _job_savings(job, by_rank)
    saving = statistics.fmean(savings.values())
    totals = {rank: sum(chance.savings.values()) for rank, chance in by_rank.items()}
    # A wait is described from the rank that waits least: the others' includes their wait for it.
    rank = (min if next(iter(by_rank.values())).is_waiting else max)(totals, key=totals.__getitem__)
    chance, share = by_rank[rank], min(saving / step_time, 1)
    earned = next((severity for severity, least in _SHARES.items() if share >= least), None)
    if share < chance.usual_share and chance.ceiling != "info":
        return None
    worst_step = max(savings, key=savings.__getitem__)
    is_once = len(savings) > 2 and savings[worst_step] > 0.8 * sum(savings.values())
    is_doubtful = (is_once and chance.code not in _OCCASIONAL_BY_NATURE) or not job.ranks[rank].is_whole
    limits: list[Severity] = [earned or "info", chance.ceiling, "warning" if is_doubtful else "error"]
    severity = max(limits, key=_ORDER.index)
    message = chance.message + (f" (almost all in step {worst_step})" if is_once else "")
    if saving:
        message += f"; about {duration_text(saving)} a step to save ({share:.0%})"
    affected = [number for number, total in totals.items() if total >= totals[rank] / 2]
    evidence: dict[str, Any] = {"saving_ms": milliseconds(saving), "share": round(share, 4)}
    site = re.fullmatch(r"(.+):(\d+)", chance.place.site)
    return Finding(
        severity,
        chance.code,
        message,
        chance.advice,
        rank,
        worst_step,
        chance.place.module or None,
        chance.place.op or None,
        site[1] if site else None,
        int(site[2]) if site else None,
        evidence | {"ranks": format_spans(affected)} | chance.evidence,
    )
