"""Which calls of two dumps correspond. Their numbers are ignored: one extra call would shift the rest."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.align.sequences import align
from trainprobe.analysis.compare.checks.dumps.gaps import Gap, gap_between
from trainprobe.analysis.compare.readers.checkpoints import plain_name
from trainprobe.analysis.compare.readers.dumps import LossScale, relative_scale, take_out_scaling
from trainprobe.formats.msprobe_dump import Dump, Dumped, DumpedCall

Tensors = list[tuple[Dumped, Dumped]]


@dataclasses.dataclass
class Pair:
    bench: DumpedCall
    target: DumpedCall
    position: int  # in the target
    inputs: list[Gap]
    parameters: list[Gap]
    outputs: list[Gap]
    lone: tuple[list[DumpedCall], list[DumpedCall]]  # what only the benchmark, and only the target, called just before


def pair_calls(
    bench: Dump, target: Dump, mapping: Mapping
) -> tuple[list[Pair], tuple[list[DumpedCall], list[DumpedCall]], LossScale]:
    """The pairs in the target's order, the lone calls after the last one, and the target's relative loss scale."""
    scales = [take_out_scaling(dump) for dump in (bench, target)]
    partner = _partners(bench, target, mapping)
    taken, after = set(partner.values()), collections.defaultdict(list)
    waiting: list[DumpedCall] = []
    for b, call in enumerate(bench.calls):
        if b in taken:
            after[b], waiting = waiting, []
        else:
            waiting.append(call)
    paired = [(bench.calls[b], target.calls[t]) for t, b in sorted(partner.items())]
    loss_scale = relative_scale((bench, target), scales, paired)
    scale = loss_scale.ratio
    pairs: list[Pair] = []
    lone: list[DumpedCall] = []
    for t, theirs in enumerate(target.calls):
        if t not in partner:
            lone.append(theirs)
            continue
        ours, factor = bench.calls[partner[t]], 1.0 if theirs.direction == "forward" else scale
        if theirs.direction == "parameters_grad":
            results = _by_name(ours.outputs, theirs.outputs)
        elif theirs.direction == "backward" and ours.op != theirs.op:
            results = _by_values(ours.outputs, theirs.outputs, scale)
        else:
            results = _by_place(ours.outputs, theirs.outputs)
        inputs, outputs = _gaps(_by_place(ours.inputs, theirs.inputs), factor), _gaps(results, factor)
        parameters = _gaps(_by_name(ours.parameters, theirs.parameters), 1.0)
        pairs.append(Pair(ours, theirs, t, inputs, parameters, outputs, (after[partner[t]], lone)))
        lone = []
    return pairs, (waiting, lone), loss_scale


def _partners(bench: Dump, target: Dump, mapping: Mapping) -> dict[int, int]:
    ours, theirs = ([n for n, call in enumerate(dump.calls) if call.direction == "forward"] for dump in (bench, target))
    has_modules = "L1" not in (bench.level, target.level)

    def key(call: DumpedCall, module: str) -> tuple[Hashable, ...]:
        identity = (call.is_module, module if has_modules else "", "" if call.is_module else canonical(call.op))
        return identity, call.source, tuple(tensor.shape for tensor in call.outputs[:1] + call.inputs[:1])

    left = [key(bench.calls[b], bench.calls[b].module) for b in ours]
    right = [key(target.calls[t], mapping.bench_name(target.calls[t].module)) for t in theirs]

    def score(i: int, j: int) -> float:
        if left[i][0] != right[j][0]:
            return 0.0
        a, b = bench.calls[ours[i]], target.calls[theirs[j]]
        return 1.0 + 2 * (left[i][1] == right[j][1]) + (left[i][2] == right[j][2]) + 4 * _agree(a, b) + 8 * a.is_module

    partner = {theirs[j]: ours[i] for i, j in align(left, right, score)}
    forward = {target.calls[t].name: bench.calls[b].name for t, b in partner.items()}
    followers = {(call.direction, call.forward): b for b, call in enumerate(bench.calls) if call.direction != "forward"}
    for t, call in enumerate(target.calls):
        if (b := followers.pop((call.direction, forward.get(call.forward, "")), None)) is not None:
            partner[t] = b
    return partner


def _agree(ours: DumpedCall, theirs: DumpedCall) -> bool:
    if not (ours.outputs and theirs.outputs):
        return False
    a, b = ours.outputs[0], theirs.outputs[0]
    return a.size == b.size and all(
        math.isclose(x or 0, y or 0, rel_tol=th.ALIKE) for x, y in ((a.norm, b.norm), (a.max, b.max))
    )


def _gaps(pairs: Tensors, scale: float) -> list[Gap]:
    return [gap for ours, theirs in pairs if (gap := gap_between(ours, theirs, scale)) is not None]


def _by_name(ours: list[Dumped], theirs: list[Dumped]) -> Tensors:
    named = {plain_name(tensor.name): tensor for tensor in theirs}
    return [(tensor, named[name]) for tensor in ours if (name := plain_name(tensor.name)) in named]


def _by_place(ours: list[Dumped], theirs: list[Dumped]) -> Tensors:
    """An argument may be given by keyword in one dump, or stand elsewhere in the other framework."""
    names, sizes = ([sorted(getattr(t, trait) for t in side) for side in (ours, theirs)] for trait in ("name", "size"))
    if names[0] == names[1] or len(ours) != len(theirs):
        return [(a, b) for a, b in _by_name(ours, theirs) if names[0] == names[1] or a.size == b.size]
    if sizes[0] == sizes[1]:
        ours, theirs = (sorted(side, key=lambda tensor: -tensor.size) for side in (ours, theirs))
    return list(zip(ours, theirs, strict=True))


def _by_values(ours: list[Dumped], theirs: list[Dumped], scale: float) -> Tensors:
    """Two frameworks return a call's gradients in different orders, and not for the same inputs."""
    candidates = [
        (abs((a.norm or 0.0) - (b.norm or 0.0) / scale), i, j)
        for (i, a), (j, b) in itertools.product(enumerate(ours), enumerate(theirs))
        if a.size == b.size
    ]
    chosen: dict[int, int] = {}
    for _, i, j in sorted(candidates):
        if i not in chosen and j not in chosen.values():
            chosen[i] = j
    return [(ours[i], theirs[j]) for i, j in chosen.items()]
