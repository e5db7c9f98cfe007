"""First-order estimates that the rules of several families share."""

from __future__ import annotations

import math
from math import hypot, sqrt

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Crossings, Term
from trainprobe.numerics.fingerprint import SKETCH


def with_rounding(allowance: Allowance, rounding: float, out: Term) -> Allowance:
    likely = hypot(allowance.likely, rounding * out.norm)
    return Allowance(likely, hypot(allowance.widest, rounding * out.norm) / likely if 0 < likely < math.inf else 1.0)


def spread(term: Term, out: Term) -> float:
    """An input's error once it has been broadcast to the output."""
    return term.error * sqrt(max(1.0, out.size / term.size))


def moved(term: Term, out: Term) -> float:
    """Elements are copied, picked or dropped."""
    if term.is_low_rank or min(term.size, 8 * out.size) <= SKETCH:  # the few that are picked may hold all of the error
        return spread(term, out)
    share = term.error * sqrt(out.size / term.size)
    own = term.error / term.norm * out.norm if term.norm else share
    return min(spread(term, out), max(own, min(share, th.CANCELLATION * own)))


def add_parts(parts: list[Term], rounding: float) -> float:
    """Gradients that took two paths from one source can have the same error, or opposite ones."""
    errors, norms = [part.error for part in parts], [part.norm for part in parts]
    return hypot(min(sum(errors), 1.4 * hypot(*errors)), rounding * hypot(*norms) * len(parts) ** 0.25)


def reduction(term: Term, out: Term, count: float, rounding: float) -> float:
    """Sums of `count` elements."""
    accumulated = ROUNDOFF * max(sqrt(count) / 4, count / 2000)
    return hypot(term.relative, rounding / 2, accumulated) * max(out.norm, term.norm)


def averaged(count: float) -> float:
    """Noise averages out, and an error that a whole row shares does not."""
    return max(0.4, count**-0.5)


def long_sum(term: Term) -> float:
    """The relative rounding of a float32 sum along the last axis."""
    length = term.shape[-1] if term.shape else 1
    return ROUNDOFF * max(sqrt(length) / 4, length / 500)


def logit_error(logits: Term, rounding: float) -> float:
    """Softmax turns its input's absolute error into a relative one."""
    return hypot(logits.error_rms, rounding * logits.rms * 0.5)


def elementwise_product(first: Term, second: Term, out: Term) -> Allowance:
    """A result far below its factors' sizes means that the large elements of one meet the small ones of the other."""
    independent = first.rms * second.rms * sqrt(out.size)
    typical = max(out.norm, min(independent, sqrt(th.CANCELLATION) * out.norm)) if out.norm else independent
    slack = min(2.0, sqrt(independent / typical)) if independent > typical else 1.0
    return Allowance(hypot(first.relative, second.relative) * typical, slack)


def shared_gain(call: Backward, tokens: float) -> float:
    """In a sum over tokens, the part of an error that they share adds up, where noise cancels.

    In float32 the kernels' small biases are much of the error, and in the narrow dtypes rounding drowns them.
    """
    share = 0.6 if call.gradient.is_low_rank else 0.25 if call.forward.rounding <= th.FINE_ROUNDING else 0.06
    return max(1.0, share * sqrt(tokens))


def outliers(call: Backward, activations: Term, out: Term) -> float:
    """A weight's gradient is a sum over tokens, and an outlier channel has one sign in all of them.

    In a vector, that one channel can be all of the error.
    """
    subject = call.subject(out)
    if subject is None or not subject.is_weight:
        return 1.0
    return 1.3 * activations.unevenness ** (2 if len(out.shape) < 2 else 1)


def linear_backward(call: Backward, out: Term) -> Allowance:
    """The gradient is only moved, copied, or summed over a broadcast."""
    gradient = call.gradient
    if gradient.size > out.size and canonical(call.forward.op) not in ("pad", "cat"):
        likely = reduction(gradient, out, gradient.size / out.size, call.forward.rounding)
        if out.shape[-1:] == gradient.shape[-1:] or out.name == "bias":
            # A loss on pooled tokens gives all tokens of a sample one error, in any dtype.
            tokens = gradient.size / out.size
            likely = max(likely, gradient.error * max(shared_gain(call, tokens), min(2.5, 0.3 * sqrt(tokens))))
        return Allowance(likely, 1.2 * outliers(call, gradient, out))
    return Allowance(max(gradient.relative * out.norm, min(gradient.error, 2 * gradient.relative * out.norm)))


def flip_error(call: Backward, scale: float) -> float:
    """An input that has moved by a fraction r crosses a kink in about that fraction of its elements."""
    moved = max((term.relative for term in call.forward.inputs), default=0.0)
    if call.crossings is Crossings.NONE or not (moved or call.result.error or call.crossings is Crossings.SOME):
        return 0.0
    gradient, elements = call.gradient, max((term.size for term in call.forward.inputs), default=1)
    if call.crossings is Crossings.MANY_OR_NONE and max(moved, call.result.relative) * elements < 0.5:
        return 0.0
    one_element = gradient.absmax / gradient.norm if gradient.norm and gradient.size > 1 else 1e-2
    return (sqrt(min(1.0, max(moved, call.result.relative))) + one_element / 2) * scale
