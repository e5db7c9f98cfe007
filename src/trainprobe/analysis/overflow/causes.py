"""Why a call made a non-finite value, and what to do about it. The first rule that fits decides."""

from __future__ import annotations

import dataclasses
import math
import re

from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.overflow.flow import is_softmax
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Birth
from trainprobe.numerics import dtypes
from trainprobe.store.run.schema import Kind, Phase


@dataclasses.dataclass(frozen=True)
class Cause:
    code: str
    reason: str
    advice: str


@dataclasses.dataclass(frozen=True)
class _Singularity:
    """Operators that are not finite for some finite inputs."""

    operators: str
    backward: bool
    value: str  # "NaN", "Inf", or "" for either
    cause: Cause


_CLAMP = "Clamp its input, as in `x.clamp(min=1e-6)`"
_FLUSHED = "; in float16, an epsilon below 6e-8 is 0"
_SINGULARITIES = [
    _Singularity("log(2|10|1p)?|logit|xlogy", False, "Inf", Cause(
        "log-of-zero", "it takes the logarithm of 0",
        f"{_CLAMP}. For the log of a softmax or a sigmoid, use log_softmax or logsigmoid.")),
    _Singularity("log(2|10|1p)?|logit|xlogy|r?sqrt|r?pow|kl_div", False, "NaN", Cause(
        "outside-domain", "it takes a root, power or logarithm of a negative number",
        f"{_CLAMP}. A variance computed as E[x^2] - E[x]^2 can be slightly negative.")),
    _Singularity("a(rc)?(cos|sin|cosh|tanh)|erfinv", False, "", Cause(
        "outside-domain", "an input is outside the function's domain; rounding can make a cosine larger than 1",
        "Clamp its input to just inside the domain, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`.")),
    _Singularity("r?(true|floor_?)?div(ide)?|reciprocal|rsqrt|f?mod|remainder|normalize|cosine_.*", False, "", Cause(
        "division-by-zero", f"it divides by 0, or by nearly 0{_FLUSHED}",
        "Add an epsilon to the divisor, or clamp it, in float32.")),
    _Singularity("cross_entropy|nll_loss|(nan)?mean|var|std|(var|std)_mean", False, "NaN", Cause(
        "empty-mean", "it takes the mean of no elements, as when every label is ignored, or the variance of one",
        "Take the sum and divide it by `count.clamp(min=1)`, or drop such batches.")),
    _Singularity("r?sqrt|r?pow|(linalg_|l2)?norm|normalize|std|std_mean|[cp]?dist|hypot|cosine_.*", True, "", Cause(
        "infinite-derivative", "a root has no finite derivative at 0",
        f"Add an epsilon under the root, as in `sqrt(x + 1e-6)`{_FLUSHED}.")),
    _Singularity("a(rc)?(cos|sin|cosh|tanh)|atan2|angle", True, "", Cause(
        "infinite-derivative", "the function has no finite derivative at the edge of its domain",
        "Clamp its input to just inside the domain, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`.")),
    _Singularity("log(2|10|1p)?|r?div|reciprocal|xlogy", True, "", Cause(
        "infinite-derivative", "its derivative divides by a number that is nearly 0",
        f"{_CLAMP}, in float32.")),
]  # fmt: skip
_EXPONENTIAL = re.compile("exp(2|m1)?|sinh|cosh|rpow")
_SQUARING = re.compile("square|.*norm.*|var.*|std.*|mse_?loss|.*dist|.*attention.*", re.IGNORECASE)
_NEAR = 1 / 16  # of the limit: beside a value that overflowed, others come this close


def cause_of(reading: Reading, birth: Birth) -> Cause:
    call, calls = birth.call, reading.calls
    if calls.kind[call] == Kind.UPDATE:
        return _in_update(reading, birth)
    if birth.mask:
        return _of_mask(reading, birth)
    if written := [number for number in reading.numbers(call) if not math.isfinite(number)]:
        return _of_constant(reading, birth, written[0])
    name, value = reading.name(call), "NaN" if reading.has_nan(birth.tensor) else "Inf"
    is_backward = reading.is_backward(call) and calls.kind[call] not in (Kind.SUM, Kind.GRADIENT)
    if _EXPONENTIAL.fullmatch(name) and not reading.is_backward(call) and value == "Inf":
        dtype = reading.tensors.dtype[birth.tensor]
        reason = f"the exponential of a number above {math.log(dtypes.largest(dtype)):.1f} does not fit {dtype}"
        return Cause("exp-overflow", reason, "Subtract the maximum first, or use softmax, logsumexp or softplus.")
    if name == "pow" and not is_backward and value == "Inf" and min(reading.numbers(call), default=0) < 0:
        name = "reciprocal"
    is_in_range = not may_overflow(reading, birth)
    is_plain = calls.kind[call] not in (Kind.SUM, Kind.GRADIENT)
    for rule in _SINGULARITIES if is_plain else ():
        fits = rule.backward == is_backward and rule.value in ("", value) and re.fullmatch(rule.operators, name)
        if fits and (is_in_range or family(calls.op[call]).has_pole) and _has_pole(reading, call):
            return rule.cause
    if is_softmax(reading, call) and _has_mask(reading, call) and is_in_range and _fills_rows(reading, birth):
        return _MASKED_ROW
    if not is_in_range:
        return _out_of_range(reading, call)
    epsilon, least = reading.arguments(call).get("eps"), 6e-8 if reading.narrowest(call) == "float16" else 1e-38
    if is_plain and family(calls.op[call]).normalises and isinstance(epsilon, int | float) and epsilon < least:
        return Cause("division-by-zero", f"the variance is 0, and the epsilon is too small{_FLUSHED}", "Raise `eps`.")
    return _unexplained(reading, call)


def _has_pole(reading: Reading, call: int) -> bool:
    """A power of 1 or more has none."""
    exponent = min(reading.numbers(call), default=0.5)
    return reading.name(call) != "pow" or exponent < 1 or (exponent % 1 != 0 and not reading.is_backward(call))


def _has_mask(reading: Reading, call: int) -> bool:
    return any("mask" in name for name in reading.named_inputs(reading.forward_of(call)))


def _fills_rows(reading: Reading, birth: Birth) -> bool:
    """Whether there are NaNs enough for a whole row."""
    lengths, count = [n for n in reading.tensors.shape[birth.tensor] if n > 1], reading.tensors.nans[birth.tensor]
    return not lengths or count >= min(lengths)


def may_overflow(reading: Reading, birth: Birth) -> bool:
    """Whether the magnitudes around the call are large enough for its dtype's range to explain it."""
    call, limit = birth.call, dtypes.largest(reading.narrowest(birth.call))
    if reading.peak(birth.tensor) >= _NEAR * limit or reading.calls.kind[call] == Kind.LOSS:
        return True
    forward, name = reading.forward_of(call), reading.name(call)
    operands = {*reading.inputs(call), *(reading.inputs(forward) if reading.calls.kind[call] != Kind.SUM else ())}
    operands = {tensor for tensor in reading.floats(operands) if not reading.is_filled_like_a_mask(tensor)}
    if not operands:  # the seed of a scaled backward pass
        return reading.scale is not None
    factors = map(abs, reading.numbers(call)) if name in ("mul", "add", "sub") else ()
    first, second, *_ = sorted([*map(reading.peak, operands), *factors, 1.0], reverse=True)
    power = 2 if _SQUARING.fullmatch(name) else max(reading.numbers(call), default=2) if name == "pow" else 1
    # A sum may have as many terms as the largest operand has for each element of the result, or along one axis.
    size = reading.tensors.size
    terms = max(size[tensor] for tensor in operands) / max(1, size[birth.tensor])
    kind = family(reading.calls.op[call])
    if kind.is_product or kind.is_attention or not kind.has_rule:
        terms = max(terms, math.sqrt(max(max(reading.tensors.shape[tensor], default=1) for tensor in operands)))
    reach = math.log(max(first, 1e-45)) * power + math.log(max(second, 1.0) * max(terms, 1.0))
    return reach >= math.log(limit / 2)


def _out_of_range(reading: Reading, call: int) -> Cause:
    dtype = reading.narrowest(call)
    reason = f"the result exceeds {dtypes.largest(dtype):.5g}, the largest {dtype}"
    if dtypes.largest(dtype) > 1e38:
        advice = "The values diverge: see where they grow, and lower the learning rate or clip the gradients."
    elif reading.calls.phase[call] == Phase.COMMUNICATION:
        advice = "Reduce in float32, or divide by the number of ranks before adding up."
    elif reading.is_backward(call):
        advice = "Use a dynamic loss scale, or train in bfloat16."
    else:
        advice = "Compute this call in float32, scale its inputs down first, or train in bfloat16."
    return Cause("range-overflow", reason, advice)


_MASKED_ROW = Cause(
    "masked-row",
    "every position of a row is masked, so its softmax is 0/0",
    "Leave one position of each row unmasked (padding can attend to itself), or mask with a large finite number.",
)


def _of_mask(reading: Reading, birth: Birth) -> Cause:
    name = reading.name(birth.call)
    if is_softmax(reading, birth.call) or name in ("sub", "rsub"):
        if may_overflow(reading, birth) and "softmax" not in name:
            return _out_of_range(reading, birth.call)
        if not _fills_rows(reading, birth):
            return _unexplained(reading, birth.call)
        return dataclasses.replace(_MASKED_ROW, reason=f"{_MASKED_ROW.reason}; the -inf is from {birth.mask}")
    if reading.calls.kind[birth.call] != Kind.API:
        return _unexplained(reading, birth.call, f"; it takes the mask of {birth.mask}, which may cover a whole row")
    reason = f"the -inf of a mask is combined with a 0 or another infinity; the mask is from {birth.mask}"
    return Cause("mask-in-arithmetic", reason, "Mask with a large finite number, or select with `where` first.")


def _of_constant(reading: Reading, birth: Birth, number: float) -> Cause:
    if reading.has_nan(birth.tensor) and math.isinf(number):
        reason = "0 times infinity is NaN"
        return Cause("mask-in-arithmetic", reason, "Write a mask with `masked_fill` or `where`, not by a product.")
    advice = "Mask it out before it is used, or write a finite number. A label must not point at a masked logit."
    return Cause("written-constant", f"the call is given {number}, and no mask removes it", advice)


def _in_update(reading: Reading, birth: Birth) -> Cause:
    call, settings = birth.call, reading.arguments(birth.call)
    dtype, gradient = reading.tensors.dtype[birth.tensor], reading.largest_input(call)
    master = "keep the weights and the optimizer's state in float32, and compute under autocast"
    if bad := [name for name, value in settings.items() if type(value) is float and not math.isfinite(value)]:
        reason = f"its `{bad[0]}` is {settings[bad[0]]}"
        return Cause("non-finite-setting", reason, "Check the schedule that sets it for a division by 0.")
    if gradient < 0:
        advice = "Record with MS_JIT=0, or in PyNative mode, to look inside."
        return Cause("unseen-code", "its gradient is computed inside a graph, and may be the source", advice)
    epsilon, peak = settings.get("eps"), reading.peak(gradient)
    if isinstance(epsilon, int | float) and peak**2 >= dtypes.largest(dtype):
        reason = f"the square of a gradient of {peak:.3g} does not fit {dtype}"
        return Cause("range-overflow", reason, f"Clip the gradients{f', or {master}' if dtype == 'float16' else ''}.")
    if isinstance(epsilon, int | float) and epsilon < (1e-6 if dtype == "float16" else 1e-37):
        reason = f"its epsilon of {epsilon:g} rounds to 0 in {dtype}, so it divides by 0 where a gradient is small"
        return Cause(
            "epsilon-underflow", reason, f"Raise `eps` to {f'1e-4, or {master}' if dtype == 'float16' else '1e-8'}."
        )
    rate = settings.get("lr")
    if isinstance(rate, int | float) and abs(rate) * max(peak, 1.0) >= _NEAR * dtypes.largest(dtype):
        reason = f"a learning rate of {rate:g} on a gradient of {peak:.3g} does not fit {dtype}"
        return Cause("range-overflow", reason, "Lower the learning rate, or clip the gradients.")
    advice = "Check its settings, and any division in its step. If it is fused, try the plain implementation."
    return Cause("unexplained", "its gradient, weight and state were finite", advice)


def _unexplained(reading: Reading, call: int, hint: str = "") -> Cause:
    kind = reading.calls.kind[call]
    if kind == Kind.OPAQUE:
        advice = (
            "Record this step at --level api to name the call."
            if reading.step.level == "module"
            else "Record with TORCH_COMPILE_DISABLE=1 or MS_JIT=0, and look for an `empty` that is never filled."
        )
        return Cause("unseen-code", f"it happens in code that was recorded only at its boundaries{hint}", advice)
    if kind in (Kind.SUM, Kind.GRADIENT) and reading.calls.phase[call] == Phase.BACKWARD:
        return Cause(
            "unseen-code", "the gradient was changed before it reached this call", "Look at the hooks on this tensor."
        )
    if reading.calls.phase[call] == Phase.COMMUNICATION:
        advice = "Check the communication hooks and the link, and that nothing uses the tensor before the wait."
        return Cause("unexplained", "every rank's input was finite, and far from the dtype's limit", advice)
    if kind == Kind.FUNCTION:
        part = "backward" if reading.is_backward(call) else "forward"
        return Cause("unseen-code", f"it happens in the function's own {part}{hint}", "Check it for a division by 0.")
    advice = "The kernel may be wrong. `trainprobe precheck` runs it again on the CPU."
    return Cause(
        "unexplained", "its inputs are far from the dtype's limit, and the function has no singularity", advice
    )
