"""A cast or a sum passes its inputs' differences on exactly, and sketches are linear. What is left is its own error."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance, between
from trainprobe.analysis.compare.error_model.terms import Allowance
from trainprobe.numerics.dtypes import unit
from trainprobe.store.run.schema import Kind, Role

_SUMS = ("add", "sub", "rsub")
_MULTIPLES = ("to", "clone", "contiguous", "neg", "mul", "div")  # of their one tensor
_DTYPES = {"float64", "float32", "bfloat16"}  # the others underflow at ordinary values


def own_error(pair: StepPair, t: int, result: Link, gap: Distance) -> tuple[Distance, float] | None:
    """The part of the difference that did not come in, and what rounding explains. None unless it is too large."""
    ours, theirs, calls = pair.bench.tensors, pair.target.tensors, pair.target.calls
    name, source = canonical(calls.op[t]), calls.forward[t] if calls.forward[t] >= 0 else t
    is_linear = name in _SUMS or (name in _MULTIPLES and len(calls.inputs[source]) == 1)
    if not is_linear or calls.kind[t] != Kind.API or gap.mismatch or ours.size[result.bench] < th.LINEAR_FIT_SIZE:
        return None
    inputs, shape = pair.inputs(t), ours.shape[result.bench]
    tensors = [(side, n) for link in (result, *inputs) for side, n in ((ours, link.bench), (theirs, link.target))]
    if not 0 < len(inputs) == len(calls.inputs[t]) or any(
        side.shape[n] != shape
        or side.dtype[n] not in _DTYPES
        or side.role[n] is Role.UNREAD
        or side.nans[n] + side.infs[n] + side.extremes[n]
        for side, n in tensors
    ):
        return None
    norm = float(ours.norm[result.bench])
    terms = math.hypot(*(ours.norm[link.bench] for link in inputs)) if name in _SUMS else norm
    rounding = math.hypot(max(unit(side.dtype[n]) for side, n in tensors), gap.blur / (norm or 1.0))
    explained = pair.limits(result, Allowance(rounding * max(norm, terms))).of_an_origin
    if not pair.exceeds(gap, explained):
        return None
    values = ours.sketch[[link.bench for link in (result, *inputs)]].astype(np.float64)
    # A write through a view changes only a part, and an added number is no multiple of anything.
    if _rest(values, shape, norm).absolute > explained:
        return None
    rest = _rest(theirs.sketch[[link.target for link in (result, *inputs)]] - values, shape, norm)
    return (rest, explained) if pair.exceeds(rest, explained) else None


def _rest(sketches: NDArray[np.float64], shape: tuple[int, ...], norm: float) -> Distance:
    """Of the first, beside the nearest sum of multiples of the others."""
    if not np.isfinite(sketches).all():
        return Distance(0.0, 0.0)
    factors = np.linalg.lstsq(sketches[1:].T, sketches[0], rcond=None)[0]
    return between(sketches[0], factors @ sketches[1:], shape, norm)
