"""Plain MindSpore for fused operators that have no CPU kernel, following their documentation."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops

from trainprobe.replay.mindspore.formulas import layer_norm

_UNBOUNDED = 2**31 - 1


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == mindspore.float64 else tensor.astype(mindspore.float32)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    inverse = 1 / ops.sqrt(ops.square(_wide(x)).mean(tuple(range(-gamma.ndim, 0)), True) + epsilon)
    return (_wide(x) * inverse).astype(x.dtype) * gamma, inverse


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5, additional_output: bool = False
) -> tuple[Any, ...]:
    output = layer_norm(_wide(x1 + x2), gamma.shape, gamma, beta, epsilon).astype(x1.dtype)
    return output, NotImplemented, NotImplemented, x1 + x2 if additional_output else NotImplemented


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, up = ops.chunk(input, 2, dim)
    return gate * ops.sigmoid(gate) * up


def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    if mode == 0:
        first, second = ops.chunk(x, 2, -1)
        return x * cos + ops.cat([-second, first], -1) * sin
    return x * cos + ops.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def flash_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    real_shift: Tensor | None = None,
    drop_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    keep_prob: float = 1.0,
    scalar_value: float = 1.0,
    pre_tokens: int = _UNBOUNDED,
    next_tokens: int = _UNBOUNDED,
    inner_precise: int = 0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
) -> Tensor:
    if keep_prob < 1 or real_shift is not None or sparse_mode > 5:
        raise NotImplementedError("the reference has no dropout, no real_shift and no sparse_mode over 5")

    def hidden(queries: int, keys: int) -> Tensor:
        if attn_mask is not None and sparse_mode not in (2, 3, 4):
            return attn_mask[..., :queries, :keys].astype(mindspore.bool_)
        # In these modes the mask that is given is only a fixed triangle.
        ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (sparse_mode != 2)
        return Tensor((ahead > next_tokens) | (-ahead > pre_tokens) if sparse_mode == 4 else ahead > 0)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [batch, heads, length, width]. Neighbouring query heads share a key head."""
        shared = Tensor(np.arange(head_num) * key.shape[1] // head_num)
        # Not widened: in the job's dtype, this shows how much error a correct kernel may leave.
        scores = ops.matmul(query, ops.gather(key, shared, 1).swapaxes(2, 3)) * scalar_value
        if attn_mask is not None:
            scores = ops.where(hidden(*scores.shape[2:]), ops.full_like(scores, -np.inf), scores)
        return ops.matmul(ops.softmax(scores), ops.gather(value, shared, 1))

    if input_layout == "TND":
        ends = ([0, *map(int, lengths)] for lengths in (actual_seq_qlen, actual_seq_kvlen))
        parts = []
        for queries, keys in zip(*map(itertools.pairwise, ends), strict=True):
            own = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
            parts.append(attend(*(tensor.swapaxes(0, 1).expand_dims(0) for tensor in own))[0].swapaxes(0, 1))
        return ops.cat(parts)
    axes, width = input_layout.replace("H", "ND"), query.shape[-1] // (head_num if "H" in input_layout else 1)
    to_heads_first = tuple(map(axes.index, "BNSD"))
    split = (tensor.reshape(*tensor.shape[:2], -1, width).transpose(to_heads_first) for tensor in (query, key, value))
    return attend(*split).transpose(tuple(map("BNSD".index, axes))).reshape(query.shape)


def _flash_attention_primitive(*args: Any, head_num: int, scale_value: float = 1.0, **given: Any) -> tuple[Any, ...]:
    """The softmax's statistics come first, in a layout that is the kernel's own."""
    args, given = (*args[:3], head_num, *args[3:]), {**given, "scalar_value": scale_value}
    return NotImplemented, NotImplemented, NotImplemented, flash_attention_score(*args, **given)


_BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rms_norm", "RmsNorm"), rms_norm),
    **dict.fromkeys(("add_rms_norm", "AddRmsNorm"), add_rms_norm),
    **dict.fromkeys(("swiglu", "Swiglu"), swiglu),
    **dict.fromkeys(("rotary_position_embedding", "RotaryPositionEmbedding"), rotary_position_embedding),
    "add_layer_norm": add_layer_norm,
    "flash_attention_score": flash_attention_score,
    "FlashAttentionScore": _flash_attention_primitive,
}
REFERENCES = {f"mindspore.ops.{name}": function for name, function in _BY_NAME.items()}
