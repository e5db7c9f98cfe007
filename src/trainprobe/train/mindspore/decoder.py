"""The decoder of pytorch/decoder.py, under the same names, from operators that have CPU kernels.

Weights are float32, and are cast to the activations' dtype where they are used. Parallelism is applied from outside.
"""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from trainprobe.train.config.model import Model
from trainprobe.train.mindspore.experts import MixtureOfExperts
from trainprobe.train.mindspore.layers import Embedding, Linear, RMSNorm, SummedLoss, cast

Rotation = tuple[Tensor, Tensor]


def rotation(model: Model, positions: Tensor) -> Rotation:
    """The cosines, and the sines with the sign that each half of a head needs."""
    size = model.head_size
    rates = 1.0 / model.rope_theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
    rates = model.rope_scaling.applied_to(rates)
    angles = positions.reshape(*positions.shape, 1, 1).astype(ms.float32) * Tensor(rates, ms.float32)
    cosines, sines = mint.cos(angles), mint.sin(angles)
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
    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """All are [batch, sequence, heads, head size]."""
        if (group := queries.shape[2] // keys.shape[2]) > 1:
            keys, values = ops.repeat_interleave(keys, group, 2), ops.repeat_interleave(values, group, 2)
        scores = mint.matmul(queries.permute(0, 2, 1, 3), keys.permute(0, 2, 3, 1))
        scores = mint.where(mask, cast(scores, ms.float32) * queries.shape[-1] ** -0.5, -math.inf)
        weights = cast(mint.nn.functional.softmax(scores, -1), values.dtype)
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
        self.attend = DotProductAttention()

    def construct(self, x: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:
        by_head, turn = (*x.shape[:2], -1, self.head_size), (cosines, sines)
        queries = self.q_proj(x).reshape(by_head)
        keys = self.k_proj(x).reshape(by_head)
        values = self.v_proj(x).reshape(by_head)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        attended = self.attend(_rotate(queries, turn), _rotate(keys, turn), values, mask)
        return self.o_proj(attended.reshape(*x.shape[:2], -1))


class MLP(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate_proj = Linear(model.hidden_size, model.intermediate_size, model.mlp_bias)
        self.up_proj = Linear(model.hidden_size, model.intermediate_size, model.mlp_bias)
        self.down_proj = Linear(model.intermediate_size, model.hidden_size, model.mlp_bias)

    def construct(self, x: Tensor) -> Tensor:
        return self.down_proj(mint.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Cell):
    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(model.hidden_size, model.rms_norm_eps)
        self.self_attn = Attention(model)
        self.post_attention_layernorm = RMSNorm(model.hidden_size, model.rms_norm_eps)
        self.mlp = MixtureOfExperts(model) if has_experts else MLP(model)

    def construct(self, x: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cosines, sines, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.settings, with_experts = model, set(model.expert_layers)
        self.embed_tokens = Embedding(model.vocab_size, model.hidden_size)
        self.mask = CausalMask()
        self.layers = nn.CellList([Layer(model, layer in with_experts) for layer in range(model.num_hidden_layers)])
        self.norm = RMSNorm(model.hidden_size, model.rms_norm_eps)

    def construct(self, x: Tensor, position_ids: Tensor, documents: Tensor | None) -> Tensor:
        x = cast(self.embed_tokens(x), getattr(ms, self.settings.compute_dtype))
        turn, mask = rotation(self.settings, position_ids), self.mask(position_ids, documents)
        for layer in self.layers:
            x = layer(x, *turn, mask)
        return self.norm(x)


class Decoder(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = Backbone(model)
        self.lm_head = Linear(model.hidden_size, model.vocab_size, False)
        self.loss = SummedLoss()
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.model.settings.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def construct(
        self, x: Tensor, position_ids: Tensor, documents: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """From token ids to logits or, given labels, the sum of their losses."""
        logits = self.lm_head(self.model(x, position_ids, documents))
        return logits if labels is None else self.loss(logits, labels)
