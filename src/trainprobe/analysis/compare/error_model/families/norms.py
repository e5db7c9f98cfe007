"""Normalisations."""

from __future__ import annotations

from math import hypot, sqrt

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import long_sum, outliers, shared_gain, spread
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF, Allowance, Backward, Call, Family, Term
from trainprobe.numerics.dtypes import FLOAT32
from trainprobe.numerics.fingerprint import SKETCH


def _normalise(call: Call, out: Term) -> Allowance:
    term, gain = call.inputs[0], _centring(call)
    scale, shift = call.named("weight"), call.named("bias")
    statistics = ROUNDOFF * sqrt(term.size / (scale.size if scale else 1)) / 4 if gain > 1 else long_sum(term)
    if out.name.startswith("running"):
        old, new = call.named(out.name), max(out.norm, term.rms ** (1 + out.name.endswith("var")) * sqrt(out.size))
        moved = 2 * hypot(term.relative, call.rounding, statistics) * new * min(1.0, call.number("momentum", 1))
        return Allowance(hypot(moved, old.error if old else 0.0), 1.5)
    typical = max(out.norm, (scale.rms if scale else 1.0) * sqrt(out.size) if "norm" in call.op[-4:].lower() else 0)
    own = hypot(term.relative, FLOAT32, statistics) * typical * _offset_gain(call)
    running = [t.error_rms / max(t.rms, term.rms, 1e-30) * typical for t in call.inputs if "running" in t.name]
    weights = [spread(t, out) * (out.unevenness if t is scale else 1) for t in (scale, shift) if t]
    return Allowance(hypot(own, *running, *weights), gain)


def _normalise_backward(call: Backward, out: Term) -> Allowance:
    forward, gradient, term = call.forward, call.gradient, call.forward.inputs[0]
    slack, moved = _centring(forward), term.relative * _offset_gain(forward)
    if out.name in ("weight", "bias"):
        # Some kernels add up a scale's and a shift's gradients in the working dtype.
        count, unit = gradient.size / out.size, ROUNDOFF if forward.rounding == FLOAT32 else forward.rounding
        relative = hypot(gradient.relative, moved * (out.name == "weight"), sqrt(count) / 3 * unit)
        is_stalling = forward.sums_in_its_dtype and canonical(forward.op) == "layer_norm" and unit > ROUNDOFF
        # The tokens of one sample may share a sign, so a shift's running sum can be far above its end.
        running = max(out.norm, 0.3 * sqrt(count) * gradient.norm * (out.name == "bias"))
        stalled = count / 12 * unit * running * is_stalling
        likely = max(relative * max(out.norm, gradient.norm), gradient.error * shared_gain(call, count))
        return Allowance(hypot(likely, stalled), outliers(call, term, out))
    scale = forward.named("weight")
    relative = hypot(gradient.relative, moved, scale.relative if scale else 0.0, forward.rounding)
    typical = gradient.norm * (scale.rms if scale else call.result.rms) / term.rms if term.norm else 0.0
    return Allowance(relative * max(out.norm, typical), slack)


def _centring(call: Call) -> float:
    """A channel's mean can be several times its spread; a row's seldom is."""
    return 1.7 if canonical(call.op) in ("batch_norm", "instance_norm", "group_norm") else 1.0


def _offset_gain(call: Call) -> float:
    """A mean far above the spread takes up the digits, and is then subtracted."""
    term, scale = call.inputs[0], call.named("weight")
    if canonical(call.op) in ("rms_norm", "normalize") or term.unevenness > 1 or term.size <= SKETCH:
        return 1.0
    if call.slope and (scale is None or scale.norm):  # the backward pass divided by the spread
        return max(1.0, call.slope * term.rms / (scale.absmax if scale else 1.0))
    return max(1.0, 2.5 / max(term.crest - 1, 0.05))


FAMILIES = [
    Family(
        "(layer|rms|group|batch|instance)_norm|normalize",
        _normalise,
        _normalise_backward,
        normalises=True,
        is_pure=True,
    ),
]
