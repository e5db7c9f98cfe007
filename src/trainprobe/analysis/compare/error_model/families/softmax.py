"""Softmax, and the attention that holds one."""

from __future__ import annotations

from math import hypot, sqrt

from trainprobe.analysis.compare.error_model.families.estimates import logit_error, long_sum, shared_gain
from trainprobe.analysis.compare.error_model.families.unknown import unknown, unknown_backward
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Call, Family, Term
from trainprobe.numerics.dtypes import FLOAT32


def _softmax(call: Call, out: Term) -> Allowance:
    # Up to half the logits are masked, and the rest hold all the error.
    logits = call.inputs[0]
    relative = 1.4 * _masked_row_error(logit_error(logits, FLOAT32), call) + long_sum(logits)
    return Allowance(relative * out.norm, logits.unevenness)


def _softmax_backward(call: Backward, out: Term) -> Allowance:
    gradient, result = call.gradient, call.result
    relative = hypot(gradient.relative, 1.5 * result.relative, call.forward.rounding)
    return Allowance(relative * max(out.norm, gradient.rms * result.norm), sqrt(gradient.unevenness))


def _log_softmax(call: Call, out: Term) -> Allowance:
    term = call.inputs[0]
    return Allowance(1.4 * term.error + FLOAT32 * term.norm + long_sum(term) * sqrt(out.size), term.unevenness)


def _log_softmax_backward(call: Backward, out: Term) -> Allowance:
    logits, gradient = call.forward.inputs[0], call.gradient
    moved = hypot(logit_error(logits, call.forward.rounding), call.result.error_rms)
    return Allowance(hypot(gradient.error, (moved + long_sum(logits)) * gradient.norm), 1.2)


def _attention(call: Call, out: Term) -> Allowance:
    if len(call.inputs) < 3:
        return unknown(call, out)
    value = call.inputs[2]
    typical = max(out.norm, 0.3 * value.rms * sqrt(out.size))
    relative = hypot(_attention_logit_error(call), value.relative, call.rounding, _long_sum_of_keys(call))
    return Allowance(relative * typical, sqrt(max(term.unevenness for term in call.inputs[:3])))


def _attention_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    if len(forward.inputs) < 3:
        return unknown_backward(call, out)
    query, key, value = forward.inputs[:3]
    moved = _attention_logit_error(forward)
    relative = hypot(moved, gradient.relative, forward.rounding, _long_sum_of_keys(forward))
    # Trained heads park their attention on one key, where the errors of all queries add up.
    slack = sqrt(max(gradient.unevenness, value.unevenness)) * (1.0 if out.name == query.name else 1.3)
    if out.name != query.name and len(query.shape) > 1:
        relative = max(relative, gradient.relative * shared_gain(call, query.shape[-2]))
    if out.name == value.name:
        return Allowance(relative * max(out.norm, 0.5 * gradient.norm), slack)
    width = query.shape[-1]
    score_gradient = gradient.norm * value.rms  # the size of dP, from which dS is a difference
    partner = key.rms if out.name == query.name else query.rms if out.name == key.name else None
    typical = score_gradient * (1 if partner is None else partner * sqrt(width) * forward.number("scale", width**-0.5))
    relative = hypot(relative, value.relative, key.relative, query.relative)
    return Allowance(relative * max(out.norm, 0.2 * typical), slack)


def _attention_logit_error(call: Call) -> float:
    query, key = call.inputs[0], call.inputs[1]
    width = query.shape[-1]
    logits = query.rms * key.rms * sqrt(width) * call.number("scale", 1 / sqrt(width))
    mask = call.named("attn_mask")
    error = logits * hypot(query.relative, key.relative, call.rounding)
    return _masked_row_error(hypot(error, logit_error(mask, call.rounding) if mask else 0.0), call)


def _masked_row_error(error: float, call: Call) -> float:
    """In a row that is masked throughout, the mask's last place rounds the logits, and now and then another way."""
    last_place = call.mask * 2 * max(ROUNDOFF, call.rounding)
    return hypot(error, 0.2 * sqrt(error * last_place)) if last_place < 0.02 else error


def _long_sum_of_keys(call: Call) -> float:
    shape = call.inputs[1].shape
    return ROUNDOFF * sqrt(shape[-2] if len(shape) > 1 else 1) * 0.3


FAMILIES = [
    Family(
        "softmax", _softmax, _softmax_backward, is_softmax=True, is_pure=True, has_exponential=True, takes_logits=True
    ),
    Family("log_softmax", _log_softmax, _log_softmax_backward, has_exponential=True, takes_logits=True),
    Family(
        "scaled_dot_product_attention",
        _attention,
        _attention_backward,
        is_attention=True,
        is_pure=True,
        has_exponential=True,
    ),
]
