"""Judging what no recorded call made: weights, batches, the optimizer's state, and what earlier steps left."""

from __future__ import annotations

import functools
import math

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.weights import Samples, samples_of_update, update_bound
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import parse_arguments

_NO_STATE = ("weight", "gradient", "update")


class Sources:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._weights = [
            {name: n for n, name in reversed(list(enumerate(side.tensors.name))) if name and side.tensors.call[n] < 0}
            for side in (pair.bench, pair.target)
        ]
        for side in (pair.bench, pair.target):
            side.measure_source = functools.partial(self._judge_by_name, side)

    def _judge_by_name(self, side: Side, tensor: int) -> None:
        """A weight that only unpaired calls use."""
        pair, name = self._pair, side.tensors.name[tensor]
        if name in self._weights[0] and name in self._weights[1]:
            link = Link(name, self._weights[0][name], self._weights[1][name])
            gap = pair.distance(link)
            if gap is not None and gap.mismatch != "shape" and not pair.is_settled(link):
                self.judge(link, gap, pair.position)
        elif name and pair.number and side.tensors.requires_grad[tensor]:
            side.set_error(tensor, self._drift_of_unpaired(side, tensor))

    def _drift_of_unpaired(self, side: Side, tensor: int) -> float:
        """A matrix drifts as the paired ones do. A vector's gradient may be pure noise, and so its whole update."""
        if len(side.tensors.shape[tensor]) > 1:
            return float(self._drift_of_matrices * side.tensors.norm[tensor])
        if (call := side.updates.get(side.tensors.name[tensor])) is None:
            return 0.0
        return self._pair.number * update_bound(side.step, call, abs(samples_of_update(side.step, call)["update"]))

    @functools.cached_property
    def _drift_of_matrices(self) -> float:
        pair, (ours, theirs) = self._pair, self._weights
        matrices = (name for name, n in theirs.items() if name in ours and len(pair.target.tensors.shape[n]) > 1)
        gaps = (pair.distance(Link(name, ours[name], theirs[name])) for name in matrices)
        return max((gap.relative for gap in gaps if gap is not None and not gap.is_gross), default=0.0)

    def judge(self, link: Link, gap: Distance, consumer: int) -> None:
        pair = self._pair
        explained = self._explained(link, gap)
        is_quantised = not pair.number and pair.target.tensors.dtype[link.target].startswith("float8")
        has_other_scale = is_quantised and pair.is_scaled(link, gap, explained)
        pair.accept(link, gap)
        if not (has_other_scale or pair.exceeds(gap, explained)):
            return
        ours, theirs, calls = pair.bench.tensors, pair.target.tensors, pair.target.calls
        name = theirs.name[link.target] or ours.name[link.bench]
        if name and (resumed := resumed_run(pair)):
            detail = f"only the {resumed} was resumed, and {name} differs"
            origin = Origin.at(Cause.RESUMED, pair.target, consumer, detail, phase=Phase.WEIGHT)
        elif name or theirs.role[link.target] is Role.PARAMETER:
            origin = Origin.at(Cause.WEIGHT, pair.target, consumer, phase=Phase.WEIGHT)
            origin.module = name.rpartition(".")[0] if name else origin.module
        elif calls.kind[consumer] == Kind.SAVED:
            origin = Origin.at(Cause.SAVED, pair.target, consumer)
            name = str(parse_arguments(calls.args[consumer]).get("name"))
        else:
            origin = Origin.at(Cause.INPUT, pair.target, consumer, phase=Phase.INPUT)
        origin.tensor = name or link.name
        pair.with_evidence(origin, link, gap, explained)
        # What first appears inside a module, or beside a weight, is no batch. The host may have made it from results.
        is_inside = calls.parent[consumer] >= 0 or any(theirs.name[n] for n in calls.inputs[consumer])
        origin.follows_from_any_error |= origin.cause is Cause.INPUT and is_inside
        pair.report(origin)

    def _explained(self, link: Link, gap: Distance) -> float:
        pair, (_, b, t) = self._pair, link
        ours, theirs, history = pair.bench.tensors, pair.target.tensors, pair.tally.weights
        name, norm = theirs.name[t], float(ours.norm[b])
        rounding = 2 * pair.precision.allowed([ours.dtype[b]], [theirs.dtype[t]]) * norm
        if name and ours.name[b]:
            drift = history.allowance(name, pair.number, norm)
            if pair.number and not history.has_seen(name) and theirs.role[t] is Role.PARAMETER:
                drift = self._drift_without_history(name, gap, norm) if len(theirs.shape[t]) > 1 else drift
            history.observe(name, pair.number, gap.absolute * gap.doubt, norm)
            return rounding + drift
        if Role.CARRIED in (ours.role[b], theirs.role[t]) or (pair.number and ours.requires_grad[b]):
            return math.inf
        # Preprocessing rounds too, and the script may have fed back what the model computed.
        return 2 * rounding + th.ESCAPE_GAIN * pair.tally.escaped * norm if is_float(ours.dtype[b]) else 0.0

    def _drift_without_history(self, name: str, gap: Distance, norm: float) -> float:
        """Earlier steps were not recorded, so only a wholly different weight is known to be wrong."""
        pair = self._pair
        limit = th.PARTED_WEIGHT if pair.precision.working == FLOAT32 else th.PARTED_NARROW_WEIGHT
        if gap.relative > limit and not pair.disturbed:
            message = f"{name} already differs by {gap.relative:.1e} at step {pair.number}, when it is first compared"
            pair.doubt("parted-earlier", message, "Record both runs from step 0, or from a checkpoint that they share.")
        return th.GROSS * norm


def resumed_run(pair: StepPair) -> str | None:
    """The run whose optimizer has stepped before its first step, if only one has."""
    sides = [side for side in (pair.bench, pair.target) if Kind.UPDATE in side.calls.kind]
    stepped = [side.name for side in sides if _has_state(side, side.calls.kind.index(Kind.UPDATE))]
    return stepped[0] if not pair.number and len(sides) == 2 and len(stepped) == 1 else None


def _has_state(side: Side, call: int) -> bool:
    """Moments start at zero. A master copy of the weight, or a constant, is no sign of earlier steps."""
    samples = samples_of_update(side.step, call)
    return any(
        np.ptp(values) > 0 and not np.allclose(values, samples["weight"], rtol=th.SAME_WEIGHTS)
        for values in _state(samples).values()
    )


def _state(samples: Samples) -> Samples:
    return {name: values for name, values in samples.items() if name not in _NO_STATE}


def judge_state(pair: StepPair, t: int) -> Origin | None:
    """As an update begins."""
    bench, target, b = pair.bench, pair.target, pair.target.partner[t]
    name, ours, theirs = target.calls.output_names[t][0], *map(samples_of_update, (bench.step, target.step), (b, t))
    dtypes = [_dtypes(side, call) for side, call in ((bench, b), (target, t))]
    shared = [key for key in _state(theirs) if key in ours and len(ours[key]) == len(theirs[key])]
    explained = pair.tally.weights.state_allowance(name, pair.number)
    errors = {key: _relative(ours[key], theirs[key]) for key in (*shared, "gradient") if key in ours and key in theirs}
    rounding = max(unit(dtype) for each in dtypes for dtype in each.values())
    pair.tally.weights.observe_state(
        name, pair.number, sum(errors.values()) + rounding if "gradient" in errors else math.inf
    )
    detail, error = "", 1.0
    if lower := [key for key in shared if unit(dtypes[1][key]) > unit(dtypes[0][key])]:
        # A job that keeps its weights in a lower dtype throughout keeps their state in it too.
        if dtypes[0]["weight"] == dtypes[1]["weight"]:
            detail, error = str(Difference(f"`{lower[0]}`", dtypes[0][lower[0]], dtypes[1][lower[0]])), errors[lower[0]]
    elif bench.calls.op[b] != target.calls.op[t] or pair.disturbed:
        return None
    elif bool(_state(ours)) != bool(_state(theirs)) and (_has_state(bench, b) or _has_state(target, t)):
        detail = f"only the {'benchmark' if _state(ours) else 'target'} has any"
    elif wrong := [key for key in shared if _mostly_differ(ours[key], theirs[key], explained)]:
        detail, error = f"`{wrong[0]}` differs, though the earlier gradients agree", errors[wrong[0]]
    if not detail:
        return None
    origin = Origin.at(Cause.STATE, target, t, detail)
    origin.tensor, origin.error = name, error
    return origin


def _dtypes(side: Side, call: int) -> dict[str, str]:
    named = zip(side.calls.input_names[call], side.calls.inputs[call], strict=False)
    return {name.removeprefix("sample."): side.tensors.dtype[n] for name, n in named if name.startswith("sample.")}


def _relative(ours: np.ndarray, theirs: np.ndarray) -> float:
    if len(ours) != len(theirs):
        return math.inf
    return float(np.linalg.norm(ours - theirs) / (max(np.linalg.norm(ours), np.linalg.norm(theirs)) or 1.0))


def _mostly_differ(ours: np.ndarray, theirs: np.ndarray, explained: float) -> bool:
    sizes = np.maximum(np.abs(ours), np.abs(theirs))
    if explained == math.inf or (active := np.count_nonzero(sizes)) < th.FEW_SAMPLES:
        return False
    limit = max(th.STATE_ERROR, th.STATE_GROWTH * explained)
    return bool(np.count_nonzero(np.abs(ours - theirs) > limit * sizes) > active / 2)
