"""The error that a healthy backward call may put out. Its inputs include what the forward call saved."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from math import hypot, sqrt

from trainprobe.accuracy import propagation
from trainprobe.accuracy.operators import Family, canonical
from trainprobe.accuracy.propagation import Call, Term
from trainprobe.rounding import FLOAT32


class Crossings(enum.Enum):
    """How many elements lie on other sides of a kink in the two runs."""

    UNKNOWN = enum.auto()
    NONE = enum.auto()  # the recorded signs agree
    SOME = enum.auto()  # they do not
    MANY_OR_NONE = enum.auto()  # the error looks like noise, which one or two crossings do not


@dataclasses.dataclass(slots=True)
class Backward:
    forward: Call
    result: Term  # of the forward call
    gradient: Term  # of that result
    largest_output: float  # the largest norm among the gradients that the call returns
    has_kink: bool
    crossings: Crossings

    def subject(self, out: Term) -> Term | None:
        """The forward input whose gradient `out` is."""
        return self.forward.named(out.name)


def _linear(call: Backward, out: Term) -> float:
    """The gradient is only moved, copied, or summed over a broadcast."""
    gradient = call.gradient
    if gradient.size > out.size:
        return propagation.reduction(gradient, out, gradient.size / out.size, call.forward.rounding)
    return max(gradient.error, gradient.relative * out.norm)


def _join(call: Backward, out: Term) -> float:
    return call.gradient.error


def _gather(call: Backward, out: Term) -> float:
    gradient = call.gradient
    repeats = gradient.size / (gradient.shape[-1] if len(out.shape) > 1 and gradient.shape else 1)
    return max(
        propagation.reduction(gradient, out, max(1.0, repeats / 16), call.forward.rounding),
        (gradient.relative + call.forward.rounding * sqrt(repeats) / 8) * out.norm,
    )


def _flips(call: Backward, scale: float) -> float:
    """An input that has moved by a fraction r crosses a kink in about that fraction of its elements."""
    moved = max((term.relative for term in call.forward.inputs), default=0.0)
    if call.crossings is Crossings.NONE or not (moved or call.result.error or call.crossings is Crossings.SOME):
        return 0.0
    gradient, elements = call.gradient, max((term.size for term in call.forward.inputs), default=1)
    if call.crossings is Crossings.MANY_OR_NONE and max(moved, call.result.relative) * elements < 0.5:
        return 0.0
    one_element = gradient.absmax / gradient.norm if gradient.norm and gradient.size > 1 else 1e-2
    return (sqrt(min(1.0, max(moved, call.result.relative))) + one_element / 2) * scale


def _kink(call: Backward, out: Term) -> float:
    return 1.5 * _linear(call, out) + 1.5 * _flips(call, call.gradient.norm)


def _smooth(call: Backward, out: Term) -> float:
    gradient, argument = call.gradient, call.forward.inputs[0]
    slope_error = hypot(0.7 * argument.error_rms * argument.unevenness, call.forward.rounding / 2)
    return hypot(propagation.typical_slope(call.forward, call.result) * gradient.error, slope_error * gradient.norm)


def _multiply(call: Backward, out: Term) -> float:
    forward, gradient = call.forward, call.gradient
    others = [term for term in forward.inputs if term.name != out.name]
    if canonical(forward.op) in ("pow", "square"):
        return _unknown(call, out)
    if not others:
        return gradient.relative * out.norm
    return _times(call, others[0], out, max(1.0, gradient.size / out.size))


def _times(call: Backward, factor: Term, out: Term, length: float) -> float:
    error = propagation.product(call.gradient, factor, out, length, call.forward)
    subject = call.subject(out)
    return error * _outliers(factor, out, length) if subject is not None and subject.is_weight else error


def _outliers(activations: Term, out: Term, tokens: float) -> float:
    """A weight's gradient is a sum over tokens, and an outlier channel has one sign in all of them.

    In a vector, that one channel can be all of the error.
    """
    uneven = activations.unevenness
    return (
        uneven * max(1.0, sqrt(tokens) / 2)
        if uneven > 1 and len(out.shape) < 2
        else uneven * max(1.0, sqrt(tokens) / 10)
    )


def _divide(call: Backward, out: Term) -> float:
    forward, gradient = call.forward, call.gradient
    if (slope := propagation.steepest_slope(forward, call.result)) is not None:
        # The slope is a power of the result, whose largest elements are the ones that count.
        return slope * gradient.error + 3 * call.result.relative * out.norm * call.result.crest
    if len(forward.inputs) == 1 and canonical(forward.op) == "div":
        return gradient.relative * out.norm
    return _unknown(call, out) * forward.inputs[-1].crest


def _product(call: Backward, out: Term) -> float:
    if (found := propagation.factors(call.forward)) is None:
        return _unknown(call, out)
    first, second, bias, length = found
    if bias is not None and out.name == bias.name:
        return _linear(call, out)
    other = second if out.name == first.name else first
    return _times(call, other, out, length * call.gradient.size / out.size)


def _softmax(call: Backward, out: Term) -> float:
    gradient, result = call.gradient, call.result
    relative = hypot(gradient.relative * gradient.unevenness, 1.5 * result.relative, call.forward.rounding)
    return relative * max(out.norm, gradient.rms * result.norm)


def _log_softmax(call: Backward, out: Term) -> float:
    logits = call.forward.inputs[0]
    moved = hypot(propagation.logit_error(logits, call.forward.rounding), call.result.error_rms)
    return 2 * call.gradient.error + (2 * moved + propagation.long_sum(logits)) * call.gradient.norm


def _cross_entropy(call: Backward, out: Term) -> float:
    logits, rounding = call.forward.inputs[0], call.forward.rounding
    # The log-probabilities in between are rounded too, and they are several units large.
    moved = 3 * propagation.logit_error(logits, rounding) + 2 * rounding + propagation.long_sum(logits)
    # Near a perfect fit the gradient is p - 1 with p close to 1: small, but no more exact than p.
    rows = logits.size / (logits.shape[1] if len(logits.shape) > 1 else logits.size)
    return (call.gradient.relative + moved) * out.norm + rounding * call.gradient.rms / sqrt(rows)


def _normalise(call: Backward, out: Term) -> float:
    forward, gradient, term = call.forward, call.gradient, call.forward.inputs[0]
    # Some kernels add up a scale's and a shift's gradients in the working dtype.
    accumulated = (
        sqrt(gradient.size / out.size) / 3 * (propagation.ROUNDOFF if forward.rounding == FLOAT32 else forward.rounding)
    )
    if out.name == "bias":
        return _linear(call, out) + accumulated * max(out.norm, gradient.norm)
    uneven = max(term.unevenness, gradient.unevenness) * propagation.centring(forward)
    if out.name == "weight":
        relative = hypot(gradient.relative, term.relative, forward.rounding, accumulated)
        return 1.5 * relative * max(out.norm, gradient.norm) * uneven * _outliers(term, out, gradient.size / out.size)
    scale = forward.named("weight")
    relative = hypot(gradient.relative, term.relative, scale.relative if scale else 0.0, forward.rounding)
    typical = gradient.norm * (scale.rms if scale else call.result.rms) / term.rms if term.norm else 0.0
    return relative * max(out.norm, typical) * uneven


def _attention(call: Backward, out: Term) -> float:
    forward, gradient = call.forward, call.gradient
    if len(forward.inputs) < 3:
        return _unknown(call, out)
    query, key, value = forward.inputs[:3]
    moved = propagation.attention_logit_error(forward)
    relative = hypot(moved, gradient.relative, 1.5 * forward.rounding, propagation.long_sum_of_keys(forward))
    if out.name != query.name and len(query.shape) > 1:
        # Trained heads park their attention on one key, where the errors of all queries add up.
        relative = hypot(relative, gradient.relative * sqrt(query.shape[-2]) / 2)
    if out.name == value.name:
        return relative * max(out.norm, 0.5 * gradient.norm) * gradient.unevenness
    width = query.shape[-1]
    score_gradient = gradient.norm * value.rms  # the size of dP, from which dS is a difference
    partner = key.rms if out.name == query.name else query.rms if out.name == key.name else None
    typical = score_gradient * (1 if partner is None else partner * sqrt(width) * forward.number("scale", width**-0.5))
    uneven = max(gradient.unevenness, value.unevenness)
    return hypot(relative, value.relative, key.relative, query.relative) * max(out.norm, 0.3 * typical) * uneven


def _unknown(call: Backward, out: Term) -> float:
    forward, gradient = call.forward, call.gradient
    saved = propagation.worst_relative([*forward.inputs, call.result], min(call.result.rms, 1.0))
    relative = hypot(gradient.relative, saved, max(forward.rounding / 2, 3 * FLOAT32))
    typical = max(out.norm, 0.1 * call.largest_output)
    subject = call.subject(out)
    if subject is not None and not subject.is_weight and subject.norm:
        typical = max(typical, min(gradient.norm * call.result.rms / subject.rms, 30 * out.norm))
    gain = propagation.unknown_gain([gradient, *forward.inputs])
    return gain * relative * typical + (_flips(call, typical) if call.has_kink else 0.0)


_RULES: dict[Family, Callable[[Backward, Term], float]] = {
    Family.MOVE: _linear,
    Family.JOIN: _join,
    Family.GATHER: _gather,
    Family.KINK: _kink,
    Family.ADD: _linear,
    Family.SCATTER_ADD: _gather,
    Family.MEAN: _linear,
    Family.MULTIPLY: _multiply,
    Family.DIVIDE: _divide,
    Family.SMOOTH: _smooth,
    Family.PRODUCT: _product,
    Family.SOFTMAX: _softmax,
    Family.LOG_SOFTMAX: _log_softmax,
    Family.CROSS_ENTROPY: _cross_entropy,
    Family.NORMALISE: _normalise,
    Family.ATTENTION: _attention,
}


def backward_error(kind: Family, call: Backward, out: Term) -> float:
    rule = _RULES.get(kind, _unknown) if call.forward.inputs else _unknown
    return hypot(rule(call, out), call.forward.rounding * out.norm)
