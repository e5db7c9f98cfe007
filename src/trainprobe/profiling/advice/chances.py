"""Runs every detector on one rank."""

from __future__ import annotations

from trainprobe.profiling.advice import ascend, communication, fusion, host
from trainprobe.profiling.costs import Costs
from trainprobe.profiling.summary import Chance


def find_chances(costs: Costs) -> list[Chance]:
    chances = [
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
        chances += [*ascend.cpu_fallbacks(costs), *ascend.format_conversions(costs), *ascend.idle_cube(costs)]
    return [found for found in chances if any(found.savings.values()) or found.ceiling == "info"]
