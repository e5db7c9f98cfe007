"""Operators without a rule: the user's own functions, whole modules, and rare operators."""

from __future__ import annotations

import functools
import re
from math import hypot, sqrt

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import flip_error, outliers, shared_gain
from trainprobe.analysis.compare.error_model.terms import Allowance, Backward, Call, Family, Term
from trainprobe.numerics.dtypes import FLOAT32


def unknown(call: Call, out: Term) -> Allowance:
    deep = _depth(call.inputs)
    relative = hypot(_worst_relative(call.inputs, min(out.rms, 1.0)), max(call.rounding, 3 * FLOAT32) * sqrt(deep))
    return Allowance(_unknown_gain(call) * relative * out.norm, _unknown_slack(call, call.inputs[:3]))


def unknown_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    deep = _depth(forward.inputs)
    saved = _worst_relative([*forward.inputs, call.result], min(call.result.rms, 1.0))
    relative = hypot(gradient.relative, saved, max(forward.rounding, 3 * FLOAT32) * sqrt(deep))
    subject, typical = call.subject(out), out.norm
    if subject is not None and not subject.is_weight and subject.norm and subject.size == gradient.size:
        typical = max(typical, min(gradient.norm * call.result.rms / subject.rms, 1.5 * out.norm))
    elif subject is None or subject.is_weight:  # a sum over tokens, which may cancel
        typical = max(typical, (0.1 if deep > 1 or len(out.shape) < 2 else 0.03) * call.largest_output)
        if subject is not None and gradient.shape:
            relative = max(
                relative, gradient.relative * shared_gain(call, gradient.size / (gradient.shape[-1] or 1)) / 2
            )
    likely, flips = _unknown_gain(forward) * relative * typical, flip_error(call, typical)
    slack = _unknown_slack(forward, [gradient, *forward.inputs[:3]]) * outliers(call, gradient, out)
    if call.has_kink is None and likely:  # the flips are possible, and no more
        return Allowance(likely, slack + flips / likely)
    return Allowance(likely + flips * bool(call.has_kink), slack)


def _worst_relative(terms: list[Term], scale: float) -> float:
    """A bias that is nothing but noise is judged against the values that it is added to."""
    return max(
        (
            term.error_rms / max(term.rms, scale, 1e-30) if term.is_weight and len(term.shape) < 2 else term.relative
            for term in terms
        ),
        default=0.0,
    )


def _depth(terms: list[Term]) -> float:
    """Code with many weight matrices is deep: it rounds many times, and amplifies what comes in."""
    return sqrt(max(1, sum(term.is_weight and len(term.shape) > 1 for term in terms)))


def _unknown_gain(call: Call) -> float:
    return (3.3 if call.is_opaque else 1.2) * sqrt(_depth(call.inputs))


def _unknown_slack(call: Call, terms: list[Term]) -> float:
    """It may hold an exponential, which turns an absolute error into a relative one."""
    if _is_ill_conditioned(call.op):
        return th.ILL_CONDITIONED_SLACK
    uneven = max((term.unevenness for term in terms), default=1.0)
    size = max((term.rms for term in terms if not term.is_weight), default=1.0)
    return max(th.UNKNOWN_SLACK * max(sqrt(uneven), min(size, 4.0)), 2.0 * call.is_opaque)


@functools.cache
def _is_ill_conditioned(op: str) -> bool:
    """These can amplify an error without limit, by values that no fingerprint shows."""
    pattern = (
        "[cp]dist|p?inv(erse|_ex)?|solve(_ex)?|cholesky.*|eig.*|svd.*|qr|(s?log)?det|lstsq|lu.*|matrix_(exp|power)"
        "|a(rc)?(cos|sin|cosh|tanh|tan2)|tan|logit|erfinv|remainder|fmod|frac|angle"
    )
    return bool(re.fullmatch(pattern, canonical(op)))


UNKNOWN = Family(".*", unknown, unknown_backward, has_rule=False)
