"""How much rounding each run is entitled to, and where MindSpore's CPU kernels differ by no fault of the job's."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.terms import Term
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import FLOAT32, unit
from trainprobe.numerics.fingerprint import SKETCH, WIDTH
from trainprobe.store.run.schema import HIDDEN_FP8, Kind, Phase, Role
from trainprobe.store.steps.step import Step, parse_arguments

ROUNDS_AS_CONVOLUTION = re.compile("(?i)conv(?!ert)|lstm|gru|rnn")  # cuDNN has one setting for them all


def _applies_weight_matrix(step: Step, call: int) -> bool:
    calls, tensors = step.calls, step.tensors
    if calls.phase[call] != Phase.FORWARD or calls.kind[call] == Kind.MODULE:
        return False
    kind = family(calls.op[call])
    if kind.is_product:
        return any(tensors.name[t] or tensors.requires_grad[t] for t in calls.inputs[call])
    is_own_code = calls.kind[call] == Kind.OPAQUE and not kind.has_rule and not calls.is_left_over(call)
    return is_own_code and any(
        tensors.role[t] is Role.PARAMETER and len(tensors.shape[t]) > 1 for t in calls.inputs[call]
    )


def _working_dtype(step: Step) -> str:
    """The dtype of nearly all the calls that apply a weight matrix."""
    if HIDDEN_FP8 in step.notes:
        return "float8_e4m3fn"
    counts = collections.Counter(
        step.tensors.dtype[tensor]
        for call in range(step.calls.count)
        if _applies_weight_matrix(step, call)
        for tensor in step.calls.outputs[call][:1]
    )
    narrow = [(count, dtype) for dtype, count in counts.items() if unit(dtype) > FLOAT32]
    if narrow and sum(count for count, _ in narrow) >= th.RUN_WIDE_SHARE * counts.total():
        return max(narrow)[1]
    return step.autocast


def _may_convolve(step: Step) -> bool:
    """In code that was not seen, only a kernel's weight tells."""
    tensors = step.tensors
    weights = (shape for shape, role in zip(tensors.shape, tensors.role, strict=True) if role is Role.PARAMETER)
    return any(map(ROUNDS_AS_CONVOLUTION.search, set(step.calls.op))) or any(len(shape) > 2 for shape in weights)


class Precision:
    """The benchmark may always round as its dtypes do. The target may round more only run-wide."""

    def __init__(self, bench: Step, target: Step) -> None:
        self.dtypes = _working_dtype(bench), _working_dtype(target)
        self.run_wide = self.dtypes[0] != self.dtypes[1]
        self.working = max(map(unit, self.dtypes))
        # Autocast keeps different operators in float32 on different kinds of device.
        self.other_policy = bench.device != target.device
        self.has_cpu = "cpu" in (bench.device, target.device)
        settings = [step.reduced_precision for step in (bench, target)]
        self.reduced = {name: [setting.get(name) for setting in settings] for name in ("matmul", "conv")}
        if not any(map(_may_convolve, (bench, target))):  # accelerators allow convolutions TF32 by default
            self.reduced["conv"] = [None, None]
        self.products = {name: max(unit(str(kind)) for kind in kinds) for name, kinds in self.reduced.items()}
        dtypes = (dtype for step in (bench, target) for dtype in set(step.tensors.dtype))
        self.coarsest = max(self.working, *self.products.values(), *map(unit, dtypes))  # anywhere in either step
        # On both sides it cancels.
        self.exponential = th.FAST_EXPONENTIAL if is_coarse(bench) != is_coarse(target) else 0.0
        # Below this, float16 has fewer digits; a loss scale moves gradients away from it.
        scales = [step.loss_scale for step, own in zip((bench, target), self.dtypes, strict=True) if own == "float16"]
        self.smallest_gradient = max((6e-8 / scale for scale in scales), default=0.0)

    def remarks(self, names: tuple[str, str] = ("benchmark", "target")) -> Iterator[Finding]:
        advice = "A fault smaller than that rounding cannot be seen; record both runs in float32 to look closer."
        if self.run_wide:
            message = f"the {names[1]} computes in {self.dtypes[1]} and the {names[0]} in {self.dtypes[0]} throughout"
            yield Finding("warning", "precision-differs", message, advice)
        for op, (ours, theirs) in self.reduced.items():
            if ours != theirs:
                uses = f"{theirs or 'float32'} in the {names[1]}, {ours or 'float32'} in the {names[0]}"
                yield Finding("warning", "precision-differs", f"float32 {op} may use {uses}", advice, op=op)

    def allowed(self, bench_dtypes: Iterable[str], target_dtypes: Iterable[str]) -> float:
        own = max(map(unit, bench_dtypes), default=FLOAT32)
        if self.run_wide or self.other_policy:
            return max(own, min(self.working, max(map(unit, target_dtypes), default=FLOAT32)))
        return own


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
