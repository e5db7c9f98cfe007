"""What a leader's dropout mask changes in the result of `scaled_dot_product_attention`.

A follower's fused kernel runs without dropout, and this is added. So an error of the kernel's still shows in full.
"""

from __future__ import annotations

import math
from typing import Any

import torch


def mask_size(given: dict[str, Any]) -> int:
    return int(math.prod(given["query"].shape[:-1]) * given["key"].shape[-2])


def dropout_term(given: dict[str, Any], kept: torch.Tensor) -> torch.Tensor:
    """`given` are the call's arguments by name."""
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    if given.get("enable_gqa"):
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.transpose(-1, -2) * (given.get("scale") or query.shape[-1] ** -0.5)
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if (mask := given.get("attn_mask")) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    shares = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    term: torch.Tensor = (shares * (kept.view_as(shares) / (1 - given["dropout_p"]) - 1)) @ value
    return term
