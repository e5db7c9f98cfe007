"""Sums and means."""

from __future__ import annotations

from math import hypot, sqrt

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import (
    add_parts,
    averaged,
    linear_backward,
    logit_error,
    long_sum,
    reduction,
    spread,
)
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Call, Family, Term


def _add(call: Call, out: Term) -> Allowance:
    return Allowance(hypot(*(spread(term, out) for term in call.inputs)) * max(1.0, call.number("alpha", 1)))


def _scatter_add(call: Call, out: Term) -> Allowance:
    relative = max(term.relative for term in call.inputs)
    return Allowance(max(add_parts(call.inputs, call.rounding), relative * out.norm))


def _scatter_add_backward(call: Backward, out: Term) -> Allowance:
    return Allowance(call.gradient.relative * out.norm, 1.3)


def _sum(call: Call, out: Term) -> Allowance:
    term, name = call.inputs[0], canonical(call.op)
    if name == "cumsum":
        return _cumulated(term, out, call.length_along(term), call.rounding)
    count = term.size / out.size
    if name == "logsumexp":
        return Allowance(hypot(logit_error(term, call.rounding), long_sum(term)) * sqrt(out.size), 1.5)
    if name == "norm" and call.number("p", call.number("ord", 2)) >= 2:
        return Allowance(reduction(term, out, count, 0.0) * averaged(count), 1.5)
    return Allowance(reduction(term, out, count, call.rounding), 1.2)


def _sum_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient, name = call.forward, call.gradient, canonical(call.forward.op)
    if name == "cumsum":
        return _cumulated(gradient, out, forward.length_along(gradient), forward.rounding)
    saved = 0.0
    if name == "logsumexp":
        saved = hypot(logit_error(forward.inputs[0], forward.rounding), call.result.error_rms)
    elif name == "norm":
        saved = hypot(forward.inputs[0].relative, call.result.relative)
    return Allowance(hypot(gradient.relative, saved) * out.norm, 1.2 if saved else 1.0)


def _cumulated(term: Term, out: Term, length: int, rounding: float) -> Allowance:
    relative = hypot(term.relative, rounding / 2, ROUNDOFF * sqrt(length) / 4)
    return Allowance(relative * max(out.norm, term.norm * sqrt(length / 2)), 1.2)


def _mean(call: Call, out: Term) -> Allowance:
    term = call.inputs[0]
    count = max(1.0, term.size / out.size)
    relative = hypot(term.relative, ROUNDOFF * max(sqrt(count) / 4, count / 2000))
    noise = hypot(relative, call.rounding / 2) * term.norm / count
    return Allowance(max(noise, relative * averaged(count) * out.norm), 1.3)


def _mean_backward(call: Backward, out: Term) -> Allowance:
    return Allowance(call.gradient.relative * out.norm)


FAMILIES = [
    Family("add|r?sub", _add, linear_backward, adds=True, is_linear=True, is_pure=True),
    Family("index_add|scatter_add", _scatter_add, _scatter_add_backward, is_linear=True),
    Family("sum|cumsum|norm", _sum, _sum_backward),
    Family("logsumexp", _sum, _sum_backward, takes_logits=True),
    Family("mean|.*avg_?pool.*|nll_loss", _mean, _mean_backward, is_linear=True),
]
