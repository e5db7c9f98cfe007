"""Runs every detector on one rank."""

from __future__ import annotations

from trainprobe.analysis.profile.advice import ascend, communication, fusion, host
from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity


def find_opportunities(costs: Costs) -> list[Opportunity]:
    opportunities = [
        *host.starved_loader(costs),
        *host.collector_pauses(costs),
        *host.recompilation(costs),
        *host.python_stall(costs),
        *host.needless_syncs(costs),
        *host.pageable_copies(costs),
        *fusion.unfused_optimizer(costs),
        *fusion.unfused_sequences(costs),
        *host.slow_host_calls(costs),
        *host.late_launches(costs),
        *communication.waits(costs),
    ]
    if costs.events.facts.device == "npu":
        opportunities += [*ascend.cpu_fallbacks(costs), *ascend.format_conversions(costs), *ascend.idle_cube(costs)]
    return [found for found in opportunities if any(found.savings.values()) or found.ceiling == "info"]
