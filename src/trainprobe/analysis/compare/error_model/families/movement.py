"""Operators that copy, join or pick elements, and compute nothing."""

from __future__ import annotations

from math import hypot, sqrt

from trainprobe.analysis.compare.error_model.families.estimates import linear_backward, moved, reduction, spread
from trainprobe.analysis.compare.error_model.terms import Allowance, Backward, Call, Family, Term


def move(call: Call, out: Term) -> Allowance:
    if len(call.inputs) == 1:
        return _picked(call.inputs[0], out)
    return Allowance(hypot(*(spread(term, out) for term in call.inputs)))


def _picked(term: Term, out: Term) -> Allowance:
    likely = moved(term, out)
    return Allowance(likely, min(2.0, spread(term, out) / likely) if likely else 1.0)


def _join(call: Call, out: Term) -> Allowance:
    return Allowance(hypot(*(term.error for term in call.inputs)))


def _join_backward(call: Backward, out: Term) -> Allowance:
    return Allowance(max(moved(call.gradient, out), call.gradient.relative * out.norm), 1.3)


def gather(call: Call, out: Term) -> Allowance:
    table = call.inputs[0]
    if not table.is_weight:
        return Allowance(max(moved(table, out), table.relative * out.norm), 1.5)
    # An update changes the rows in use, and one of them may be picked many times.
    rows = out.size / (out.shape[-1] if len(table.shape) > 1 and out.shape else 1)
    return Allowance(max(table.error * max(1.0, sqrt(rows) / 2), 2 * table.relative * out.norm))


def _gather_backward(call: Backward, out: Term) -> Allowance:
    gradient, rounding = call.gradient, call.forward.rounding
    if not call.forward.has_indices:
        return Allowance(gradient.error)
    repeats = gradient.size / (gradient.shape[-1] if len(out.shape) > 1 and gradient.shape else 1)
    summed = reduction(gradient, out, max(1.0, repeats / 16), rounding)
    return Allowance(hypot(summed, rounding * sqrt(repeats) / 8 * out.norm), 1.2)


FAMILIES = [
    Family(
        "reshape(_as)?|view_as|transpose|swapaxes|permute|movedim|m?t|(un)?squeeze|expand(_as)?|broadcast_to"
        "|(un)?flatten|contiguous|clone|copy|to|detach|data|split|chunk|unbind|narrow|select|roll|flip|neg"
        "|pixel_(un)?shuffle|unfold|diagonal|rearrange|repeat(_interleave)?|tile|where|masked_fill"
        "|tri[lu]|identity|zero|fill|.*_like|new_.*",
        move,
        linear_backward,
        only_moves=True,
        is_linear=True,
        rearranges=True,
    ),
    Family(
        "cat|[hv]?stack|pad|setitem|scatter|index_put|index_copy|masked_scatter|memory written in place",
        _join,
        _join_backward,
        only_moves=True,
        is_linear=True,
    ),
    Family(
        "getitem|embedding|gather|index_select|take(_along_dim)?|masked_select",
        gather,
        _gather_backward,
        only_moves=True,
        is_linear=True,
        picks=True,
    ),
]
