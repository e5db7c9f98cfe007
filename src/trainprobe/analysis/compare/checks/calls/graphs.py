"""Judging what enters and leaves a MindSpore graph, where no pair of calls shows it: the batch and the statistics."""

from __future__ import annotations

import math

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import COMPILED, Kind, Phase, Role


def _graphs(side: Side) -> list[int]:
    """The calls that hold a whole model."""
    calls = side.calls
    if COMPILED not in side.step.notes or not side.step.is_mindspore:
        return []
    return [
        call
        for call in side.calls_of(Kind.OPAQUE)
        if calls.phase[call] == Phase.FORWARD and any(side.tensors.name[tensor] for tensor in calls.inputs[call])
    ]


def _link(side: Side, name: str, own: int, other: int) -> Link:
    return Link(name, own, other) if side.is_benchmark else Link(name, other, own)


def check_batches(pair: StepPair) -> None:
    """A graph takes the whole batch at once. The other run's calls take its parts one by one, and so none pairs."""
    for side, other in ((pair.target, pair.bench), (pair.bench, pair.target)):
        graphs = [call for call in _graphs(side) if side.partner[call] < 0]
        if not graphs or _graphs(other):
            continue
        batch = [tensor for tensor, role in enumerate(other.tensors.role) if role is Role.INPUT]
        for call in graphs:
            for name, tensor in zip(side.calls.input_names[call], side.calls.inputs[call], strict=False):
                if side.tensors.role[tensor] is Role.INPUT:
                    _check_input(pair, side, call, [_link(side, name, tensor, candidate) for candidate in batch])


def _check_input(pair: StepPair, side: Side, graph: int, candidates: list[Link]) -> None:
    ours, theirs = pair.bench.tensors, pair.target.tensors
    gaps = [
        (link, gap)
        for link in candidates
        if is_float(ours.dtype[link.bench]) == is_float(theirs.dtype[link.target])
        and (gap := pair.distance(link)) is not None
        and gap.mismatch != "shape"
    ]
    if not gaps:
        return
    link, gap = min(gaps, key=lambda found: (bool(found[1].mismatch), found[1].relative))
    rounding = pair.precision.allowed([ours.dtype[link.bench]], [theirs.dtype[link.target]])
    explained = th.ESCAPE_GAIN * (rounding + pair.tally.escaped) * ours.norm[link.bench]
    # A compiled function may prepare its batch itself, so there the results must differ too.
    may_prepare = side.calls.op[graph].startswith("mindspore.jit(")
    if pair.exceeds(gap, explained) and (not may_prepare or _losses_differ(pair) or _wrong_statistics(pair)):
        origin = Origin.at(Cause.INPUT, side, graph, phase=Phase.INPUT)
        origin.tensor = link.name
        pair.report(pair.with_evidence(origin, link, gap, explained))
        pair.accept(link, gap)  # what follows has inherited it
        pair.tally.parted = True  # and so have the gradients, unseen


def _losses_differ(pair: StepPair) -> bool:
    ours, theirs = (
        [loss for call in side.calls_of(Kind.LOSS) for loss in side.calls.inputs[call][:1]]
        for side in (pair.bench, pair.target)
    )
    gaps = (pair.distance(Link("loss", b, t)) for b, t in zip(ours, theirs, strict=False))
    return any(gap is not None and gap.relative > _leeway(pair) for gap in gaps)


def _leeway(pair: StepPair) -> float:
    """The relative error that a result of a graph may have."""
    ours, theirs = pair.bench.first_named, pair.target.first_named
    weights = [name for name in ours.keys() & theirs.keys() if pair.bench.tensors.requires_grad[ours[name]]]
    gaps = [pair.distance(Link(name, ours[name], theirs[name])) for name in weights]
    drift = max((gap.relative for gap in gaps if gap is not None), default=0.0)
    return (
        th.GRAPH_ROUNDINGS * max(pair.precision.working, *pair.precision.products.values())
        + th.GRAPH_AMPLIFICATION * drift
    )


def _statistics(pair: StepPair) -> list[tuple[Link, Distance, float]]:
    """What a graph has written, with the error that is explained."""
    sides = pair.bench, pair.target
    graphs = [_graphs(side) for side in sides]
    if not any(graphs):
        return []
    firsts, lasts = [side.first_named for side in sides], [side.last_named for side in sides]
    written = {
        name
        for side, calls, last in zip(sides, graphs, lasts, strict=True)
        for name, tensor in last.items()
        if side.tensors.call[tensor] in calls
    }
    names = [name for name in lasts[1] if name in written and name in lasts[0]]
    is_random = any(side.calls.random_state[c] for side, calls in zip(sides, graphs, strict=True) for c in calls)
    leeway, norm, found = _leeway(pair), pair.bench.tensors.norm, []
    for name in names:
        link = Link(name, lasts[0][name], lasts[1][name])
        gap, before = pair.distance(link), pair.distance(Link(name, firsts[0][name], firsts[1][name]))
        if gap is None or before is None:
            continue
        is_unseen = any(
            side.tensors.call[last[name]] < 0 and (calls or side.step.level != "api")
            for side, calls, last in zip(sides, graphs, lasts, strict=True)
        )
        # A running mean may be all noise, so the variance beside it gives the scale.
        scale = max(norm[lasts[0][other]] for other in names if other.rpartition(".")[0] == name.rpartition(".")[0])
        found.append((link, gap, math.inf if is_unseen or is_random else before.absolute + leeway * scale))
    return found


def _wrong_statistics(pair: StepPair) -> list[tuple[Link, Distance, float]]:
    return [found for found in _statistics(pair) if pair.exceeds(*found[1:])]


def check_statistics(pair: StepPair) -> None:
    """Running statistics change no loss in training, so nothing else would show them."""
    for link, gap, explained in _statistics(pair):
        if not pair.disturbed and pair.exceeds(gap, explained):
            in_target = pair.target.tensors.call[link.target]
            writer = (pair.target, in_target) if in_target >= 0 else (pair.bench, pair.bench.tensors.call[link.bench])
            origin = Origin.at(Cause.STATISTIC, *writer)
            origin.module, origin.tensor = link.name.rpartition(".")[0], link.name
            pair.report(pair.with_evidence(origin, link, gap, explained))
        pair.accept(link, gap)
