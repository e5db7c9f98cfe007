"""Weights that are one in only one of the runs: fused, as those of queries, keys and values may be, or tied."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.distance import Distance, distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.marginals import Vector, added_up, stretch
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.sharding import ShardedStep

_WEIGHT, _GRADIENT = 0, 1  # their places among an update's inputs


class _Updates(NamedTuple):
    """One run's updates of a fused weight, or of its parts."""

    side: Side
    calls: list[int]

    def tensors(self, place: int) -> list[int]:
        return [self.side.calls.inputs[call][place] for call in self.calls]

    def norm(self, place: int) -> float:
        return math.hypot(*(self.side.tensors.norm[tensor] for tensor in self.tensors(place)))


class FusedWeights:
    def __init__(self, pair: StepPair, regions: Regions) -> None:
        self._pair, self._regions = pair, regions

    def judge(self) -> set[str]:
        """Their gradients and their optimizer's settings. Returns the names of the weights that were judged."""
        pair, names = self._pair, set[str]()
        for fused, split in ((pair.bench, pair.target), (pair.target, pair.bench)):
            free = [name for name in split.trained if name in split.updates and name not in fused.trained]
            for name in (name for name in fused.trained if name in fused.updates and name not in split.trained):
                if parts := _parts(fused, split, name, [part for part in free if part not in names]):
                    names.update([name, *parts])
                    both = _Updates(fused, [fused.updates[name]]), _Updates(split, [split.updates[p] for p in parts])
                    self._judge(*(both if fused.is_benchmark else both[::-1]))
        for side in (pair.bench, pair.target) if names else ():
            for call, kind in enumerate(side.calls.kind):
                side.accounted[call] |= (
                    kind in (Kind.GRADIENT, Kind.UPDATE) and side.calls.output_names[call][0] in names
                )
        return names

    def _judge(self, ours: _Updates, theirs: _Updates) -> None:
        pair, t = self._pair, theirs.calls[0]
        likely, slack = self._regions.predict(ours.tensors(_GRADIENT), theirs.tensors(_GRADIENT))
        norm, explained = ours.norm(_GRADIENT) or 1.0, likely * max(slack, th.FUSED_SLACK)
        error = max(abs(ours.norm(_GRADIENT) - theirs.norm(_GRADIENT)), self._rows_apart(ours, theirs))
        settings = [
            difference
            for first in ours.calls
            for second in theirs.calls
            for difference in arguments.differences(pair.bench.calls.args[first], pair.target.calls.args[second])
            if difference.is_given_in_both
            and difference.changes_formula
            and difference.gap > th.ESCAPE_GAIN * pair.tally.escaped
        ]
        if pair.exceeds(Distance(error, error / norm), explained) and not pair.disturbed:
            origin = Origin.at(Cause.REDUCTION, pair.target, t, phase=Phase.BACKWARD)
            origin.error, origin.expected = error / norm, explained / norm
        elif settings:
            origin = Origin.at(Cause.ARGUMENT, pair.target, t, str(settings[0]))
        else:
            return
        origin.tensor = pair.target.calls.output_names[t][0]
        pair.report(origin)

    @functools.cached_property
    def _steps(self) -> dict[str, ShardedStep]:
        return {side.name: ShardedStep(side.step.folder) for side in (self._pair.bench, self._pair.target)}

    def _rows_apart(self, ours: _Updates, theirs: _Updates) -> float:
        """The gradients' distance by their rows' sums, if the weights' own show that the parts lie end to end."""
        gaps = []
        for place in (_WEIGHT, _GRADIENT):
            first, second = self._rows(ours, place), self._rows(theirs, place)
            if first is None or second is None or len(first) != len(second):
                return 0.0
            gaps.append(float(np.linalg.norm(first - second)))
        return gaps[_GRADIENT] if gaps[_WEIGHT] <= th.SAME_WEIGHTS * ours.norm(_WEIGHT) else 0.0

    def _rows(self, updates: _Updates, place: int) -> Vector | None:
        step, tensors = self._steps[updates.side.name], updates.tensors(place)
        shapes = [step.tensors.shape[tensor] for tensor in tensors]
        cell, pieces = stretch(sum(shape[0] for shape in shapes)), []
        for tensor, shape in zip(tensors, shapes, strict=True):
            if len(shape) != 2 or shape[0] % cell or (marginals := step.marginals(tensor)) is None:
                return None
            pieces.append(added_up(marginals.rows, cell // stretch(shape[0])))
        return np.concatenate(pieces)


def _parts(fused: Side, split: Side, name: str, free: list[str]) -> list[str]:
    """Weights beside it in the other run, next to each other in order of use, that have its size and norm together."""
    whole, parent = fused.term(fused.trained[name], name), "".join(name.rsplit(".", 2)[:-2])
    terms = (split.term(split.trained[part], part) for part in free if part.startswith(parent))
    near = [
        term
        for term in terms
        if len(term.shape) == len(whole.shape) or (len(whole.shape) == 3 and term.shape == whole.shape[1:])
    ]
    for start in range(len(near)):
        stop = start + 1
        while stop < len(near) and sum(term.size for term in near[start:stop]) < whole.size:
            stop += 1
        parts = near[start:stop]
        is_alike = math.isclose(math.hypot(*(term.norm for term in parts)), whole.norm, rel_tol=th.SAME_WEIGHTS)
        is_transposed = len(whole.shape) == 2 and parts[0].shape == whole.shape[::-1]
        if (
            (len(parts) > 1 or is_transposed)
            and sum(term.size for term in parts) == whole.size
            and (is_alike or len(whole.shape) < 2)
        ):
            return [term.name for term in parts]
    return []


def find_tie(pair: StepPair) -> dict[int, Origin]:
    """By the target's call at which it first shows."""
    for tied, untied in ((pair.bench, pair.target), (pair.target, pair.bench)):
        for name, tensor in untied.trained.items():
            if name in tied.trained or len(untied.tensors.shape[tensor]) < 2:
                continue
            user = next((call for call in range(untied.calls.count) if tensor in untied.calls.inputs[call]), None)
            if user is not None and (other := _twin(tied, untied, tensor, user)):
                detail = (
                    f"`{name}` is tied to `{other}` in the {tied.name}, and is a separate weight in the {untied.name}"
                )
                origin = Origin.at(Cause.TIED, untied, user, detail, phase=Phase.WEIGHT)
                origin.module = name.rpartition(".")[0]
                return {user if untied is pair.target else max(0, *untied.partner[: user + 1]): origin}
    return {}


def _twin(tied: Side, untied: Side, tensor: int, user: int) -> str:
    """A weight that both runs have, and that the other run uses in this one's place or that holds its values."""
    partner = untied.partner[user]
    in_its_place = {tied.tensors.name[n] for n in tied.calls.inputs[partner]} if partner >= 0 else set()
    for name, other in tied.trained.items():
        if name in untied.trained and tied.tensors.shape[other] == untied.tensors.shape[tensor]:
            gap = distance(tied.tensors, other, untied.tensors, tensor)
            is_equal = (
                gap is not None and gap.relative < th.TIED_VALUES and tied.term(other, "").crest > th.CONSTANT_CREST
            )
            if is_equal or (name in in_its_place and untied.trained[name] not in untied.calls.inputs[user]):
                return name
    return ""
