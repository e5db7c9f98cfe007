"""Where MindSpore's CPU kernels differ from all others, by no fault of the job's."""

from __future__ import annotations

import math

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.terms import Term
from trainprobe.numerics.dtypes import unit
from trainprobe.numerics.fingerprint import SKETCH, WIDTH
from trainprobe.store.steps.step import Step, parse_arguments


def is_coarse(step: Step) -> bool:
    return step.device == "cpu" and step.is_mindspore


def tanh_rounding(argument: Term) -> float:
    """The relative error of the result. Only so many elements can be as large as the largest."""
    largest = min(argument.absmax, th.SATURATED_TANH)
    if not argument.rms or not largest:
        return 0.0
    error = th.WORST_TANH * 10 ** (largest - th.SATURATED_TANH) * min(1.0, argument.rms / largest)
    return float(error / min(1.0, argument.rms))


def zeroed_rows(bench: Step, b: int, target: Step, t: int) -> int:
    """How many fully masked rows one softmax has set to zero, if that is all that the two results differ by.

    Other kernels give NaN for a row of `-inf`, and equal shares for a row of a finite fill value.
    """
    if is_coarse(bench) == is_coarse(target) or not family(target.calls.op[t]).is_softmax:
        return 0
    (coarse, call), (exact, other) = ((bench, b), (target, t))[:: 1 if is_coarse(bench) else -1]
    if not (exact.calls.inputs[other] and exact.calls.outputs[other] and coarse.calls.outputs[call]):
        return 0
    ours, theirs = coarse.tensors, exact.tensors
    logits, zeroed, kept = exact.calls.inputs[other][0], coarse.calls.outputs[call][0], exact.calls.outputs[other][0]
    shape, axis = theirs.shape[kept], parse_arguments(exact.calls.args[other]).get("dim", -1)
    if not (isinstance(axis, int) and -len(shape) <= axis < len(shape)) or ours.nans[zeroed] or theirs.nans[logits]:
        return 0
    length, norm = shape[axis], theirs.norm[kept]
    noise = th.ZEROED_ROW_ROUNDINGS * max(unit(ours.dtype[zeroed]), unit(theirs.dtype[kept]), 1e-6)
    gap = float(np.linalg.norm(ours.sketch[zeroed] - theirs.sketch[kept])) / (WIDTH if math.prod(shape) > SKETCH else 1)
    if nans := int(theirs.nans[kept]):  # a fingerprint counts NaN as zero
        return nans // length if nans % length == 0 and theirs.infs[logits] >= nans and gap <= noise * norm else 0
    # Each row of equal shares adds 1 / length to the squared norm.
    rows = (norm**2 - ours.norm[zeroed] ** 2) * length
    is_masked = theirs.extremes[logits] >= length or theirs.absmax[logits] >= th.SURE_MASK
    is_whole = rows > 0.5 and abs(rows - round(rows)) < min(0.1, noise * norm**2 * length)
    return round(rows) if is_masked and is_whole and 1 / 3 < gap / math.sqrt(rows / length) < 3 else 0


def spoilt_rows(bench: Step, b: int, target: Step, t: int) -> list[str]:
    """On some machines a row of `-inf` spoils the rows after it. That is a fault, and this is its remedy."""
    if is_coarse(bench) == is_coarse(target) or not family(target.calls.op[t]).is_softmax:
        return []
    exact, call = (target, t) if is_coarse(bench) else (bench, b)
    tensors = exact.tensors
    for logits, result in zip(exact.calls.inputs[call], exact.calls.outputs[call], strict=False):
        if tensors.infs[logits] >= tensors.nans[result] > 0 == tensors.nans[logits]:
            return ["after a row that is all `-inf`, MindSpore's CPU kernel gets later rows wrong; use a finite mask"]
    return []
