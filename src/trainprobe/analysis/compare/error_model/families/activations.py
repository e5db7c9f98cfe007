"""Functions of one element, and those that choose between elements."""

from __future__ import annotations

import math
from math import hypot, sqrt

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import elementwise_product, flip_error, linear_backward
from trainprobe.analysis.compare.error_model.families.movement import gather, move
from trainprobe.analysis.compare.error_model.terms import Allowance, Backward, Call, Family, Term
from trainprobe.numerics.dtypes import FLOAT32

_FEW_UNSATURATED = 8  # the error of fewer elements is a few draws, and not an average


def _kink(call: Call, out: Term) -> Allowance:
    return move(call, out) if out.size == call.inputs[0].size else gather(call, out)


def _kink_backward(call: Backward, out: Term) -> Allowance:
    likely = linear_backward(call, out).likely
    if _passes_all(call, out):
        return Allowance(likely)
    return Allowance(1.2 * likely + 1.5 * flip_error(call, call.gradient.norm))


def _passes_all(call: Backward, out: Term) -> bool:
    """A bound that no element reaches leaves both the values and their gradient as they are."""
    is_bound = canonical(call.forward.op).startswith(("clamp", "hardtanh")) and len(call.forward.inputs) == 1
    limits = [abs(value) for value in call.forward.args.values() if isinstance(value, int | float)]
    is_inside = all(limit == 0 or limit > 1.1 * call.result.absmax for limit in limits) and any(limits)
    return is_bound and is_inside and out.norm == call.gradient.norm


def _smooth(call: Call, out: Term) -> Allowance:
    # Kernels are accurate against the argument, not against a small result.
    term = call.inputs[0]
    own = FLOAT32 * min(term.norm, sqrt(term.size))
    passed = _typical_slope(call, out) * hypot(term.error, own)
    if canonical(call.op) in ("tanh", "erf") and _is_saturated(term, out):
        # An argument whose error is as wide as the steep part can change its sign, and be saturated in both runs.
        jumps = 2 * sqrt(1 + term.size * min(1.0, term.relative)) * (term.error_rms > 0.5)
        is_few = _unsaturated(out) * out.size < _FEW_UNSATURATED
        return Allowance(max(passed, jumps), 2.0 if is_few else 1.0)
    is_gate = canonical(call.op) in ("gelu", "silu", "mish")
    return Allowance(max(passed, term.relative * out.norm * is_gate), term.unevenness if is_gate else 1.0)


def _smooth_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient, argument = call.forward, call.gradient, call.forward.inputs[0]
    name = canonical(forward.op)
    slope = min(_typical_slope(forward, call.result) * gradient.norm, 1.3 * out.norm) or gradient.norm
    if name in ("sigmoid", "tanh"):  # their slope is computed from the rounded result
        slope_error = (0.5 if name == "sigmoid" else 2 * call.result.rms) * call.result.error_rms
        curved = hypot(slope_error, forward.rounding * call.result.rms**2) * gradient.norm
    elif name == "erf" and _is_saturated(argument, call.result):
        # Its slope is exp(-x * x), whose relative error is 2x times the argument's. The steepest element tells x.
        nearest = sqrt(1 + math.log(max(1.0, gradient.absmax / out.absmax))) if out.absmax else 0.0
        curved = hypot(2 * nearest * argument.error_rms * out.norm, call.result.error_rms * gradient.norm)
    else:
        curved = hypot(argument.error_rms, forward.rounding * 0.7) * min(
            0.7 * gradient.norm, slope * (1.4 - 0.4 * (name == "softplus"))
        )
    return Allowance(hypot(gradient.relative * max(out.norm, slope), curved), argument.unevenness)


def _typical_slope(call: Call, out: Term) -> float:
    term, name = call.inputs[0], canonical(call.op)
    if name in ("gelu", "silu", "mish") and term.norm:  # a gate passes errors on about as it passes values on
        return min(1.1, max(0.5, out.norm / term.norm))
    if name in ("sigmoid", "softplus", "logsigmoid"):  # in their tail they are an exponential, its own slope
        return min(0.25 if name == "sigmoid" else 1.0, 1.2 * out.rms)
    if name in ("tanh", "erf") and term.norm:
        return min(1.0, max(1.5 * out.norm / term.norm, sqrt(_unsaturated(out))))
    return 1.0


def _unsaturated(result: Term) -> float:
    """The share of the elements of `tanh` or `erf` on the steep part, which is about the mean squared slope."""
    return max(0.0, 1 - result.rms**2)


def _is_saturated(argument: Term, result: Term) -> bool:
    return argument.norm > 3 * result.norm


def _exp(call: Call, out: Term) -> Allowance:
    """The arguments that count are the largest ones, however far below them the others lie."""
    term = call.inputs[0]
    absolute = hypot(term.error_rms, FLOAT32 * term.rms)
    if call.is_proportional and out.absmax:
        absolute = min(absolute, hypot(term.relative, FLOAT32) * (abs(math.log(out.absmax)) + 1))
    return Allowance(absolute * out.norm, 1.2 * out.unevenness)


def _exp_backward(call: Backward, out: Term) -> Allowance:
    return elementwise_product(call.gradient, call.result, out)


FAMILIES = [
    Family(
        "relu6?|leaky_relu|hardtanh|threshold|abs|clamp(_min|_max)?|a?max|a?min|maximum|minimum|.*max_pool.*|topk|sort",
        _kink,
        _kink_backward,
        has_kink=True,
    ),
    Family(
        "gelu|silu|mish|tanh|sigmoid|softplus|logsigmoid|elu|erf|sin|cos",
        _smooth,
        _smooth_backward,
        is_pure=True,
        has_exponential=True,
        has_proportional_error=True,
    ),
    Family(
        "exp",
        _exp,
        _exp_backward,
        has_exponential=True,
        has_proportional_error=True,
        needs_proportion=True,
        takes_logits=True,
    ),
]
