"""A mixture of experts that uses few of them."""

from __future__ import annotations

from collections.abc import Iterator

from trainprobe.analysis.monitor.layers import some_of
from trainprobe.analysis.monitor.rules.rule import Rule, fault
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_BUSIEST, _IDLE = 0.95, 0.5
_CHOICES = 8  # for each expert, were they even: with fewer, chance leaves experts idle


class CollapsedRouting(Rule):
    def check(self, frame: Frame) -> Iterator[Finding]:
        busiest, idle = frame.named("routing.busiest"), frame.named("routing.idle")
        routers = self.twice_running(
            name
            for name, choices in frame.named("routing.choices").items()
            if choices >= _CHOICES and (busiest.get(name, 0) >= _BUSIEST or idle.get(name, 0) >= _IDLE)
        )
        if self.is_news(routers):
            share, unused = busiest.get(routers[0], 0), idle.get(routers[0], 0)
            yield fault(
                frame,
                "routing-collapsed",
                f"{some_of(routers)} makes the same choice {share:.0%} of the time, and leaves {unused:.0%} of its "
                "experts idle",
                "Add or raise the balancing loss, and compute the router in float32.",
                routers[0],
                routers=routers,
                busiest=share,
                idle=unused,
            )
