"""Products, quotients and powers: element by element, and of matrices."""

from __future__ import annotations

import math
from math import hypot, sqrt

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import (
    elementwise_product,
    linear_backward,
    outliers,
    shared_gain,
    spread,
)
from trainprobe.analysis.compare.error_model.families.unknown import unknown, unknown_backward
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Call, Family, Term


def _multiply(call: Call, out: Term) -> Allowance:
    name, terms = canonical(call.op), call.inputs
    if name == "pow" and (len(terms) > 1 or not 1 <= call.number("exponent", 0) == call.args["exponent"] <= 8):
        return _divide(call, out)
    if len(terms) > 1:
        return elementwise_product(terms[0], terms[1], out)
    power = 2 if name == "square" else call.number("exponent", 2) if name == "pow" else 1
    return Allowance(power * terms[0].relative * out.norm)


def _multiply_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient = call.forward, call.gradient
    others = [term for term in forward.inputs if term.name != out.name]
    if canonical(forward.op) in ("pow", "square"):
        if len(forward.inputs) > 1 or forward.inputs[0].name == "exponent":
            return unknown_backward(call, out)
        exponent = forward.args.get("exponent")
        power = abs(exponent - 1) if isinstance(exponent, int | float) else 1
        return Allowance(hypot(gradient.relative, power * forward.inputs[0].relative) * out.norm, 1.2)
    if not others:
        return Allowance(gradient.relative * out.norm)
    length = max(1.0, gradient.size / out.size)
    return _times(call, others[0], out, length, over_tokens=out.shape[-1:] == gradient.shape[-1:])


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
    return _near_a_pole(relative * out.norm, out, terms[:-1] if name != "sqrt" else terms)


def _divide_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient, name = call.forward, call.gradient, canonical(call.forward.op)
    divisor = forward.inputs[-1]
    if len(forward.inputs) == 1 and name == "div":
        return Allowance(gradient.relative * out.norm)
    if len(forward.inputs) == 1:  # the slope is a power of the argument
        power = {"sqrt": 0.5, "reciprocal": 2, "rdiv": 2}.get(name, 1)
        saved = 3 * call.result.relative if name == "rsqrt" else power * divisor.relative
        likely, slack = _near_a_pole(hypot(gradient.relative, saved) * out.norm, out, [gradient])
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
    return _near_a_pole(likely, call.result, forward.inputs[:-1])


def _near_a_pole(likely: float, out: Term, others: list[Term]) -> Allowance:
    """A divisor that comes near zero has a large relative error there, and makes a few results stand out."""
    standing_out = max(1.0, out.crest / max([4.0, *(1.3 * term.crest for term in others)]))
    return Allowance(likely * standing_out**2, 1.2 * standing_out)


def _product(call: Call, out: Term) -> Allowance:
    if (found := _factors(call)) is None:
        return unknown(call, out)
    first, second, bias, length = found
    likely, slack = _summed_products(first, second, out, length, call)
    return Allowance(hypot(likely, spread(bias, out) if bias else 0.0), slack)


def _product_backward(call: Backward, out: Term) -> Allowance:
    if (found := _factors(call.forward)) is None:
        return unknown_backward(call, out)
    first, second, bias, length = found
    if bias is not None and out.name == bias.name:
        return linear_backward(call, out)
    other = second if out.name == first.name else first
    return _times(call, other, out, length * call.gradient.size / out.size, over_tokens=other is first)


def _factors(call: Call) -> tuple[Term, Term, Term | None, float] | None:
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


def _summed_products(first: Term, second: Term, out: Term, length: float, call: Call, gain: float = 1.0) -> Allowance:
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


def _times(call: Backward, factor: Term, out: Term, length: float, *, over_tokens: bool) -> Allowance:
    gain = shared_gain(call, length) if over_tokens else 1.0
    likely, slack = _summed_products(call.gradient, factor, out, length, call.forward, gain)
    return Allowance(likely, slack * outliers(call, factor, out))


FAMILIES = [
    Family(
        "mul|outer|dropout.?d?|square|pow",
        _multiply,
        _multiply_backward,
        multiplies=True,
        is_pure=True,
        has_proportional_error=True,
    ),
    Family("r?div|reciprocal|r?sqrt|log|log2|log10|log1p", _divide, _divide_backward, has_pole=True),
    Family(
        "linear|r?matmul|addmm|baddbmm|conv(_transpose)?[123]d|einsum|dot|mv|grouped_mm",
        _product,
        _product_backward,
        is_product=True,
        is_pure=True,
    ),
]
