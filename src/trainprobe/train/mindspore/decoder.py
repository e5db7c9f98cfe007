"""The decoder of pytorch/decoder.py, under the same names, from operators that have CPU kernels.

Weights are float32, and are cast to the activations' dtype where they are used. Parallelism is applied from outside.
"""

from __future__ import annotations

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.common.initializer import initializer
from mindspore.mint.nn import functional as F

from trainprobe.train.config.model import Model
from trainprobe.train.data.batches import IGNORED

Rotation = tuple[Tensor, Tensor]


def unfilled(*shape: int) -> Parameter:
    """It takes no memory until it is used."""
    return Parameter(initializer("zeros", shape, ms.float32))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


class Linear(nn.Cell):
    def __init__(self, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = unfilled(outputs, inputs)
        self.bias = unfilled(outputs) if has_bias else None

    def construct(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else cast(self.bias, x.dtype)
        return F.linear(x, cast(self.weight, x.dtype), bias)


class Embedding(nn.Cell):
    def __init__(self, rows: int, size: int) -> None:
        super().__init__()
        self.weight = unfilled(rows, size)

    def construct(self, x: Tensor) -> Tensor:
        return ops.gather(self.weight, x, 0)


class RMSNorm(nn.Cell):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = unfilled(size), float(eps)

    def construct(self, x: Tensor) -> Tensor:
        wide = cast(x, ms.float32)
        return cast(wide * mint.rsqrt(mint.mean(mint.square(wide), -1, True) + self.eps) * self.weight, x.dtype)


class SummedLoss(nn.Cell):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows = cast(logits, ms.float32).reshape(-1, logits.shape[-1])
        return ops.cross_entropy(rows, labels.reshape(-1).astype(ms.int32), ignore_index=IGNORED, reduction="sum")


class Experts(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        count, hidden, inner = model.num_experts, model.hidden_size, model.moe_intermediate_size
        self.gate_proj = unfilled(count, inner, hidden)
        self.up_proj = unfilled(count, inner, hidden)
        self.down_proj = unfilled(count, hidden, inner)

    def construct(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The rows are sorted by expert. The CPU kernels cannot take an expert with no rows."""
        stacks = (ops.unstack(cast(stack, rows.dtype)) for stack in (self.gate_proj, self.up_proj, self.down_proj))
        sizes = counts.asnumpy().tolist()
        busy = [weights for size, weights in zip(sizes, zip(*stacks, strict=True), strict=True) if size]
        each = zip(ops.split(rows, [size for size in sizes if size]), busy, strict=True)
        return mint.cat([F.linear(F.silu(F.linear(x, g)) * F.linear(x, u), d) for x, (g, u, d) in each])


class Router(Linear):
    def construct(self, x: Tensor) -> Tensor:
        """In float32: bfloat16 would turn near ties into ties."""
        return F.softmax(F.linear(cast(x, ms.float32), cast(cast(self.weight, x.dtype), ms.float32)), -1)


class Balance(nn.Cell):
    """The Switch Transformer's balancing loss, taken per sequence so that batching does not change it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coefficient, self.top_k = float(model.router_aux_loss_coef), model.num_experts_per_tok
        self.scale = 1 / len(model.expert_layers)  # the trainer also divides it by the sequences of a step
        self._terms: list[Tensor] = []

    def construct(self, weights: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
        return weights * 1.0

    def bprop(
        self, weights: Tensor, probabilities: Tensor, counts: Tensor, result: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss joins here, so it need not travel with the weights, and a recomputed layer counts it once."""
        lengths = counts.sum(-1, keepdims=True) / self.top_k
        slope = (counts / lengths / lengths * (counts.shape[-1] * self.scale)).expand_dims(1)
        self._terms.append((slope * probabilities).sum())
        return gradient, (slope * self.coefficient).broadcast_to(probabilities.shape), ops.zeros_like(counts)

    def take_total(self) -> Tensor:
        total = ops.stack(self._terms).sum()
        self._terms.clear()
        return total


class MixtureOfExperts(nn.Cell):
    """Qwen3's mixture of experts. No token is dropped."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.top_k, self.normalizes = model.num_experts_per_tok, model.norm_topk_prob
        self.gate = Router(model.hidden_size, model.num_experts, False)
        self.balance = Balance(model)
        self.experts = Experts(model)

    def construct(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x)
        weights, chosen = ops.topk(probabilities, self.top_k)
        if self.normalizes:
            weights = weights / weights.sum(-1, keepdims=True)
        # On the host, which needs the counts anyway, and has a stable sort.
        choices = chosen.asnumpy().reshape(len(x), -1)
        counts = np.stack([np.bincount(sequence, minlength=probabilities.shape[-1]) for sequence in choices])
        weights = self.balance(weights, probabilities, Tensor(counts, ms.float32))
        order = choices.ravel().argsort(kind="stable")
        rows = ops.gather(x.reshape(-1, x.shape[-1]), Tensor(order // self.top_k), 0)
        results = ops.gather(self.experts(rows, Tensor(counts.sum(0))), Tensor(order.argsort()), 0)
        return (results.reshape(*chosen.shape, -1) * cast(weights, x.dtype).expand_dims(-1)).sum(-2)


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
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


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
