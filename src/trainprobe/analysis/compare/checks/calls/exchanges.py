"""Collectives. Each rank notes its own view; they are judged together once every rank has been read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference, group_size
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.checks.calls.tally import Exchange
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.step import parse_arguments


def note_exchange(
    pair: StepPair, regions: Regions, t: int, gaps: list[tuple[Link, Distance]], differences: list[Difference]
) -> None:
    bench, target = pair.bench, pair.target
    ours, theirs = bench.calls.inputs[target.partner[t]], target.calls.inputs[t]
    regions.predict(ours, theirs)
    parts = [n for n, name in zip(theirs, target.calls.input_names[t], strict=False) if name != "parameter"]
    rounding = pair.precision.allowed(bench.dtypes(ours), target.dtypes(parts))
    explained = sum(target.error(part) + 2 * rounding * target.tensors.norm[part] for part in parts)
    exchange = Exchange(*_key(pair, t), explained, 0.0, None)
    if gaps:
        link, gap = max(gaps, key=lambda found: found[1].absolute)
        exchange.error = gap.absolute / gap.doubt
        if pair.exceeds(gap, explained) and not pair.gradients_are_void:
            origin = Origin.at(Cause.EXCHANGE, target, t, *map(str, differences))
            exchange.origin = pair.placed(pair.with_evidence(origin, link, gap, explained))
            # Another rank's rounding may explain it; only a gross error is sure to be somebody's fault.
            pair.disturbed |= gap.is_gross
    pair.tally.exchanges.append(exchange)


def _key(pair: StepPair, t: int) -> tuple[Hashable, int]:
    """With the number of ranks that take part, or 0 if that is not known."""
    calls = pair.target.calls
    if calls.kind[t] == Kind.GRADIENT:
        return (pair.number, calls.micro_step[t], calls.output_names[t]), 0
    if canonical(calls.op[t]) in ("send", "recv"):
        return pair.number, 0
    values = parse_arguments(calls.args[t])
    group = str(values.get("group"))
    return (pair.number, str(values.get("sequence")), group), group_size(group)


def is_exchange(origin: Origin) -> bool:
    """DTensor's redistributions are collectives too, though only their two ends are seen."""
    return (
        origin.cause is Cause.EXCHANGE
        or origin.is_handed_over
        or (origin.cause is Cause.RESULT and origin.op.startswith("torch.distributed."))
    )


class Exchanges:
    """Joins the ranks' views. A collective is forgotten once its whole group has been read."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[Exchange, int]] = {}
        self._unexplained: dict[Hashable, Origin] = {}

    def add(self, exchange: Exchange) -> None:
        joined, count = self._open.pop(exchange.key, (None, 0))
        if joined is not None:
            worst = max(joined, exchange, key=lambda view: (view.origin is not None, view.error))
            exchange = dataclasses.replace(worst, explained=joined.explained + exchange.explained)
        if count + 1 == exchange.members:
            self._judge(exchange)
        else:
            self._open[exchange.key] = exchange, count + 1

    def unexplained(self) -> list[Origin]:
        """Those whose error no rank's input brought in."""
        while self._open:
            self._judge(self._open.popitem()[1][0])
        return list(self._unexplained.values())

    def _judge(self, exchange: Exchange) -> None:
        origin = exchange.origin
        if origin is not None and exchange.error > th.MARGIN * exchange.explained < math.inf:
            known = self._unexplained.get(origin.identity, origin)
            self._unexplained[origin.identity] = min(known, origin, key=lambda found: found.order)
