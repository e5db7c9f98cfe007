"""Loss functions."""

from __future__ import annotations

import dataclasses
import math
from math import hypot, sqrt

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import averaged, logit_error, long_sum
from trainprobe.analysis.compare.error_model.families.unknown import unknown_backward
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Call, Family, Term


def _cross_entropy(call: Call, out: Term) -> Allowance:
    logits, rows = call.inputs[0], _rows_of(call.inputs[0])
    each = 1.4 * logit_error(logits, call.rounding) * averaged(rows / out.size) + long_sum(logits)
    terms = rows if call.args.get("reduction") == "sum" else sqrt(out.size)
    summed = ROUNDOFF * sqrt(rows) / 4 + sum(term.relative for term in call.inputs[1:])
    return Allowance(hypot(each * terms, summed * out.norm))


def _cross_entropy_backward(call: Backward, out: Term) -> Allowance:
    """The gradient is the probabilities less the labels, and only the probabilities have an error."""
    logits, rounding, rows = call.forward.inputs[0], call.forward.rounding, _rows_of(call.forward.inputs[0])
    classes = logits.size / rows
    # The norm of a row of probabilities, for bell-shaped logits.
    sharpness = min(0.6, math.exp(min(logits.rms, 5) ** 2 / 2) / sqrt(classes) * logits.unevenness)
    # The log-probabilities in between are rounded too, and they are several units large.
    moved = hypot(logit_error(logits, rounding), rounding * math.log(classes), long_sum(logits))
    # Near a perfect fit the gradient is p - 1 with p close to 1: small, but no more exact than p.
    rounded = rounding * call.gradient.rms / sqrt(rows)
    likely = hypot(hypot(call.gradient.relative, 1.5 * moved * max(sharpness, 0.15)) * out.norm, rounded)
    return Allowance(likely, 1.0 if logits.rms < 1 and logits.crest < 6 else 2.0)


def _rows_of(logits: Term) -> float:
    return logits.size / (logits.shape[1] if len(logits.shape) > 1 else logits.size)


def _squared_error(call: Call, out: Term) -> Allowance:
    """The result is a power of the difference of two inputs, so it tells how large that is."""
    count, error = call.inputs[0].size / out.size, hypot(*(term.error_rms for term in call.inputs))
    terms = count if call.args.get("reduction") == "sum" else 1.0
    slope = 2 * sqrt(out.rms / terms) if canonical(call.op) == "mse_loss" else 1.0
    summed = hypot(ROUNDOFF * sqrt(count) / 8, call.rounding / 2) * out.norm
    return Allowance(hypot(slope * error * averaged(count) * terms * sqrt(out.size), summed))


def _squared_error_backward(call: Backward, out: Term) -> Allowance:
    forward = call.forward
    if canonical(forward.op) != "mse_loss":
        return unknown_backward(dataclasses.replace(call, has_kink=True), out)
    terms = forward.inputs[0].size if forward.args.get("reduction") == "sum" else 1
    gap = sqrt(call.result.rms / terms)
    relative = hypot(*(term.error_rms for term in forward.inputs)) / gap if gap else math.inf
    return Allowance(hypot(call.gradient.relative, relative) * out.norm if gap else math.inf)


def _log_space(call: Call, out: Term) -> Allowance:
    return Allowance(hypot(_log_space_error(call, out), call.inputs[0].relative * out.norm))


def _log_space_backward(call: Backward, out: Term) -> Allowance:
    return Allowance(hypot(call.gradient.relative, _log_space_error(call.forward, call.result)) * out.norm, 1.5)


def _log_space_error(call: Call, result: Term) -> float:
    """Of log-probabilities that are added up along a sequence."""
    term = call.inputs[0]
    steps = max(term.shape[:-1], default=1)
    return hypot(term.error_rms, ROUNDOFF * max(term.rms * steps, result.absmax) / 2, call.rounding) * sqrt(steps) / 2


FAMILIES = [
    Family(
        "cross_entropy",
        _cross_entropy,
        _cross_entropy_backward,
        has_exponential=True,
        takes_logits=True,
        rounds_as_its_input=True,
    ),
    Family("ctc_loss|rnnt_loss|logcumsumexp", _log_space, _log_space_backward),
    Family("(mse|l1|smooth_l1|huber)_loss", _squared_error, _squared_error_backward),
]
