"""Weights that the two runs hold in different forms: tied in one run only, or fused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trainprobe.accuracy import arguments
from trainprobe.accuracy.distance import Distance, distance
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.regions import Regions
from trainprobe.accuracy.side import Side
from trainprobe.accuracy.step_pair import StepPair
from trainprobe.margins import added_up, stretch
from trainprobe.store.schema import Kind, Phase, Role
from trainprobe.store.sharding import ShardedStep

_SAME_NORM = 1e-3
_SLACK = 2.0  # a row has one sum, so few rows are few samples


def _trained(side: Side) -> dict[str, int]:
    """Each weight that is trained, as it was first read."""
    tensors, found = side.tensors, dict[str, int]()
    for tensor, name in enumerate(tensors.name):
        if name and tensors.role[tensor] is Role.PARAMETER and tensors.requires_grad[tensor]:
            found.setdefault(name, tensor)
    return found


def find_tie(pair: StepPair) -> dict[int, Origin]:
    """Two weights of one run that are one in the other, by the target's call at which that first shows."""
    weights = _trained(pair.bench), _trained(pair.target)
    for tied, untied, shared, own in ((pair.bench, pair.target, *weights), (pair.target, pair.bench, *weights[::-1])):
        for name in (name for name in own if name not in shared and len(untied.tensors.shape[own[name]]) > 1):
            user = next((c for c in range(untied.calls.count) if own[name] in untied.calls.inputs[c]), None)
            other = next(_twins(tied, untied, shared, own, name, user), None) if user is not None else None
            if user is not None and other is not None:
                detail = f"`{name}` is `{other}` in the {tied.name}, and a weight of its own in the {untied.name}"
                origin = Origin.at(Cause.TIED, untied, user, detail, phase=Phase.WEIGHT)
                origin.module = name.rpartition(".")[0]
                return {user if untied is pair.target else _position_in_target(untied, user): origin}
    return {}


def _position_in_target(bench: Side, call: int) -> int:
    return next((bench.partner[earlier] for earlier in range(call, -1, -1) if bench.partner[earlier] >= 0), 0)


def _twins(
    tied: Side, untied: Side, shared: dict[str, int], own: dict[str, int], name: str, user: int
) -> Iterator[str]:
    """Weights that both runs have, and that the other run uses in this one's place or that hold its values."""
    shape, partner = untied.tensors.shape[own[name]], untied.partner[user]
    in_its_place = {tied.tensors.name[n] for n in tied.calls.inputs[partner]} if partner >= 0 else set()
    for other, tensor in shared.items():
        if other in own and tied.tensors.shape[tensor] == shape:
            gap = distance(tied.tensors, tensor, untied.tensors, own[name])
            is_used_here = other in in_its_place and own[other] not in untied.calls.inputs[user]
            if is_used_here or (gap is not None and gap.relative < 1e-5 and tied.term(tensor, "").crest > 1.5):
                yield other


def judge_fused(pair: StepPair, regions: Regions) -> set[str]:
    """Judge the gradients and optimizer settings of weights that one run has joined. Returns the names of them all."""
    weights, names = (_trained(pair.bench), _trained(pair.target)), set[str]()
    for fused, split, wholes, parts in ((pair.bench, pair.target, *weights), (pair.target, pair.bench, *weights[::-1])):
        free = {name: tensor for name, tensor in parts.items() if name not in wholes}
        groups = [
            (name, found)
            for name in wholes
            if name not in parts and (found := _parts(fused, split, name, wholes[name], free))
        ]
        if not groups:
            continue
        steps, updates = (
            (ShardedStep(fused.step.folder), ShardedStep(split.step.folder)),
            (_updates(fused), _updates(split)),
        )
        for name, found in groups:
            if name in updates[0] and all(part in updates[1] for part in found):
                names.update([name, *found])
                _judge_group(
                    pair, regions, (fused, split), steps, updates[0][name], [updates[1][part] for part in found]
                )
    return names


def _updates(side: Side) -> dict[str, int]:
    return {side.calls.output_names[call][0]: call for call, kind in enumerate(side.calls.kind) if kind == Kind.UPDATE}


def _parts(fused: Side, split: Side, name: str, whole: int, free: dict[str, int]) -> list[str]:
    """A run of the other's weights beside it, in order of use, that have its size and norm between them."""
    parent, kind = name.rsplit(".", 2)[0] if name.count(".") > 1 else "", len(fused.tensors.shape[whole])
    near = [part for part, n in free.items() if part.startswith(parent) and len(split.tensors.shape[n]) == kind]
    for start in range(len(near)):
        size, squares = 0, 0.0
        for stop, part in enumerate(near[start:], start + 1):
            size, squares = size + split.tensors.size[free[part]], squares + split.tensors.norm[free[part]] ** 2
            if size >= fused.tensors.size[whole]:
                is_alike = math.isclose(math.sqrt(squares), fused.tensors.norm[whole], rel_tol=_SAME_NORM)
                if size == fused.tensors.size[whole] and is_alike and stop - start > 1:
                    return near[start:stop]
                break
    return []


def _judge_group(
    pair: StepPair,
    regions: Regions,
    sides: tuple[Side, Side],
    steps: tuple[ShardedStep, ShardedStep],
    whole: int,
    parts: list[int],
) -> None:
    fused, split = sides
    updates = [(fused, [whole]), (split, parts)][:: 1 if fused.is_benchmark else -1]
    t = updates[1][1][0]
    ours, theirs = ([side.calls.inputs[call][1] for call in calls] for side, calls in updates)
    for side, calls in updates:
        for call in calls:
            side.accounted[call] = True
    allowance = regions.predict(ours, theirs)
    norms = [
        math.hypot(*(side.tensors.norm[n] for n in found))
        for side, found in ((pair.bench, ours), (pair.target, theirs))
    ]
    apart = _rows_apart(
        steps, *([side.calls.inputs[call] for call in calls] for side, calls in ((fused, [whole]), (split, parts)))
    )
    error = max(abs(norms[0] - norms[1]), apart)
    gap, limit = Distance(error, error / (norms[0] or 1.0)), allowance.likely * max(allowance.slack, _SLACK)
    settings = [
        difference
        for first in updates[0][1]
        for second in updates[1][1]
        for difference in arguments.differences(pair.bench.calls.args[first], pair.target.calls.args[second])
        if difference.is_given_in_both and difference.changes_formula and difference.gap > 4 * pair.tally.escaped
    ]
    origin = None
    if pair.exceeds(gap, limit) and not pair.disturbed:
        origin = Origin.at(Cause.REDUCTION, pair.target, t, phase=Phase.BACKWARD)
        origin.error, origin.expected = gap.relative, limit / (norms[0] or 1.0)
    elif settings:
        origin = Origin.at(Cause.ARGUMENT, pair.target, t, str(settings[0]))
    if origin is not None:
        origin.tensor = pair.target.calls.output_names[t][0]
        pair.report(origin)


def _rows_apart(
    steps: tuple[ShardedStep, ShardedStep], whole: list[Sequence[int]], parts: list[Sequence[int]]
) -> float:
    """The distance of the gradients by their rows' sums, if the weights' own show that the parts lie end to end."""
    gaps = []
    for place in (0, 1):  # the weight, then its gradient
        joined, pieces = steps[0].margins(whole[0][place]), [steps[1].margins(inputs[place]) for inputs in parts]
        heights = [steps[1].tensors.shape[inputs[place]][0] for inputs in parts]
        cell = stretch(sum(heights))
        if joined is None or None in pieces or any(height % cell for height in heights):
            return 0.0
        rows = np.concatenate([added_up(p.rows, cell // stretch(h)) for p, h in zip(pieces, heights, strict=True) if p])
        if len(rows) != len(joined.rows):
            return 0.0
        gaps.append((float(np.linalg.norm(rows - joined.rows)), float(np.linalg.norm(rows))))
    return gaps[1][0] if gaps[0][0] <= 0.05 * gaps[0][1] else 0.0
