"""What the detectors share."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity, Place
from trainprobe.analysis.profile.trace.intervals import Array
from trainprobe.findings import Severity


def opportunity(
    costs: Costs,
    code: str,
    message: str,
    advice: str,
    savings: Array,
    place: Place,
    *,
    ceiling: Severity = "error",
    is_waiting: bool = False,
    usual_share: float = 0.01,
    **evidence: Any,
) -> Opportunity:
    """`savings` has an entry for each chosen step."""
    by_step = dict(zip(costs.timeline.numbers.tolist(), map(round, savings.clip(min=0).tolist()), strict=True))
    return Opportunity(code, message, advice, by_step, place, evidence, ceiling, is_waiting, usual_share)


def each_step(costs: Costs, count: float) -> int:
    return round(count / len(costs.timeline.numbers))
