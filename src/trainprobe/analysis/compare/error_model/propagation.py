"""The error that a healthy call puts out, given the errors that came in.

Each rule is a first-order estimate from shapes and norms alone. An error travels either as the values do, and keeps
its relative size, or as noise does, whichever gives more. The second counts where terms cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from math import hypot, sqrt

from trainprobe.analysis.compare.error_model.operators import Family, canonical, is_ill_conditioned
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Call, Term
from trainprobe.numerics.dtypes import FLOAT32
from trainprobe.numerics.fingerprint import SKETCH

_UNKNOWN_SLACK = 1.5  # for an operator without a rule, on top of what its tensors add
_ILL_CONDITIONED_SLACK = 300.0
_CANCELLATION = 3.0  # a result this much smaller than its terms is routine; beyond, the terms may be correlated


def _spread(term: Term, out: Term) -> float:
    """An input's error once it has been broadcast to the output."""
    return term.error * sqrt(max(1.0, out.size / term.size))


def moved(term: Term, out: Term) -> float:
    """Elements are copied, picked or dropped."""
    if term.is_low_rank or min(term.size, 8 * out.size) <= SKETCH:  # the few that are picked may hold all of the error
        return _spread(term, out)
    share = term.error * sqrt(out.size / term.size)
    own = term.error / term.norm * out.norm if term.norm else share
    return min(_spread(term, out), max(own, min(share, _CANCELLATION * own)))


def _move(call: Call, out: Term) -> Allowance:
    if len(call.inputs) == 1:
        return _picked(call.inputs[0], out)
    return Allowance(hypot(*(_spread(term, out) for term in call.inputs)))


def _picked(term: Term, out: Term) -> Allowance:
    likely = moved(term, out)
    return Allowance(likely, min(2.0, _spread(term, out) / likely) if likely else 1.0)


def _join(call: Call, out: Term) -> Allowance:
    return Allowance(hypot(*(term.error for term in call.inputs)))


def _gather(call: Call, out: Term) -> Allowance:
    table = call.inputs[0]
    if not table.is_weight:
        return Allowance(max(moved(table, out), table.relative * out.norm), 1.5)
    # An update changes the rows in use, and one of them may be picked many times.
    rows = out.size / (out.shape[-1] if len(table.shape) > 1 and out.shape else 1)
    return Allowance(max(table.error * max(1.0, sqrt(rows) / 2), 2 * table.relative * out.norm))


def _add(call: Call, out: Term) -> Allowance:
    return Allowance(hypot(*(_spread(term, out) for term in call.inputs)) * max(1.0, call.number("alpha", 1)))


def add_parts(parts: list[Term], rounding: float) -> float:
    """Gradients that took two paths from one source can have the same error, or opposite ones."""
    errors, norms = [part.error for part in parts], [part.norm for part in parts]
    return hypot(min(sum(errors), 1.4 * hypot(*errors)), rounding * hypot(*norms) * len(parts) ** 0.25)


def reduction(term: Term, out: Term, count: float, rounding: float) -> float:
    """Sums of `count` elements."""
    accumulated = ROUNDOFF * max(sqrt(count) / 4, count / 2000)
    return hypot(term.relative, rounding / 2, accumulated) * max(out.norm, term.norm)


def _scatter_add(call: Call, out: Term) -> Allowance:
    relative = max(term.relative for term in call.inputs)
    return Allowance(max(add_parts(call.inputs, call.rounding), relative * out.norm))


def _sum(call: Call, out: Term) -> Allowance:
    term, name = call.inputs[0], canonical(call.op)
    if name == "cumsum":
        return cumulated(term, out, call.length_along(term), call.rounding)
    count = term.size / out.size
    if name == "logsumexp":
        return Allowance(hypot(logit_error(term, call.rounding), long_sum(term)) * sqrt(out.size), 1.5)
    if name == "norm" and call.number("p", call.number("ord", 2)) >= 2:
        return Allowance(reduction(term, out, count, 0.0) * _averaged(count), 1.5)
    return Allowance(reduction(term, out, count, call.rounding), 1.2)


def cumulated(term: Term, out: Term, length: int, rounding: float) -> Allowance:
    relative = hypot(term.relative, rounding / 2, ROUNDOFF * sqrt(length) / 4)
    return Allowance(relative * max(out.norm, term.norm * sqrt(length / 2)), 1.2)


def _averaged(count: float) -> float:
    """Noise averages out, and an error that a whole row shares does not."""
    return max(0.4, count**-0.5)


def _mean(call: Call, out: Term) -> Allowance:
    term = call.inputs[0]
    count = max(1.0, term.size / out.size)
    relative = hypot(term.relative, ROUNDOFF * max(sqrt(count) / 4, count / 2000))
    noise = hypot(relative, call.rounding / 2) * term.norm / count
    return Allowance(max(noise, relative * _averaged(count) * out.norm), 1.3)


def _multiply(call: Call, out: Term) -> Allowance:
    name, terms = canonical(call.op), call.inputs
    if name == "pow" and (len(terms) > 1 or not 1 <= call.number("exponent", 0) == call.args["exponent"] <= 8):
        return _divide(call, out)
    if len(terms) > 1:
        return elementwise_product(terms[0], terms[1], out)
    power = 2 if name == "square" else call.number("exponent", 2) if name == "pow" else 1
    return Allowance(power * terms[0].relative * out.norm)


def elementwise_product(first: Term, second: Term, out: Term) -> Allowance:
    """A result far below its factors' sizes means that the large elements of one meet the small ones of the other."""
    independent = first.rms * second.rms * sqrt(out.size)
    typical = max(out.norm, min(independent, sqrt(_CANCELLATION) * out.norm)) if out.norm else independent
    slack = min(2.0, sqrt(independent / typical)) if independent > typical else 1.0
    return Allowance(hypot(first.relative, second.relative) * typical, slack)


def _divide(call: Call, out: Term) -> Allowance:
    terms, name = call.inputs, canonical(call.op)
    if len(terms) == 1 and "other" in call.args and name == "div":
        return Allowance(terms[0].relative * out.norm)
    relative = hypot(*(term.relative for term in terms))
    if name.startswith("log"):
        return Allowance(relative * sqrt(out.size), 2.0)
    if name == "pow":
        relative *= call.number("exponent", 0) or hypot(1, terms[-1].absmax, math.log(out.absmax or 1))
    relative *= 0.6 if name.endswith("sqrt") else 1
    return near_a_pole(relative * out.norm, out, terms[:-1] if name != "sqrt" else terms)


def near_a_pole(likely: float, out: Term, others: list[Term]) -> Allowance:
    """A divisor that comes near zero has a large relative error there, and makes a few results stand out."""
    standing_out = max(1.0, out.crest / max([4.0, *(1.3 * term.crest for term in others)]))
    return Allowance(likely * standing_out**2, 1.2 * standing_out)


def _smooth(call: Call, out: Term) -> Allowance:
    # Kernels are accurate against the argument, not against a small result.
    term = call.inputs[0]
    own = FLOAT32 * min(term.norm, sqrt(term.size))
    passed = typical_slope(call, out) * hypot(term.error, own)
    is_gate = canonical(call.op) in ("gelu", "silu", "mish")
    return Allowance(max(passed, term.relative * out.norm * is_gate), term.unevenness if is_gate else 1.0)


def typical_slope(call: Call, out: Term) -> float:
    term, name = call.inputs[0], canonical(call.op)
    if name in ("gelu", "silu", "mish") and term.norm:  # a gate passes errors on about as it passes values on
        return min(1.1, max(0.5, out.norm / term.norm))
    if name in ("sigmoid", "softplus", "logsigmoid"):  # in their tail they are an exponential, its own slope
        return min(0.25 if name == "sigmoid" else 1.0, 1.2 * out.rms)
    if name in ("tanh", "erf") and term.norm:
        return min(1.0, 1.5 * out.norm / term.norm)
    return 1.0


def _exp(call: Call, out: Term) -> Allowance:
    """The arguments that count are the largest ones, however far below them the others lie."""
    term = call.inputs[0]
    absolute = hypot(term.error_rms, FLOAT32 * term.rms)
    if call.is_proportional and out.absmax:
        absolute = min(absolute, hypot(term.relative, FLOAT32) * (abs(math.log(out.absmax)) + 1))
    return Allowance(absolute * out.norm, 1.2 * out.unevenness)


def factors(call: Call) -> tuple[Term, Term, Term | None, float] | None:
    """A product's two factors, its bias, and the number of terms in each of its sums."""
    name = canonical(call.op)
    bias = call.named("input" if name in ("addmm", "baddbmm") else "bias")
    pair = [term for term in call.inputs if term is not bias]
    if len(pair) != 2 or not (pair[0].shape and pair[1].shape):
        return None
    if name == "einsum":
        length = _contracted(call, pair)
        return (pair[0], pair[1], None, length) if length else None
    if name.startswith("conv"):
        return pair[0], pair[1], bias, pair[1].size / pair[1].shape["transpose" in name]
    return pair[0], pair[1], bias, pair[0].shape[-1]


def _contracted(call: Call, pair: list[Term]) -> int:
    equation = next((value for value in call.args.values() if isinstance(value, str)), "").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    lengths: dict[str, int] = {}
    for letters, term in zip(operands.split(","), pair, strict=False):
        before, _, after = letters.partition("...")
        lengths |= dict(zip(before, term.shape, strict=False))
        lengths |= dict(zip(after[::-1], term.shape[::-1], strict=False))
    kept = result if arrow else [letter for letter in lengths if operands.count(letter) == 1]
    return math.prod(length for letter, length in lengths.items() if letter not in kept) if lengths else 0


def product(first: Term, second: Term, out: Term, length: float, call: Call, gain: float = 1.0) -> Allowance:
    """`gain` is how much more than noise its terms' errors add up to."""
    if length <= 1:
        return elementwise_product(first, second, out)
    independent = first.rms * second.rms * sqrt(length * out.size) * call.number("alpha", 1)
    # A weight drifts along the very activations that it is then multiplied with.
    errors = [term.relative * (max(1.0, sqrt(length) / 3) if term.is_weight else 1) for term in (first, second)]
    # One running float32 sum is the least exact correct order; convolution transforms lose more.
    accumulated = ROUNDOFF * sqrt(length) * (1.0 if "conv" in call.op.lower() else 0.3)
    likely = max(out.norm, independent) * hypot(*errors, call.rounding, accumulated)
    likely = max(likely, independent * gain * first.relative)
    return Allowance(likely, sqrt(max(first.unevenness, second.unevenness)))


def _product(call: Call, out: Term) -> Allowance:
    if (found := factors(call)) is None:
        return unknown(call, out)
    first, second, bias, length = found
    likely, slack = product(first, second, out, length, call)
    return Allowance(hypot(likely, _spread(bias, out) if bias else 0.0), slack)


def logit_error(logits: Term, rounding: float) -> float:
    """Softmax turns its input's absolute error into a relative one."""
    return hypot(logits.error_rms, rounding * logits.rms * 0.5)


def masked_row_error(error: float, call: Call) -> float:
    """In a row that is masked throughout, the mask's last place rounds the logits, and now and then another way."""
    last_place = call.mask * 2 * max(ROUNDOFF, call.rounding)
    return hypot(error, 0.2 * sqrt(error * last_place)) if last_place < 0.02 else error


def _softmax(call: Call, out: Term) -> Allowance:
    # Up to half the logits are masked, and the rest hold all the error.
    logits = call.inputs[0]
    relative = 1.4 * masked_row_error(logit_error(logits, FLOAT32), call) + long_sum(logits)
    return Allowance(relative * out.norm, logits.unevenness)


def long_sum(term: Term) -> float:
    """The relative rounding of a float32 sum along the last axis."""
    length = term.shape[-1] if term.shape else 1
    return ROUNDOFF * max(sqrt(length) / 4, length / 500)


def _log_softmax(call: Call, out: Term) -> Allowance:
    term = call.inputs[0]
    return Allowance(1.4 * term.error + FLOAT32 * term.norm + long_sum(term) * sqrt(out.size), term.unevenness)


def rows_of(logits: Term) -> float:
    return logits.size / (logits.shape[1] if len(logits.shape) > 1 else logits.size)


def _cross_entropy(call: Call, out: Term) -> Allowance:
    logits, rows = call.inputs[0], rows_of(call.inputs[0])
    each = 1.4 * logit_error(logits, call.rounding) * _averaged(rows / out.size) + long_sum(logits)
    terms = rows if call.args.get("reduction") == "sum" else sqrt(out.size)
    summed = ROUNDOFF * sqrt(rows) / 4 + sum(term.relative for term in call.inputs[1:])
    return Allowance(hypot(each * terms, summed * out.norm))


def _squared_error(call: Call, out: Term) -> Allowance:
    """The result is a power of the difference of two inputs, so it tells how large that is."""
    count, error = call.inputs[0].size / out.size, hypot(*(term.error_rms for term in call.inputs))
    terms = count if call.args.get("reduction") == "sum" else 1.0
    slope = 2 * sqrt(out.rms / terms) if canonical(call.op) == "mse_loss" else 1.0
    summed = hypot(ROUNDOFF * sqrt(count) / 8, call.rounding / 2) * out.norm
    return Allowance(hypot(slope * error * _averaged(count) * terms * sqrt(out.size), summed))


def log_space_error(call: Call, result: Term) -> float:
    """Of log-probabilities that are added up along a sequence."""
    term = call.inputs[0]
    steps = max(term.shape[:-1], default=1)
    return hypot(term.error_rms, ROUNDOFF * max(term.rms * steps, result.absmax) / 2, call.rounding) * sqrt(steps) / 2


def centring(call: Call) -> float:
    """A channel's mean can be several times its spread; a row's seldom is."""
    return 1.7 if canonical(call.op) in ("batch_norm", "instance_norm", "group_norm") else 1.0


def offset_gain(call: Call) -> float:
    """A mean far above the spread takes up the digits, and is then subtracted."""
    term, scale = call.inputs[0], call.named("weight")
    if canonical(call.op) in ("rms_norm", "normalize") or term.unevenness > 1 or term.size <= SKETCH:
        return 1.0
    if call.slope and (scale is None or scale.norm):  # the backward pass divided by the spread
        return max(1.0, call.slope * term.rms / (scale.absmax if scale else 1.0))
    return max(1.0, 2.5 / max(term.crest - 1, 0.05))


def _normalise(call: Call, out: Term) -> Allowance:
    term, gain = call.inputs[0], centring(call)
    scale, shift = call.named("weight"), call.named("bias")
    statistics = ROUNDOFF * sqrt(term.size / (scale.size if scale else 1)) / 4 if gain > 1 else long_sum(term)
    if out.name.startswith("running"):
        old, new = call.named(out.name), max(out.norm, term.rms ** (1 + out.name.endswith("var")) * sqrt(out.size))
        moved = 2 * hypot(term.relative, call.rounding, statistics) * new * min(1.0, call.number("momentum", 1))
        return Allowance(hypot(moved, old.error if old else 0.0), 1.5)
    typical = max(out.norm, (scale.rms if scale else 1.0) * sqrt(out.size) if "norm" in call.op[-4:].lower() else 0)
    own = hypot(term.relative, FLOAT32, statistics) * typical * offset_gain(call)
    running = [t.error_rms / max(t.rms, term.rms, 1e-30) * typical for t in call.inputs if "running" in t.name]
    weights = [_spread(t, out) * (out.unevenness if t is scale else 1) for t in (scale, shift) if t]
    return Allowance(hypot(own, *running, *weights), gain)


def attention_logit_error(call: Call) -> float:
    query, key = call.inputs[0], call.inputs[1]
    width = query.shape[-1]
    logits = query.rms * key.rms * sqrt(width) * call.number("scale", 1 / sqrt(width))
    mask = call.named("attn_mask")
    error = logits * hypot(query.relative, key.relative, call.rounding)
    return masked_row_error(hypot(error, logit_error(mask, call.rounding) if mask else 0.0), call)


def _attention(call: Call, out: Term) -> Allowance:
    if len(call.inputs) < 3:
        return unknown(call, out)
    value = call.inputs[2]
    typical = max(out.norm, 0.3 * value.rms * sqrt(out.size))
    relative = hypot(attention_logit_error(call), value.relative, call.rounding, long_sum_of_keys(call))
    return Allowance(relative * typical, sqrt(max(term.unevenness for term in call.inputs[:3])))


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


def depth(terms: list[Term]) -> float:
    """Code with many weight matrices is deep: it rounds many times, and amplifies what comes in."""
    return sqrt(max(1, sum(term.is_weight and len(term.shape) > 1 for term in terms)))


def unknown(call: Call, out: Term) -> Allowance:
    deep = depth(call.inputs)
    relative = hypot(worst_relative(call.inputs, min(out.rms, 1.0)), max(call.rounding, 3 * FLOAT32) * sqrt(deep))
    return Allowance(unknown_gain(call) * relative * out.norm, unknown_slack(call, call.inputs[:3]))


def unknown_gain(call: Call) -> float:
    return (3.3 if call.is_opaque else 1.2) * sqrt(depth(call.inputs))


def unknown_slack(call: Call, terms: list[Term]) -> float:
    """It may hold an exponential, which turns an absolute error into a relative one."""
    if is_ill_conditioned(call.op):
        return _ILL_CONDITIONED_SLACK
    uneven = max((term.unevenness for term in terms), default=1.0)
    size = max((term.rms for term in terms if not term.is_weight), default=1.0)
    return max(_UNKNOWN_SLACK * max(sqrt(uneven), min(size, 4.0)), 2.0 * call.is_opaque)


_RULES: dict[Family, Callable[[Call, Term], Allowance]] = {
    Family.MOVE: _move,
    Family.JOIN: _join,
    Family.GATHER: _gather,
    Family.KINK: lambda call, out: _move(call, out) if out.size == call.inputs[0].size else _gather(call, out),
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
    Family.LOG_SPACE: lambda call, out: Allowance(
        hypot(log_space_error(call, out), call.inputs[0].relative * out.norm)
    ),
    Family.DISTANCE: _squared_error,
    Family.NORMALISE: _normalise,
    Family.ATTENTION: _attention,
    Family.OTHER: unknown,
}


def with_rounding(allowance: Allowance, rounding: float, out: Term) -> Allowance:
    likely = hypot(allowance.likely, rounding * out.norm)
    return Allowance(likely, hypot(allowance.widest, rounding * out.norm) / likely if 0 < likely < math.inf else 1.0)


def forward_error(kind: Family, call: Call, out: Term) -> Allowance:
    if 0 in out.shape:
        return Allowance(0.0)
    rule = _RULES[kind] if call.inputs else unknown
    return with_rounding(rule(call, out), call.rounding, out)
