"""The optimizer's state, which outlives a step: whether it is there, its dtype, and its sampled values."""

from __future__ import annotations

import math

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.weights import Samples, samples_of_update
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import unit
from trainprobe.store.run.schema import Kind

_NO_STATE = ("weight", "gradient", "update")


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
    return bool(
        np.count_nonzero(np.abs(ours - theirs) > max(th.STATE_ERROR, th.STATE_GROWTH * explained) * sizes) > active / 2
    )
