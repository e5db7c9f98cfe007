"""A norm's gradient has no part along its input. That holds whatever error came in, so it is a sharp test."""

from __future__ import annotations

import collections

import numpy as np

from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import unit
from trainprobe.store.run.schema import Kind, Phase

_LEAST_SHARE, _UNITS = 1e-4, 2.0  # of the gradient's length; the second in units of its dtype's rounding
_TIMES_THE_OTHER = 8.0
_FEWEST_ROWS = 4


def wrong_directions(pair: StepPair) -> dict[int, Origin]:
    """By the last backward call of each of the target's modules in which only one run has such a part."""
    bench, target, found = pair.bench, pair.target, dict[int, Origin]()
    ours = _gradients_by_module(bench)
    for module, gradients in _gradients_by_module(target).items():
        shares = _share(bench, ours.get(target.partner[module], [])), _share(target, gradients)
        if shares[0] is None or shares[1] is None:
            continue
        rounding = max(pair.precision.coarsest, unit(target.tensors.dtype[gradients[0]]))
        small, large = sorted((shares[0], shares[1]))
        if large > max(_LEAST_SHARE, _UNITS * rounding, _TIMES_THE_OTHER * small, pair.tally.tolerance):
            call = max(target.tensors.call[gradient] for gradient in gradients)
            detail = (
                f"its component along that input is {shares[1]:.2%} in the target and {shares[0]:.2%} in the benchmark"
            )
            found[call] = origin = Origin.at(Cause.DIRECTION, target, call, detail)
            origin.error, origin.expected = large - small, rounding
    return found


def _gradients_by_module(side: Side) -> dict[int, list[int]]:
    calls, found = side.calls, collections.defaultdict(list)
    for gradient in side.step.directions:
        call = side.tensors.call[gradient]
        if call >= 0 and calls.phase[call] == Phase.BACKWARD and calls.kind[call] != Kind.SUM:
            found[calls.parent[calls.forward[call]]].append(gradient)
    return found


def _share(side: Side, gradients: list[int]) -> float | None:
    """In the median row. Plain code may return the gradient in parts, which cancel."""
    samples = [side.step.directions[gradient] for gradient in gradients]
    if len({side.tensors.size[sample] for sample in samples}) != 1 or side.tensors.size[samples[0]] % 2:
        return None
    parts = side.tensors.sketch[samples, : side.tensors.size[samples[0]]].astype(np.float64)
    along, lengths = np.split(parts, 2, axis=1)
    used = lengths.max(0) > 0
    if np.count_nonzero(used) < _FEWEST_ROWS:
        return None
    return float(np.median(np.abs(along.sum(0))[used] / lengths.max(0)[used]))
