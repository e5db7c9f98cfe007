"""The error that a healthy call may put out, by the rules for runs. A dump names no argument, so places do."""

from __future__ import annotations

import dataclasses
import math
import re

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.dumps.gaps import Gap
from trainprobe.analysis.compare.error_model.families import backward_error, family, forward_error
from trainprobe.analysis.compare.error_model.families.unknown import UNKNOWN
from trainprobe.analysis.compare.error_model.terms import Allowance, Backward, Call, Crossings, Term
from trainprobe.formats.msprobe_dump import DumpedCall

# Of the float tensors, in order.
_ARGUMENTS = {
    "linear|conv.*|(layer|rms|group)_norm": "input weight bias",
    "(batch|instance)_norm": "input running_mean running_var weight bias",
    "embedding": "weight",
    "addmm|baddbmm": "input first second",
    "scaled_dot_product_attention": "query key value attn_mask",
}
_SPELLINGS = {"gamma": "weight", "beta": "bias"}
WEIGHTS = ("weight", "bias", "running_mean", "running_var")


def argument_names(call: DumpedCall, gaps: list[Gap]) -> list[str]:
    name = canonical(call.op)
    usual = next((words.split() for pattern, words in _ARGUMENTS.items() if re.fullmatch(pattern, name)), [])
    usual = usual[: usual[:1] == ["input"]] if call.is_module else usual
    given = [_SPELLINGS.get(gap.target.name, gap.target.name) for gap in gaps]
    return [usual[n] if n < len(usual) and name.startswith("argument") else name for n, name in enumerate(given)]


def term(gap: Gap, name: str, error: float, *, is_weight: bool = False) -> Term:
    """`error` is relative. The rules multiply norms, which must not overflow."""
    norm, absmax = min(gap.norm, 1e30), min(gap.absmax, 1e30)
    return Term(name, min(error, 1e3) * norm, norm, absmax, gap.bench.size or 1, gap.bench.shape, is_weight)


def forward_allowance(call: Call, out: Gap) -> float:
    call = dataclasses.replace(call, is_opaque=True)
    return _relative(forward_error(family(call.op), call, term(out, "", 0.0)), out)


def backward_allowance(call: Call, result: Term, gradients: list[Term], out: Gap, largest: float) -> float:
    """The dump does not say whose gradient an output is, so it may be that of any input of its size."""
    kind, call = family(call.op), dataclasses.replace(call, is_opaque=True, sums_in_its_dtype=True)
    gradient = dataclasses.replace(
        gradients[0],
        error=math.hypot(*(each.error for each in gradients)),
        norm=math.hypot(*(each.norm for each in gradients)),
    )
    backward = Backward(call, result, gradient, largest, kind.has_kink or not kind.has_rule, Crossings.UNKNOWN)
    names = [each.name for each in call.inputs if each.size == out.bench.size]
    errors = (backward_error(kind if names else UNKNOWN, backward, term(out, name, 0.0)) for name in names or [""])
    return _relative(max(errors, key=lambda error: error.widest), out)


def _relative(allowance: Allowance, out: Gap) -> float:
    """Against nothing, any error is 1."""
    error = allowance.widest
    scale = out.norm or abs(out.target.norm or 0.0)
    return error / scale if scale else 0.0
