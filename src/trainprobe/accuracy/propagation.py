"""The error that a healthy call may put out, given the errors that came in.

Errors here are norms of differences. Each rule is a first-order estimate from shapes and norms alone. Where
a result may be far smaller than the terms that made it (cancellation), it scales with the terms.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from math import hypot, sqrt
from typing import Any

from trainprobe.accuracy.operators import Family, canonical
from trainprobe.rounding import FLOAT32

ROUNDOFF = 2.0**-24


@dataclasses.dataclass(slots=True)
class Term:
    """A tensor as the rules see it."""

    name: str
    error: float
    norm: float
    absmax: float
    size: int
    shape: tuple[int, ...]
    is_weight: bool = False

    @property
    def relative(self) -> float:
        return self.error / self.norm if self.norm else float(self.error > 0)

    @property
    def rms(self) -> float:
        return self.norm / sqrt(self.size)

    @property
    def error_rms(self) -> float:
        return self.error / sqrt(self.size)

    @property
    def crest(self) -> float:
        return self.absmax / self.rms if self.norm else 1.0

    @property
    def unevenness(self) -> float:
        """When a few large elements make the norm, the relative error says little about the rest."""
        return sqrt(max(1.0, self.crest / 8))


@dataclasses.dataclass(slots=True)
class Call:
    """A forward call: its float inputs, and the relative rounding that it is allowed."""

    op: str
    args: dict[str, Any]
    inputs: list[Term]
    rounding: float

    def number(self, name: str, default: float) -> float:
        value = self.args.get(name)
        return abs(value) if isinstance(value, int | float) and math.isfinite(value) else default

    def named(self, name: str) -> Term | None:
        return next((term for term in self.inputs if term.name == name), None)


def _spread(term: Term, out: Term) -> float:
    """An input's error once it has been broadcast to the output."""
    return term.error * sqrt(max(1.0, out.size / term.size))


def _move(call: Call, out: Term) -> float:
    return hypot(*(_spread(term, out) for term in call.inputs))


def _join(call: Call, out: Term) -> float:
    return hypot(*(term.error for term in call.inputs))


def _gather(call: Call, out: Term) -> float:
    # One wrong row may be picked many times.
    table = call.inputs[0]
    rows = out.size / (out.shape[-1] if len(table.shape) > 1 and out.shape else 1)
    return max(table.error * max(1.0, sqrt(rows) / 2), 2 * table.relative * out.norm)


def _add(call: Call, out: Term) -> float:
    return _move(call, out) * max(1.0, call.number("alpha", 1))


def add_parts(parts: list[Term], rounding: float) -> float:
    return sum(part.error for part in parts) + rounding * hypot(*(part.norm for part in parts))


def reduction(term: Term, out: Term, count: float, rounding: float) -> float:
    """Sums of `count` elements, at worst: all their errors point one way."""
    accumulated = ROUNDOFF * max(sqrt(count) / 4, count / 2000) * max(out.norm, term.norm)
    return term.error * sqrt(count) + rounding * term.norm + accumulated


def _scatter_add(call: Call, out: Term) -> float:
    return 2 * add_parts(call.inputs, call.rounding)


def _sum(call: Call, out: Term) -> float:
    term, name = call.inputs[0], canonical(call.op)
    count = max(term.shape, default=1) if name == "cumsum" else term.size / out.size
    if name == "logsumexp" or (name == "norm" and call.number("p", call.number("ord", 2)) >= 2):
        return term.error + reduction(dataclasses.replace(term, error=0.0), out, count, 0.0)
    return reduction(term, out, count, call.rounding) * (sqrt(count) if name == "cumsum" else 1)


def _mean(call: Call, out: Term) -> float:
    term = call.inputs[0]
    count = max(1.0, term.size / out.size)
    total = dataclasses.replace(out, norm=out.norm * count)
    return max(reduction(term, total, count, call.rounding) / count, term.relative * out.norm)


def _multiply(call: Call, out: Term) -> float:
    name, terms = canonical(call.op), call.inputs
    power = 2 if name == "square" else max(1.0, call.number("exponent", 2)) if name == "pow" else 1
    if name == "pow" and (len(terms) > 1 or not 1 <= call.args.get("exponent", 0) <= 8):
        return _divide(call, out)
    relative = hypot(*(term.relative for term in terms))
    if len(terms) == 1:
        return power * relative * out.norm * (terms[0].unevenness if power > 1 else 1)
    typical = max(out.norm, terms[0].rms * terms[1].rms * sqrt(out.size))
    return relative * typical * max(term.unevenness for term in terms)


def _divide(call: Call, out: Term) -> float:
    """The smallest elements of a divisor decide, and its relative error is that of its largest."""
    terms = call.inputs
    if len(terms) == 1 and "other" in call.args and canonical(call.op) == "div":
        return terms[0].relative * out.norm
    divisor = terms[-1]
    if (slope := steepest_slope(call, out)) is not None:
        return slope * divisor.error
    scale = max(out.norm, sqrt(out.size)) if canonical(call.op).startswith("log") else out.norm
    return hypot(*(term.relative for term in terms)) * scale * max(out.crest, divisor.crest)


def steepest_slope(call: Call, out: Term) -> float | None:
    """Known exactly where the largest result comes from the smallest argument."""
    if canonical(call.op) == "rsqrt":
        return out.absmax**3 / 2
    return out.absmax**2 if canonical(call.op) == "reciprocal" else None


def _smooth(call: Call, out: Term) -> float:
    # Kernels are accurate against the argument, not against a small result.
    term = call.inputs[0]
    return typical_slope(call, out) * hypot(term.error, FLOAT32 * min(term.norm, sqrt(term.size)))


def typical_slope(call: Call, out: Term) -> float:
    """A gate such as GELU passes errors on about as it passes values on. No other slope exceeds 1."""
    term = call.inputs[0]
    if canonical(call.op) in ("gelu", "silu", "mish") and term.norm:
        return min(1.1, max(0.5, out.norm / term.norm) * term.unevenness)
    return 1.0


def _exp(call: Call, out: Term) -> float:
    term = call.inputs[0]
    return term.error_rms * out.norm * out.unevenness + FLOAT32 * term.rms * out.norm


def factors(call: Call) -> tuple[Term, Term, Term | None, float] | None:
    """A product's two factors, its bias, and the number of terms in each of its sums."""
    name = canonical(call.op)
    bias = call.named("input" if name in ("addmm", "baddbmm") else "bias")
    pair = [term for term in call.inputs if term is not bias]
    if len(pair) != 2 or not (pair[0].shape and pair[1].shape):
        return None
    length = pair[1].size / pair[1].shape[0] if name.startswith("conv") else pair[0].shape[-1]
    return pair[0], pair[1], bias, length


def product(first: Term, second: Term, out: Term, length: float, call: Call) -> float:
    typical = max(out.norm, first.rms * second.rms * sqrt(length * out.size))
    uneven = max(first.unevenness, second.unevenness)
    # A weight drifts along the very activations that it is then multiplied with.
    errors = [term.relative * (max(1.0, sqrt(length) / 3) if term.is_weight else 1) for term in (first, second)]
    # One running float32 sum is the least exact honest order; convolution transforms lose more.
    accumulated = ROUNDOFF * sqrt(length) * (1.0 if "conv" in call.op.lower() else 0.3)
    return typical * hypot(hypot(*errors) * uneven, call.rounding, accumulated)


def _product(call: Call, out: Term) -> float:
    if (found := factors(call)) is None:
        return unknown(call, out)
    first, second, bias, length = found
    return hypot(product(first, second, out, length, call), _spread(bias, out) if bias else 0.0)


def logit_error(logits: Term, rounding: float) -> float:
    """Softmax turns its input's absolute error into a relative one."""
    return hypot(logits.error_rms * logits.unevenness, rounding * logits.rms * 0.5)


def _softmax(call: Call, out: Term) -> float:
    # Up to half the logits are masked, and the rest hold all the error.
    return 1.5 * logit_error(call.inputs[0], FLOAT32) * out.norm + long_sum(call.inputs[0]) * out.norm


def long_sum(term: Term) -> float:
    """The relative rounding of a float32 sum along the last axis."""
    length = term.shape[-1] if term.shape else 1
    return ROUNDOFF * max(sqrt(length) / 4, length / 500)


def _log_softmax(call: Call, out: Term) -> float:
    term = call.inputs[0]
    return 2 * term.error * term.unevenness + FLOAT32 * term.norm + long_sum(term) * sqrt(out.size)


def _cross_entropy(call: Call, out: Term) -> float:
    logits = call.inputs[0]
    rows = logits.size / (logits.shape[1] if len(logits.shape) > 1 else logits.size)
    each = 2 * logit_error(logits, call.rounding) + long_sum(logits)
    terms = rows if call.args.get("reduction") == "sum" else sqrt(out.size)
    return each * terms + (ROUNDOFF * sqrt(rows) + sum(t.relative for t in call.inputs[1:])) * out.norm


def centring(call: Call) -> float:
    """A channel's mean can be several times its spread; a row's seldom is."""
    return 3.0 if canonical(call.op) in ("batch_norm", "instance_norm", "group_norm") else 1.0


def _normalise(call: Call, out: Term) -> float:
    term, gain = call.inputs[0], centring(call)
    if out.name.startswith("running"):
        return unknown(call, dataclasses.replace(out, norm=max(out.norm, term.rms * sqrt(out.size))))
    scale, shift = call.named("weight"), call.named("bias")
    typical = max(out.norm, (scale.rms if scale else 1.0) * sqrt(out.size) if "norm" in call.op[-4:].lower() else 0)
    statistics = ROUNDOFF * sqrt(term.size / (scale.size if scale else 1)) / 4 if gain > 1 else long_sum(term)
    own = gain * hypot(term.relative * term.unevenness, FLOAT32, statistics) * typical
    running = [t.error_rms / max(t.rms, term.rms, 1e-30) * typical for t in call.inputs if "running" in t.name]
    weights = [_spread(t, out) * (out.unevenness if t is scale else 1) for t in (scale, shift) if t]
    return hypot(own, *running, *weights)


def attention_logit_error(call: Call) -> float:
    query, key = call.inputs[0], call.inputs[1]
    width = query.shape[-1]
    logits = query.rms * key.rms * sqrt(width) * call.number("scale", 1 / sqrt(width))
    errors = hypot(query.relative, key.relative, call.rounding) * max(query.unevenness, key.unevenness)
    mask = call.named("attn_mask")
    return hypot(1.5 * logits * errors, 1.5 * logit_error(mask, call.rounding) if mask else 0.0)


def _attention(call: Call, out: Term) -> float:
    if len(call.inputs) < 3:
        return unknown(call, out)
    value = call.inputs[2]
    typical = max(out.norm, 0.5 * value.rms * sqrt(out.size))
    relative = hypot(attention_logit_error(call), value.relative, call.rounding, long_sum_of_keys(call))
    return relative * typical * value.unevenness


def long_sum_of_keys(call: Call) -> float:
    shape = call.inputs[1].shape
    return ROUNDOFF * sqrt(shape[-2] if len(shape) > 1 else 1) * 0.3


def worst_relative(terms: list[Term], scale: float) -> float:
    """A bias that is nothing but noise is judged against the values that it is added to."""
    return max(
        (
            term.error_rms / max(term.rms, scale, 1e-30) if term.is_weight and len(term.shape) < 2 else term.relative
            for term in terms
        ),
        default=0.0,
    )


def unknown_gain(terms: list[Term]) -> float:
    """Code with many weights is deep."""
    return float(4 * max(1, len(terms)) ** 0.25 * max((term.unevenness for term in terms[:3]), default=1.0))


def unknown(call: Call, out: Term) -> float:
    relative = hypot(worst_relative(call.inputs, min(out.rms, 1.0)), max(call.rounding / 2, 3 * FLOAT32))
    return unknown_gain(call.inputs) * relative * out.norm


_RULES: dict[Family, Callable[[Call, Term], float]] = {
    Family.MOVE: _move,
    Family.JOIN: _join,
    Family.GATHER: _gather,
    Family.KINK: _move,
    Family.ADD: _add,
    Family.SCATTER_ADD: _scatter_add,
    Family.SUM: _sum,
    Family.MEAN: _mean,
    Family.MULTIPLY: _multiply,
    Family.DIVIDE: _divide,
    Family.SMOOTH: _smooth,
    Family.EXP: _exp,
    Family.PRODUCT: _product,
    Family.SOFTMAX: _softmax,
    Family.LOG_SOFTMAX: _log_softmax,
    Family.CROSS_ENTROPY: _cross_entropy,
    Family.NORMALISE: _normalise,
    Family.ATTENTION: _attention,
    Family.OTHER: unknown,
}


def forward_error(kind: Family, call: Call, out: Term) -> float:
    rule = _RULES[kind] if call.inputs else unknown
    return hypot(rule(call, out), call.rounding * out.norm)
