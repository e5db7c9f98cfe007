"""Collectives. Each rank notes its own view; they are judged together once every rank has been read."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable

from trainprobe.accuracy.arguments import Difference
from trainprobe.accuracy.distance import Distance
from trainprobe.accuracy.operators import canonical
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.regions import Regions
from trainprobe.accuracy.step_pair import MARGIN, Link, StepPair
from trainprobe.accuracy.tally import Exchange, Tally
from trainprobe.store.schema import Kind
from trainprobe.store.step import parse_arguments


def note_exchange(
    pair: StepPair, regions: Regions, t: int, gaps: list[tuple[Link, Distance]], differences: list[Difference]
) -> None:
    bench, target = pair.bench, pair.target
    ours, theirs = bench.calls.inputs[target.partner[t]], target.calls.inputs[t]
    regions.predict(ours, theirs)
    parts = [n for n, name in zip(theirs, target.calls.input_names[t], strict=False) if name != "parameter"]
    rounding = pair.precision.allowed(bench.dtypes(ours), target.dtypes(parts))
    explained = sum(target.error(part) + 2 * rounding * target.tensors.norm[part] for part in parts)
    exchange = Exchange(_key(pair, t), explained, 0.0, None)
    if gaps:
        link, gap = max(gaps, key=lambda found: found[1].absolute)
        exchange.error = gap.absolute / gap.doubt
        if pair.exceeds(gap, explained) and not pair.gradients_are_void:
            origin = Origin.at(Cause.EXCHANGE, target, t, *map(str, differences))
            exchange.origin = pair.placed(pair.with_evidence(origin, link, gap, explained))
            # Another rank's rounding may explain it; only a gross error is sure to be somebody's fault.
            pair.disturbed |= gap.is_gross
    pair.tally.exchanges.append(exchange)


def _key(pair: StepPair, t: int) -> Hashable:
    calls = pair.target.calls
    if calls.kind[t] == Kind.GRADIENT:
        return pair.number, calls.micro_step[t], calls.output_names[t]
    if canonical(calls.op[t]) in ("send", "recv"):
        return pair.number
    values = parse_arguments(calls.args[t])
    return pair.number, str(values.get("sequence")), str(values.get("group"))


def unexplained_exchanges(tallies: list[Tally]) -> list[Origin]:
    """Those whose error no rank's input brought in."""
    exchanges = [exchange for tally in tallies for exchange in tally.exchanges]
    explained: dict[Hashable, float] = collections.defaultdict(float)
    for exchange in exchanges:
        explained[exchange.key] += exchange.explained
    return [
        exchange.origin
        for exchange in exchanges
        if exchange.origin is not None and exchange.error > MARGIN * explained[exchange.key] < math.inf
    ]
