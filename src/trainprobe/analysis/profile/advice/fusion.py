"""Runs of operators that one fused operator could replace."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity, Place
from trainprobe.analysis.profile.trace.events import Kind
from trainprobe.analysis.profile.trace.intervals import Array

_LETTERS = {
    "M": r"(batch)?matmul(v\d|ext)?|b?mm|baddbmm|einsum",
    "S": r"(safe_)?softmax(v2)?",
    "d": r"(native_)?dropout.*",
    "w": r"masked_?fill|where|select(v2)|tri[lu]|eq|equal|ones.*|full.*|tanh|logical_?not|bitwise_not|sub",
    "p": r"pow[s]?|square",
    "e": r"(reduce)?mean(ext)?",
    "r": r"rsqrt",
    "a": r"adds?(v2|ext)?",
    "m": r"muls?|(real)?divs?",
    "n": r"neg",
    "c": r"cat|concatd?",
    "h": r"chunk|split.*",
    "u": r"silu|swish",
    "": r"to|to_copy|cast|type_as|view.*|reshape|transpose.*|permute|t|contiguous|(un)?squeeze|expand.*|slice|select"
    r"|stridedslice|as_?strided|clone|detach|empty.*|lift_fresh|alias|trans_?data|resolve_\w+|result_type|size",
}


class _Sequence(NamedTuple):
    code: str
    pattern: str
    what: str
    remedy: dict[str, str]  # by device
    kept: str = ""  # the letters whose work the fused operator does too
    saved: float = 0.6  # of the rest


_SPARED = 1 / 3  # of the work that is kept: it no longer writes and reads the scores
_SDPA = "Use torch.nn.functional.scaled_dot_product_attention (in transformers, attn_implementation='sdpa')."
_ATTENTION = {"cpu": _SDPA, "gpu": _SDPA, "npu": "Use torch_npu.npu_fusion_attention, or scaled_dot_product_attention."}
_SEQUENCES = (
    _Sequence("unfused-attention", "M[maw]{0,8}S[dmw]{0,4}M", "attention", _ATTENTION, "M", 1.0),
    _Sequence("unfused-rms-norm", "pearmm", "RMSNorm", {"npu": "Use torch_npu.npu_rms_norm."}),
    _Sequence("unfused-rotary", "mncma|ncmma", "the rotary embedding", {"npu": "Use torch_npu.npu_rotary_mul."}),
    _Sequence("unfused-swiglu", "hum", "SwiGLU", {"npu": "Use torch_npu.npu_swiglu."}, saved=0.4),
)


def _letter(name: str) -> str:
    bare = re.sub(r"^\w+::|^aclnn(inplace)?", "", name.lower()).strip("_")
    return next((letter for letter, pattern in _LETTERS.items() if re.fullmatch(pattern, bare)), "?")


def _spelled(costs: Costs) -> tuple[str, Array]:
    """The forward operators as one letter each, and the index of each."""
    indexes = np.flatnonzero(costs.in_phase("other", "forward", "recompute"))
    _, members, group = np.unique(costs.events.name[costs.rows[indexes]], return_index=True, return_inverse=True)
    letters = [ord(_letter(costs.operator_name(row)) or "\0") for row in costs.rows[indexes[members]].tolist()]
    text = np.array(letters, np.uint8)[group]
    return text[text > 0].tobytes().decode(), indexes[text > 0]


def unfused_sequences(costs: Costs) -> Iterator[Opportunity]:
    text, indexes = _spelled(costs)
    letters = np.frombuffer(text.encode(), np.uint8)
    is_forward = ~costs.in_phase("backward", "optimizer")
    for code, pattern, what, remedy, kept, saved in _SEQUENCES:
        spans = [match.span() for match in re.finditer(pattern, text)] if costs.events.facts.device in remedy else []
        if not spans:
            continue
        is_fused = np.zeros(len(costs.rows), bool)
        for first, end in spans:
            is_fused[indexes[first] : indexes[end - 1] + 1] = True
        is_fused &= is_forward
        is_kept = np.zeros(len(costs.rows), bool)
        is_kept[indexes[np.isin(letters, [*kept.encode()])]] = True
        shares = costs.with_backward(is_fused & ~is_kept) * saved + costs.with_backward(is_fused & is_kept) * _SPARED
        savings = shares * (costs.work + costs.delay)
        count = max(costs.each_step(len(spans)), 1)
        message = f"{what} is computed by separate operators, {count} time(s) per step"
        place = costs.place_of(costs.rows, savings)
        yield costs.opportunity(code, message, remedy[costs.events.facts.device], costs.per_step(savings), place)
    yield from _attention_fallback(costs)


def _attention_fallback(costs: Costs) -> Iterator[Opportunity]:
    events = costs.events
    fallbacks = costs.index_of(events.named("aten::_scaled_dot_product_attention_math", events.rows(Kind.OPERATOR)))
    is_fallback = np.zeros(len(costs.rows), bool)
    is_fallback[fallbacks[fallbacks >= 0]] = True
    savings = costs.with_backward(is_fallback) * (costs.work + costs.delay) / 2
    if is_fallback.any():
        yield costs.opportunity(
            "attention-fallback",
            "scaled_dot_product_attention falls back to its unfused form",
            "Its fused kernels need 4-dimensional inputs, a mask without gradient, mostly half precision, and on the "
            "CPU no dropout. Under torch.nn.attention.sdpa_kernel(FLASH_ATTENTION), PyTorch says what is missing.",
            costs.per_step(savings),
            costs.place_of(costs.rows, savings),
        )


def unfused_optimizer(costs: Costs) -> Iterator[Opportunity]:
    events = costs.events
    is_update = costs.in_phase("optimizer")
    rows = costs.rows[is_update & (costs.launches > 0)]
    count = costs.each_step(costs.launches[is_update].sum())
    if count < 20 or len(events.named(r"(?i).*(fused|apply_?adam|npu::)", rows)):
        return
    # A fused update passes over the weights and their states once, which is what some 2.5 operators do.
    passes = len(np.unique(events.name[events.named(r"(?i)(?!.*(item|empty|detach|_to|::to$))", rows)]))
    savings = is_update * (costs.work * max(1 - 2.5 / max(passes, 1), 0) + costs.delay * 0.8)
    updates = events.named(r"Optimizer\.step#", events.rows(Kind.RANGE))
    name = events.strings[events.name[updates[0]]].partition("#")[2].removesuffix(".step") if len(updates) else ""
    advice = "Create the optimizer with fused=True."
    if events.facts.device == "npu":
        advice = "Use a fused optimizer, such as torch_npu.optim.NpuFusedAdamW or NpuFusedSGD."
    elif name not in ("Adam", "AdamW", "SGD", "Adagrad"):
        advice = "Use an optimizer with a fused kernel, or compile the update."
    site = costs.line_during(events.during(updates))[0] or costs.place_of(rows, np.ones(len(rows))).site
    message = f"{name or 'the optimizer'} updates the weights with {count:,} separate operators per step"
    place = Place("", name, site)
    yield costs.opportunity("unfused-optimizer", message, advice, costs.per_step(savings), place, calls_per_step=count)
