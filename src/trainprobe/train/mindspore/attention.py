"""Causal attention with rotary positions: with grouped heads, and DeepSeek's latent one."""

from __future__ import annotations

import math

import mindspore as ms
from mindspore import Tensor, mint, nn, ops
from mindspore.mint.nn import functional as F

from trainprobe.train.config.model import Model
from trainprobe.train.mindspore import ascend
from trainprobe.train.mindspore.layers import Linear, RMSNorm, cast
from trainprobe.train.weights import LATENT_EPS

Rotation = tuple[Tensor, Tensor]
_QUERIES = 256  # at a time: all the scores of a long sequence, with their copies, would fill the memory


def rotation(model: Model, positions: Tensor) -> Rotation:
    """The cosines, and the sines with the sign that each half of a head needs."""
    angles = positions.reshape(*positions.shape, 1, 1).astype(ms.float32) * Tensor(model.rotary_rates)
    cosines, sines = mint.cos(angles) * model.rope_scaling.amplitude, mint.sin(angles) * model.rope_scaling.amplitude
    return mint.cat([cosines, cosines], -1), mint.cat([-sines, sines], -1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cosines, sines = rotation
    first, second = ops.split(x, x.shape[-1] // 2, -1)
    return cast(x * cosines + mint.cat([second, first], -1) * sines, x.dtype)


def visible(queries: range, documents: Tensor | None) -> Tensor:
    """Which of the keys up to their own these queries see."""
    places = ops.arange(queries.stop)
    mask = places[queries.start :, None] >= places
    if documents is not None:
        same = documents[:, None, queries.start : queries.stop, None] == documents[:, None, None, : queries.stop]
        mask = mint.logical_and(mask, same)
    return mask


class CausalMask(nn.Cell):
    def construct(self, positions: Tensor, documents: Tensor | None) -> Tensor:
        return visible(range(positions.shape[1]), documents)


class DotProductAttention(nn.Cell):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """All are [batch, sequence, heads, head size]."""
        if ascend.takes(queries):
            return ascend.attention(queries, keys, values, mask, self.scale)
        if (group := queries.shape[2] // keys.shape[2]) > 1:
            keys, values = ops.repeat_interleave(keys, group, 2), ops.repeat_interleave(values, group, 2)
        if (length := queries.shape[1]) <= _QUERIES:
            return self._attend(queries, keys, values, mask)
        parts = []
        for start in range(0, length, _QUERIES):
            rows = slice(start, min(start + _QUERIES, length))
            seen = keys.shape[1] - length + rows.stop  # the queries are the last of the keys' positions
            parts.append(self._attend(queries[:, rows], keys[:, :seen], values[:, :seen], mask[..., rows, :seen]))
        return mint.cat(parts, 1)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        scores = mint.matmul(queries.permute(0, 2, 1, 3), keys.permute(0, 2, 3, 1))
        scores = mint.where(mask, cast(scores, ms.float32) * self.scale, -math.inf)
        weights = cast(F.softmax(scores, -1), values.dtype)
        return mint.matmul(weights, values.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)


class Attention(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        hidden, size, bias = model.hidden_size, model.head_size, model.attention_bias
        self.head_size = size
        self.q_proj = Linear(hidden, model.num_attention_heads * size, bias)
        self.k_proj = Linear(hidden, model.key_value_heads * size, bias)
        self.v_proj = Linear(hidden, model.key_value_heads * size, bias)
        self.o_proj = Linear(model.num_attention_heads * size, hidden, bias)
        self.q_norm = RMSNorm(size, model.rms_norm_eps) if model.normalizes_heads else None
        self.k_norm = RMSNorm(size, model.rms_norm_eps) if model.normalizes_heads else None
        self.attend = DotProductAttention(model.attention_scale)

    def construct(self, x: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:
        by_head, turn = (*x.shape[:2], -1, self.head_size), (cosines, sines)
        queries = self.q_proj(x).reshape(by_head)
        keys = self.k_proj(x).reshape(by_head)
        values = self.v_proj(x).reshape(by_head)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        attended = self.attend(_rotate(queries, turn), _rotate(keys, turn), values, mask)
        return self.o_proj(attended.reshape(*x.shape[:2], -1))


class LatentAttention(nn.Cell):
    """Keys and values come from one narrow vector of each token. All heads share the keys' rotary part."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        hidden, heads, bias = model.hidden_size, model.num_attention_heads, model.attention_bias
        self.settings = model
        if model.q_lora_rank:
            self.q_a_proj = Linear(hidden, model.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(model.q_lora_rank, LATENT_EPS)
            self.q_b_proj = Linear(model.q_lora_rank, heads * model.head_size, False)
        else:
            self.q_proj = Linear(hidden, heads * model.head_size, False)
        self.kv_a_proj_with_mqa = Linear(hidden, model.kv_lora_rank + model.qk_rope_head_dim, bias)
        self.kv_a_layernorm = RMSNorm(model.kv_lora_rank, LATENT_EPS)
        self.kv_b_proj = Linear(model.kv_lora_rank, heads * (model.qk_nope_head_dim + model.v_head_dim), False)
        self.o_proj = Linear(heads * model.v_head_dim, hidden, bias)
        self.attend = DotProductAttention(model.attention_scale)

    def construct(self, x: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:
        model, plain, turn = self.settings, self.settings.qk_nope_head_dim, (cosines, sines)
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if model.q_lora_rank else self.q_proj(x)
        tokens = queries.shape[:2]
        queries, turning = ops.split(queries.reshape(*tokens, -1, model.head_size), [plain, model.rotary_size], -1)
        queries = mint.cat([queries, self._rotate(turning, turn)], -1)
        latent, shared = ops.split(self.kv_a_proj_with_mqa(x), [model.kv_lora_rank, model.rotary_size], -1)
        pairs = self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(*tokens, -1, plain + model.v_head_dim)
        keys, values = ops.split(pairs, [plain, model.v_head_dim], -1)
        shared = self._rotate(self.for_all_heads(shared).expand_dims(2), turn)
        keys = mint.cat([keys, shared.broadcast_to((*keys.shape[:3], model.rotary_size))], -1)
        return self.o_proj(self.attend(queries, keys, values, mask).reshape(*tokens, -1))

    def for_all_heads(self, shared: Tensor) -> Tensor:
        """Tensor parallelism replaces this, as other ranks have other heads."""
        return shared

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Queries and keys are reordered alike, so their products do not change."""
        return _rotate(mint.cat([x[..., 0::2], x[..., 1::2]], -1) if self.settings.rope_interleave else x, rotation)
