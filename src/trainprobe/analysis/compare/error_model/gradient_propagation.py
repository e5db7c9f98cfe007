"""The error that a healthy backward call puts out. Its inputs include what the forward call saved."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from math import hypot, sqrt

from trainprobe.analysis.compare.error_model import propagation
from trainprobe.analysis.compare.error_model.operators import Family, canonical
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Call, Term
from trainprobe.numerics.dtypes import FLOAT32

_FINE = 1e-5  # the rounding of float32, and of no narrower type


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
    has_kink: bool | None  # None if its code was not seen
    crossings: Crossings

    def subject(self, out: Term) -> Term | None:
        """The forward input whose gradient `out` is."""
        return self.forward.named(out.name)


def _shared_gain(call: Backward, tokens: float) -> float:
    """In a sum over tokens, the part of an error that they share adds up, where noise cancels.

    In float32 the kernels' small biases are much of the error, and in the narrow dtypes rounding drowns them.
    """
    share = 0.6 if call.gradient.is_low_rank else 0.25 if call.forward.rounding <= _FINE else 0.06
    return max(1.0, share * sqrt(tokens))


def _linear(call: Backward, out: Term) -> Allowance:
    """The gradient is only moved, copied, or summed over a broadcast."""
    gradient = call.gradient
    if gradient.size > out.size and canonical(call.forward.op) not in ("pad", "cat"):
        likely = propagation.reduction(gradient, out, gradient.size / out.size, call.forward.rounding)
        if out.shape[-1:] == gradient.shape[-1:] or out.name == "bias":
            # A loss on pooled tokens gives all tokens of a sample one error, in any dtype.
            tokens = gradient.size / out.size
            likely = max(likely, gradient.error * max(_shared_gain(call, tokens), min(2.5, 0.3 * sqrt(tokens))))
        return Allowance(likely, 1.2 * _outliers(call, gradient, out))
    return Allowance(max(gradient.relative * out.norm, min(gradient.error, 2 * gradient.relative * out.norm)))


def _join(call: Backward, out: Term) -> Allowance:
    return Allowance(max(propagation.moved(call.gradient, out), call.gradient.relative * out.norm), 1.3)


def _gather(call: Backward, out: Term) -> Allowance:
    gradient, rounding = call.gradient, call.forward.rounding
    if not call.forward.has_indices:
        return Allowance(gradient.error)
    repeats = gradient.size / (gradient.shape[-1] if len(out.shape) > 1 and gradient.shape else 1)
    summed = propagation.reduction(gradient, out, max(1.0, repeats / 16), rounding)
    return Allowance(hypot(summed, rounding * sqrt(repeats) / 8 * out.norm), 1.2)


def _scatter_add(call: Backward, out: Term) -> Allowance:
    return Allowance(call.gradient.relative * out.norm, 1.3)


def _sum(call: Backward, out: Term) -> Allowance:
    forward, gradient, name = call.forward, call.gradient, canonical(call.forward.op)
    if name == "cumsum":
        return propagation.cumulated(gradient, out, forward.length_along(gradient), forward.rounding)
    saved = 0.0
    if name == "logsumexp":
        saved = hypot(propagation.logit_error(forward.inputs[0], forward.rounding), call.result.error_rms)
    elif name == "norm":
        saved = hypot(forward.inputs[0].relative, call.result.relative)
    return Allowance(hypot(gradient.relative, saved) * out.norm, 1.2 if saved else 1.0)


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


def _kink(call: Backward, out: Term) -> Allowance:
    likely = _linear(call, out).likely
    if _passes_all(call, out):
        return Allowance(likely)
    return Allowance(1.2 * likely + 1.5 * _flips(call, call.gradient.norm))


def _passes_all(call: Backward, out: Term) -> bool:
    """A bound that no element reaches leaves both the values and their gradient as they are."""
    is_bound = canonical(call.forward.op).startswith(("clamp", "hardtanh")) and len(call.forward.inputs) == 1
    limits = [abs(value) for value in call.forward.args.values() if isinstance(value, int | float)]
    is_inside = all(limit == 0 or limit > 1.1 * call.result.absmax for limit in limits) and any(limits)
    return is_bound and is_inside and out.norm == call.gradient.norm


def _smooth(call: Backward, out: Term) -> Allowance:
    forward, gradient, argument = call.forward, call.gradient, call.forward.inputs[0]
    name = canonical(forward.op)
    slope = min(propagation.typical_slope(forward, call.result) * gradient.norm, 1.3 * out.norm) or gradient.norm
    if name in ("sigmoid", "tanh"):  # their slope is computed from the rounded result
        slope_error = (0.5 if name == "sigmoid" else 2 * call.result.rms) * call.result.error_rms
        curved = hypot(slope_error, forward.rounding * call.result.rms**2) * gradient.norm
    else:
        curved = hypot(argument.error_rms, forward.rounding * 0.7) * min(
            0.7 * gradient.norm, slope * (1.4 - 0.4 * (name == "softplus"))
        )
    return Allowance(hypot(gradient.relative * max(out.norm, slope), curved), argument.unevenness)


def _exp(call: Backward, out: Term) -> Allowance:
    return propagation.elementwise_product(call.gradient, call.result, out)


def _multiply(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    others = [term for term in forward.inputs if term.name != out.name]
    if canonical(forward.op) in ("pow", "square"):
        if len(forward.inputs) > 1 or forward.inputs[0].name == "exponent":
            return _unknown(call, out)
        exponent = forward.args.get("exponent")
        power = abs(exponent - 1) if isinstance(exponent, int | float) else 1
        return Allowance(hypot(gradient.relative, power * forward.inputs[0].relative) * out.norm, 1.2)
    if not others:
        return Allowance(gradient.relative * out.norm)
    length = max(1.0, gradient.size / out.size)
    return _times(call, others[0], out, length, over_tokens=out.shape[-1:] == gradient.shape[-1:])


def _times(call: Backward, factor: Term, out: Term, length: float, *, over_tokens: bool) -> Allowance:
    gain = _shared_gain(call, length) if over_tokens else 1.0
    likely, slack = propagation.product(call.gradient, factor, out, length, call.forward, gain)
    return Allowance(likely, slack * _outliers(call, factor, out))


def _outliers(call: Backward, activations: Term, out: Term) -> float:
    """A weight's gradient is a sum over tokens, and an outlier channel has one sign in all of them.

    In a vector, that one channel can be all of the error.
    """
    subject = call.subject(out)
    if subject is None or not subject.is_weight:
        return 1.0
    return 1.3 * activations.unevenness ** (2 if len(out.shape) < 2 else 1)


def _divide(call: Backward, out: Term) -> Allowance:
    forward, gradient, name = call.forward, call.gradient, canonical(call.forward.op)
    divisor = forward.inputs[-1]
    if len(forward.inputs) == 1 and name == "div":
        return Allowance(gradient.relative * out.norm)
    if len(forward.inputs) == 1:  # the slope is a power of the argument
        power = {"sqrt": 0.5, "reciprocal": 2, "rdiv": 2}.get(name, 1)
        saved = 3 * call.result.relative if name == "rsqrt" else power * divisor.relative
        likely, slack = propagation.near_a_pole(hypot(gradient.relative, saved) * out.norm, out, [gradient])
        # The gradient's error may lie where the slope is steep, and its norm where the slope is flat.
        if name == "rsqrt" and out.norm and call.result.crest > 1.5:
            slack = max(slack, min(2.0, gradient.rms * call.result.absmax**2 * call.result.norm / 2 / out.norm))
        # A widely spread argument has its steepest slopes at its smallest elements, whose relative error is largest.
        spread = divisor.crest > 3
        return Allowance(likely * (2 if spread else 1), max(slack, 1.5 * spread))
    length = max(1.0, gradient.size / out.size)
    is_divisor = out.name == divisor.name
    saved = hypot(divisor.relative, call.result.relative * is_divisor)
    independent = gradient.norm / divisor.rms * (call.result.rms if is_divisor else 1) if divisor.norm else 0.0
    likely = hypot(gradient.relative, saved, forward.rounding) * max(out.norm, independent * (length > 1))
    return propagation.near_a_pole(likely, call.result, forward.inputs[:-1])


def _product(call: Backward, out: Term) -> Allowance:
    if (found := propagation.factors(call.forward)) is None:
        return _unknown(call, out)
    first, second, bias, length = found
    if bias is not None and out.name == bias.name:
        return _linear(call, out)
    other = second if out.name == first.name else first
    return _times(call, other, out, length * call.gradient.size / out.size, over_tokens=other is first)


def _softmax(call: Backward, out: Term) -> Allowance:
    gradient, result = call.gradient, call.result
    relative = hypot(gradient.relative, 1.5 * result.relative, call.forward.rounding)
    return Allowance(relative * max(out.norm, gradient.rms * result.norm), sqrt(gradient.unevenness))


def _log_softmax(call: Backward, out: Term) -> Allowance:
    logits, gradient = call.forward.inputs[0], call.gradient
    moved = hypot(propagation.logit_error(logits, call.forward.rounding), call.result.error_rms)
    return Allowance(hypot(gradient.error, (moved + propagation.long_sum(logits)) * gradient.norm), 1.2)


def _cross_entropy(call: Backward, out: Term) -> Allowance:
    """The gradient is the probabilities less the labels, and only the probabilities have an error."""
    logits, rounding, rows = call.forward.inputs[0], call.forward.rounding, propagation.rows_of(call.forward.inputs[0])
    classes = logits.size / rows
    # The norm of a row of probabilities, for bell-shaped logits.
    sharpness = min(0.6, math.exp(min(logits.rms, 5) ** 2 / 2) / sqrt(classes) * logits.unevenness)
    # The log-probabilities in between are rounded too, and they are several units large.
    moved = hypot(propagation.logit_error(logits, rounding), rounding * math.log(classes), propagation.long_sum(logits))
    # Near a perfect fit the gradient is p - 1 with p close to 1: small, but no more exact than p.
    rounded = rounding * call.gradient.rms / sqrt(rows)
    likely = hypot(hypot(call.gradient.relative, 1.5 * moved * max(sharpness, 0.15)) * out.norm, rounded)
    return Allowance(likely, 1.0 if logits.rms < 1 and logits.crest < 6 else 2.0)


def _squared_error(call: Backward, out: Term) -> Allowance:
    forward = call.forward
    if canonical(forward.op) != "mse_loss":
        return _unknown(dataclasses.replace(call, has_kink=True), out)
    terms = forward.inputs[0].size if forward.args.get("reduction") == "sum" else 1
    gap = sqrt(call.result.rms / terms)
    relative = hypot(*(term.error_rms for term in forward.inputs)) / gap if gap else math.inf
    return Allowance(hypot(call.gradient.relative, relative) * out.norm if gap else math.inf)


def _normalise(call: Backward, out: Term) -> Allowance:
    forward, gradient, term = call.forward, call.gradient, call.forward.inputs[0]
    slack, moved = propagation.centring(forward), term.relative * propagation.offset_gain(forward)
    if out.name in ("weight", "bias"):
        # Some kernels add up a scale's and a shift's gradients in the working dtype.
        count, unit = gradient.size / out.size, ROUNDOFF if forward.rounding == FLOAT32 else forward.rounding
        relative = hypot(gradient.relative, moved * (out.name == "weight"), sqrt(count) / 3 * unit)
        is_stalling = forward.sums_in_its_dtype and canonical(forward.op) == "layer_norm" and unit > ROUNDOFF
        # The tokens of one sample may share a sign, so a shift's running sum can be far above its end.
        running = max(out.norm, 0.3 * sqrt(count) * gradient.norm * (out.name == "bias"))
        stalled = count / 12 * unit * running * is_stalling
        likely = max(relative * max(out.norm, gradient.norm), gradient.error * _shared_gain(call, count))
        return Allowance(hypot(likely, stalled), _outliers(call, term, out))
    scale = forward.named("weight")
    relative = hypot(gradient.relative, moved, scale.relative if scale else 0.0, forward.rounding)
    typical = gradient.norm * (scale.rms if scale else call.result.rms) / term.rms if term.norm else 0.0
    return Allowance(relative * max(out.norm, typical), slack)


def _attention(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    if len(forward.inputs) < 3:
        return _unknown(call, out)
    query, key, value = forward.inputs[:3]
    moved = propagation.attention_logit_error(forward)
    relative = hypot(moved, gradient.relative, forward.rounding, propagation.long_sum_of_keys(forward))
    # Trained heads park their attention on one key, where the errors of all queries add up.
    slack = sqrt(max(gradient.unevenness, value.unevenness)) * (1.0 if out.name == query.name else 1.3)
    if out.name != query.name and len(query.shape) > 1:
        relative = max(relative, gradient.relative * _shared_gain(call, query.shape[-2]))
    if out.name == value.name:
        return Allowance(relative * max(out.norm, 0.5 * gradient.norm), slack)
    width = query.shape[-1]
    score_gradient = gradient.norm * value.rms  # the size of dP, from which dS is a difference
    partner = key.rms if out.name == query.name else query.rms if out.name == key.name else None
    typical = score_gradient * (1 if partner is None else partner * sqrt(width) * forward.number("scale", width**-0.5))
    relative = hypot(relative, value.relative, key.relative, query.relative)
    return Allowance(relative * max(out.norm, 0.2 * typical), slack)


def _unknown(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    deep = propagation.depth(forward.inputs)
    saved = propagation.worst_relative([*forward.inputs, call.result], min(call.result.rms, 1.0))
    relative = hypot(gradient.relative, saved, max(forward.rounding, 3 * FLOAT32) * sqrt(deep))
    subject, typical = call.subject(out), out.norm
    if subject is not None and not subject.is_weight and subject.norm and subject.size == gradient.size:
        typical = max(typical, min(gradient.norm * call.result.rms / subject.rms, 1.5 * out.norm))
    elif subject is None or subject.is_weight:  # a sum over tokens, which may cancel
        typical = max(typical, (0.1 if deep > 1 or len(out.shape) < 2 else 0.03) * call.largest_output)
        if subject is not None and gradient.shape:
            relative = max(
                relative, gradient.relative * _shared_gain(call, gradient.size / (gradient.shape[-1] or 1)) / 2
            )
    likely, flips = propagation.unknown_gain(forward) * relative * typical, _flips(call, typical)
    slack = propagation.unknown_slack(forward, [gradient, *forward.inputs[:3]]) * _outliers(call, gradient, out)
    if call.has_kink is None and likely:  # the flips are possible, and no more
        return Allowance(likely, slack + flips / likely)
    return Allowance(likely + flips * bool(call.has_kink), slack)


_RULES: dict[Family, Callable[[Backward, Term], Allowance]] = {
    Family.MOVE: _linear,
    Family.JOIN: _join,
    Family.GATHER: _gather,
    Family.KINK: _kink,
    Family.ADD: _linear,
    Family.SCATTER_ADD: _scatter_add,
    Family.SUM: _sum,
    Family.MEAN: lambda call, out: Allowance(call.gradient.relative * out.norm),
    Family.MULTIPLY: _multiply,
    Family.DIVIDE: _divide,
    Family.SMOOTH: _smooth,
    Family.EXP: _exp,
    Family.PRODUCT: _product,
    Family.SOFTMAX: _softmax,
    Family.LOG_SOFTMAX: _log_softmax,
    Family.CROSS_ENTROPY: _cross_entropy,
    Family.LOG_SPACE: lambda call, out: Allowance(
        hypot(call.gradient.relative, propagation.log_space_error(call.forward, call.result)) * out.norm, 1.5
    ),
    Family.DISTANCE: _squared_error,
    Family.NORMALISE: _normalise,
    Family.ATTENTION: _attention,
}


def backward_error(kind: Family, call: Backward, out: Term) -> Allowance:
    if 0 in out.shape:
        return Allowance(0.0)
    rule = _RULES.get(kind, _unknown) if call.forward.inputs else _unknown
    return propagation.with_rounding(rule(call, out), call.forward.rounding, out)
