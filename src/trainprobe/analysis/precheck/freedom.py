"""Where an operator may give any of several results: ties, repeated indices and dropout's mask."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trainprobe.analysis.precheck.cases import Case
from trainprobe.replay.calls import Array, Results

_SELECTS = re.compile(r"(?i)(arg|a|cum)?(max|min)(withvalue|dim)?|(arg|m)?sort|topk|kthvalue|median|mode|.*max_?pool.*")
_OVERWRITES = re.compile(r"_*(scatter|index_put|index_copy|put|setitem)_*")
_DROPOUT = re.compile(r"(?i)dropout(_|_?ext)?")


def _short(case: Case) -> str:
    return re.sub(r"(?i)_?ext$", "", case.call.op.rpartition(".")[2])


def selects(case: Case) -> bool:
    return bool(case.inputs and _SELECTS.fullmatch(_short(case)))


def overwrites(case: Case) -> bool:
    return bool(_OVERWRITES.fullmatch(_short(case)))


def picks_equal_values(source: Array, indices: Array, expected: Array, *, is_distinct: bool, is_sorted: bool) -> bool:
    """Whether the indices differ only between equal elements, along some axis or over the last few."""
    views = [(source, axis) for axis in range(source.ndim)]
    views += [(source.reshape(*source.shape[:axis], -1), -1) for axis in range(source.ndim - 1)]
    for values, axis in views:
        shape = list(values.shape)
        length, shape[axis] = shape[axis], -1
        try:
            if not 0 <= indices.min() <= indices.max() < length:
                continue
            given, wanted = (each.reshape(shape).astype(np.int64) for each in (indices, expected))
            picked = [np.take_along_axis(values, each, axis) for each in (given, wanted)]
        except (ValueError, IndexError):
            continue
        if is_distinct and not np.diff(np.sort(given, axis), axis=axis).all():
            continue
        first, second = picked if is_sorted else (np.sort(each, axis) for each in picked)
        if np.array_equal(first, second, equal_nan=source.dtype.kind == "f"):
            return True
    return False


def shares_between_ties(source: Array, gradient: Array, exact: Array, unit: float) -> bool:
    """Whichever of equal elements get the gradient, together they get the same."""
    groups = np.unique(source.reshape(-1), return_inverse=True)[1]
    gap, scale = (np.bincount(groups, weights.reshape(-1)) for weights in (gradient - exact, np.abs(exact)))
    total, given = np.abs(exact).sum(), np.abs(gradient, dtype=np.float64).sum()
    return bool((np.abs(gap) <= 6 * unit * scale).all() and given <= 2 * total)


class Dropout:
    """With the mask that the device drew, dropout is a product. The mask itself is judged by its rate."""

    def __init__(self, rate: float, source: Array, gradients: Mapping[int, Array], device: Results) -> None:
        output = device.outputs[0]
        assert output is not None
        self._rate = rate
        self._shown = np.abs(source) > 0
        self._kept = output != 0
        if 0 in device.gradients:  # an input of zero hides its part of the mask
            self._kept = self._kept | (~self._shown & (device.gradients[0] != 0))

    @staticmethod
    def rate_of(case: Case) -> float | None:
        rate = case.arguments.get("p", 1 - case.arguments.get("keep_prob", 0.5))
        is_dropout = case.is_random and case.inputs and _DROPOUT.fullmatch(_short(case))
        return float(rate) if is_dropout and 0 <= rate < 1 else None

    def __call__(self, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
        factor = self._kept / (1 - self._rate)
        return Results([inputs[0] * factor], {0: gradients[0] * factor} if 0 in gradients else {})

    def wrong_rate(self) -> str:
        count, rate = int(self._shown.sum()), self._rate
        dropped = int((self._shown & ~self._kept).sum())
        # Some kernels draw against a threshold of 8 bits.
        if abs(dropped - rate * count) <= 7 * math.sqrt(count * rate * (1 - rate)) + 7 + count / 256:
            return ""
        return f"drops {dropped / count:.1%} of the elements, not {rate:.1%}"
