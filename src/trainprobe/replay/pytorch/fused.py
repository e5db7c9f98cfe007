"""Plain PyTorch for fused operators that have no CPU kernel, following their documentation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_UNBOUNDED = 2**31 - 1


def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    inverse = torch.rsqrt(_wide(self).square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (self * inverse).to(self.dtype) * gamma, inverse


def swiglu(self: Tensor, dim: int = -1) -> Tensor:
    gate, up = self.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    if rotary_mode not in ("half", "interleave"):
        raise NotImplementedError(f"the reference has no rotary_mode {rotary_mode}")
    pairs, axis = (self.unflatten(-1, (2, -1)), -2) if rotary_mode == "half" else (self.unflatten(-1, (-1, 2)), -1)
    first, second = pairs.unbind(axis)
    return self * r1 + torch.stack((-second, first), axis).flatten(-2) * r2


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """Both are [..., heads, length, width]. Neighbouring query heads share a key head."""
    return query @ key.repeat_interleave(query.shape[-3] // key.shape[-3], -3).mT


def _mix(weights: Tensor, value: Tensor) -> Tensor:
    return weights.to(value.dtype) @ value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)


def _ahead(scores: Tensor, *, from_end: bool) -> Tensor:
    """How far each key lies after each query, with their first or their last positions lined up."""
    queries, keys = scores.shape[-2:]
    return torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * from_end


def _sequences(
    tensors: Sequence[Tensor], query_ends: Sequence[int], key_ends: Sequence[int]
) -> Iterator[tuple[Tensor, ...]]:
    """Query, key and value of each sequence in a packed batch, as [heads, length, width]."""
    for queries, keys in zip(itertools.pairwise([0, *query_ends]), itertools.pairwise([0, *key_ends]), strict=True):
        spans = (queries, keys, keys)
        yield tuple(tensor[start:stop].transpose(0, 1) for tensor, (start, stop) in zip(tensors, spans, strict=True))


def fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNBOUNDED,
    next_tockens: int = _UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor]:
    """Only the attention's output. A row that sees no key is NaN, for which any result passes."""
    layout = input_layout.upper()
    if keep_prob < 1:
        raise NotImplementedError("it draws random numbers")
    if sparse_mode > 5 or sink is not None or (pse is not None and layout == "TND"):
        raise NotImplementedError("the reference has no sparse_mode over 5, no sink, and no pse with layout TND")

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = _scores(query, key)
        scores = _wide(scores if pse is None else scores + pse) * scale
        if atten_mask is not None and sparse_mode in (2, 3, 4):  # the mask given is only a fixed triangle
            ahead = _ahead(scores, from_end=sparse_mode != 2)
            hidden = (ahead > next_tockens) | (-ahead > pre_tockens) if sparse_mode == 4 else ahead > 0
            scores = scores.masked_fill(hidden, -torch.inf)
        elif atten_mask is not None:
            scores = scores.masked_fill(atten_mask[..., : scores.shape[-2], : scores.shape[-1]].bool(), -torch.inf)
        return _mix(scores.softmax(-1), value)

    if layout == "TND":
        parts = _sequences((query, key, value), actual_seq_qlen or (), actual_seq_kvlen or ())
        packed = torch.cat([attend(*part).transpose(0, 1) for part in parts])
        return (torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, len(query) - len(packed)), value=torch.nan),)
    if layout in ("BSH", "SBH"):
        width = query.shape[-1] // head_num
        key_heads = key.shape[-1] // width
        query = query.unflatten(-1, (head_num, width))
        key, value = (tensor.unflatten(-1, (key_heads, -1)) for tensor in (key, value))
    axes = layout.replace("H", "ND")
    output = attend(*(tensor.permute([axes.index(axis) for axis in "BNSD"]) for tensor in (query, key, value)))
    output = output.permute(["BNSD".index(axis) for axis in axes])
    return (output.flatten(-2) if "H" in layout else output,)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
    *rest: Any,
) -> Tensor:
    if dropout:
        raise NotImplementedError("it draws random numbers")
    if any(isinstance(argument, Tensor) for argument in rest):
        raise NotImplementedError("the reference has no paged cache")
    scores = _wide(_scores(query, key)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    ahead = _ahead(scores, from_end=True)
    if softcap > 0:
        scores = torch.tanh(scores / softcap) * softcap
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    before, after = (_UNBOUNDED if reach < 0 else reach for reach in window)
    hidden = (ahead > (0 if causal else after)) | (-ahead > before)
    blind = hidden.all(-1, keepdim=True)  # such a row's output is zero
    return _mix(scores.masked_fill(hidden & ~blind, -torch.inf).softmax(-1) * ~blind, value)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return _flash(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), *options).transpose(1, 2)


def flash_attention_varlen(
    query: Tensor, key: Tensor, value: Tensor, query_starts: Tensor, key_starts: Tensor, *rest: Any
) -> Tensor:
    _, _, *options = rest  # after the longest lengths
    slopes, outputs = options[5], []
    for number, part in enumerate(_sequences((query, key, value), query_starts[1:].tolist(), key_starts[1:].tolist())):
        options[5] = slopes[number] if slopes is not None and slopes.dim() == 2 else slopes
        outputs.append(_flash(*part, *options).transpose(0, 1))
    return torch.cat(outputs)


_FLASH = "flash_attn.flash_attn_interface.FlashAttn"
REFERENCES: dict[str, Callable[..., Any]] = {
    "torch.ops.npu.npu_rms_norm": rms_norm,
    "torch.ops.npu.npu_swiglu": swiglu,
    "torch.ops.npu.npu_rotary_mul": rotary_mul,
    "torch.ops.npu.npu_fusion_attention": fusion_attention,
    f"{_FLASH}Func": flash_attention,
    f"{_FLASH}KVPackedFunc": lambda query, pair, *rest: flash_attention(query, *pair.unbind(2), *rest),
    f"{_FLASH}QKVPackedFunc": lambda packed, *rest: flash_attention(*packed.unbind(2), *rest),
    f"{_FLASH}VarlenFunc": flash_attention_varlen,
    f"{_FLASH}VarlenKVPackedFunc": lambda query, pair, *rest: flash_attention_varlen(query, *pair.unbind(1), *rest),
    f"{_FLASH}VarlenQKVPackedFunc": lambda packed, starts, longest, *rest: flash_attention_varlen(
        *packed.unbind(1), starts, starts, longest, longest, *rest
    ),
}
