"""The attention logits of a few queries, from the arguments of a call that computes attention."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from trainprobe.collect.backends.pytorch.monitor.gauge import floats, own_part
from trainprobe.collect.hooks import Call
from trainprobe.collect.monitor.attention import chosen_queries, is_attention

_FUSED = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MULTI_HEAD = tuple(inspect.signature(F.multi_head_attention_forward).parameters)


def _first(tensor: torch.Tensor) -> torch.Tensor:
    """The first sequence, as heads, rows and columns."""
    return tensor[(0,) * (tensor.dim() - 3)] if tensor.dim() > 2 else tensor[None]


def _masked(logits: torch.Tensor, mask: torch.Tensor, rows: slice, *, hides: bool) -> torch.Tensor:
    """`hides` is the value with which a boolean mask hides a key."""
    mask = mask[:, rows] if mask.shape[1] > 1 else mask
    return logits.masked_fill(mask == hides, -math.inf) if mask.dtype == torch.bool else logits + mask


def _products(query: torch.Tensor, key: torch.Tensor, scale: float | None, *, is_causal: bool) -> torch.Tensor:
    rows, (heads, count, width) = chosen_queries(query.shape[1]), query.shape
    grouped = query[:, rows].float().reshape(key.shape[0], -1, width)  # several heads may share their keys
    logits = (grouped @ key.float().mT).reshape(heads, -1, key.shape[1]) * (width**-0.5 if scale is None else scale)
    if not is_causal:
        return logits
    queries, keys = (torch.arange(size, device=key.device) for size in (count, key.shape[1]))
    return logits.masked_fill(keys > queries[rows, None], -math.inf)


def _of_fused(call: Call, path: str, module: Any) -> torch.Tensor | None:
    given = dict(zip(_FUSED, call.args, strict=False)) | call.kwargs
    query, key, mask = floats(given["query"]), floats(given["key"]), given.get("attn_mask")
    if query is None or key is None or query.is_nested or not (mask is None or type(mask) is torch.Tensor):
        return None
    query, key = _first(query), _first(key)
    if query.shape[0] % key.shape[0]:
        return None
    logits = _products(query, key, given.get("scale"), is_causal=bool(given.get("is_causal")))
    if mask is None:
        return logits
    mask = _first(torch.atleast_2d(mask))
    fits = mask.shape[0] in (1, query.shape[0]) and mask.shape[1] in (1, query.shape[1])
    return _masked(logits, mask, chosen_queries(query.shape[1]), hides=False) if fits else None


def _of_multi_head(call: Call, path: str, module: Any) -> torch.Tensor | None:
    """PyTorch shows it as one call, so the first sequence is projected again."""
    given = dict(zip(_MULTI_HEAD, call.args, strict=False)) | call.kwargs
    packed, bias, heads = given["in_proj_weight"], given["in_proj_bias"], given["num_heads"]
    is_plain = all(tensor is None or own_part(tensor) is tensor for tensor in (given["query"], given["key"], packed))
    if not is_plain or given["bias_k"] is not None or given["add_zero_attn"] or given.get("static_k") is not None:
        return None
    weights = (given["q_proj_weight"], given["k_proj_weight"]) if packed is None else packed.chunk(3)
    biases = (None, None) if bias is None else bias.float().chunk(3)
    inputs = [(tensor[:, 0] if tensor.dim() == 3 else tensor).float() for tensor in (given["query"], given["key"])]
    query, key = (
        F.linear(own, weight.float(), shift).unflatten(1, (heads, -1)).transpose(0, 1)
        for own, weight, shift in zip(inputs, weights, biases, strict=False)
    )
    logits, rows = _products(query, key, None, is_causal=False), chosen_queries(query.shape[1])
    if (mask := given.get("attn_mask")) is not None:
        logits = _masked(logits, _first(mask)[:heads], rows, hides=True)
    if (padding := given.get("key_padding_mask")) is not None:
        logits = _masked(logits, torch.atleast_2d(padding)[None, :1], rows, hides=True)
    return logits


def _of_softmax(call: Call, path: str, module: Any) -> torch.Tensor | None:
    given = dict(zip(("input", "dim"), call.args, strict=False)) | call.kwargs
    scores = floats(given.get("input"))
    if scores is None or scores.is_nested or given.get("dim") not in (-1, scores.dim() - 1):
        return None
    if not is_attention(path, module, scores.dim()):
        return None
    return _first(scores)[:, chosen_queries(scores.shape[-2])].float()


# By the function's name. Each gets a call that has returned, and the module that made it with its path.
LOGITS: dict[str, Callable[[Call, str, Any], torch.Tensor | None]] = {
    "scaled_dot_product_attention": _of_fused,
    "multi_head_attention_forward": _of_multi_head,
    "softmax": _of_softmax,
}


def entropies_and_largest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    shares = logits.softmax(-1)
    return -(shares * shares.clamp_min(1e-30).log()).sum(-1), logits.amax(-1)
