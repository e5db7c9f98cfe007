"""The Llama and Qwen3 decoder, dense or with experts, under Hugging Face's module names, and its loss.

Weights are float32, and are cast to the activations' dtype where they are used. Parallelism is applied from outside.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.config.model import Model
from trainprobe.train.data.batches import IGNORED

_CHUNKS = 16
_CHUNK_VALUES = 1 << 19

Rotation = tuple[Tensor, Tensor]


def run_experts(rows: Tensor, counts: list[int], gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """An expert with no rows still runs, so that its gradient is zero and not missing."""
    weights = (stack.to(rows.dtype).unbind() for stack in (gate, up, down))
    each = zip(rows.split(counts), *weights, strict=True)
    return torch.cat([F.linear(F.silu(F.linear(x, g)) * F.linear(x, u), d) for x, g, u, d in each])


def unsorted(rows: Tensor, order: Tensor) -> Tensor:
    """Undoes rows[order]."""
    return rows.index_select(0, order.argsort())


class Experts(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        count, hidden, inner = model.num_experts, model.hidden_size, model.moe_intermediate_size
        self.gate_proj = nn.Parameter(torch.empty(count, inner, hidden))
        self.up_proj = nn.Parameter(torch.empty(count, inner, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, inner))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The rows are sorted by expert."""
        return run_experts(rows, counts.tolist(), self.gate_proj, self.up_proj, self.down_proj)


class Router(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """In float32: bfloat16 would turn near ties into ties."""
        return F.linear(x.float(), self.weight.to(x.dtype).float()).softmax(-1)


class _JoinsLoss(torch.autograd.Function):
    """Adds a term to whatever loss the weights reach, so that it need not travel there with them."""

    @staticmethod
    def forward(context: Any, weights: Tensor, term: Tensor, balance: Balance) -> Tensor:
        context.term, context.balance = term.detach(), balance
        return weights.view_as(weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        context.balance.total += context.term  # here it is counted once, even where the forward pass is repeated
        return gradient, torch.full_like(context.term, context.balance.coefficient), None


class Balance(nn.Module):
    """The Switch Transformer's balancing loss, taken per sequence so that batching does not change it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coefficient, self.top_k = model.router_aux_loss_coef, model.num_experts_per_tok
        self.scale = 1 / len(model.expert_layers)  # the trainer also divides it by the sequences of a step
        self.total: Tensor | float = 0.0

    def forward(self, weights: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
        lengths = counts.sum(-1, keepdim=True) / self.top_k
        term = (counts / lengths * probabilities.sum(1) / lengths).sum() * (counts.shape[-1] * self.scale)
        return _JoinsLoss.apply(weights, term, self)

    def take_total(self) -> Tensor | float:
        total, self.total = self.total, 0.0
        return total


class MixtureOfExperts(nn.Module):
    """Qwen3's mixture of experts. No token is dropped."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.top_k, self.normalizes = model.num_experts_per_tok, model.norm_topk_prob
        self.gate = Router(model.hidden_size, model.num_experts, False)
        self.balance = Balance(model)
        self.experts = Experts(model)

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x)
        weights, chosen = probabilities.topk(self.top_k)
        if self.normalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        counts = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0).sum(1)
        weights = self.balance(weights, probabilities, counts)
        # Copies and a permutation, where an indexed sum would add in no fixed order on an accelerator.
        order = chosen.flatten().argsort(stable=True)
        rows = x.flatten(0, 1).repeat_interleave(self.top_k, 0).index_select(0, order)
        results = unsorted(self.experts(rows, counts.sum(0).long()), order).unflatten(0, chosen.shape)
        return (results * weights.to(x.dtype).unsqueeze(-1)).sum(-2)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")


class _InChunks(torch.autograd.Function):
    """Autograd would make three float32 tensors as large as the logits, which are a step's largest."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, rows: int) -> Tensor:
        context.save_for_backward(logits, labels)
        context.rows = rows
        return torch.stack(list(map(summed_cross_entropy, logits.split(rows), labels.split(rows)))).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = context.saved_tensors
        result, labels = torch.empty_like(logits), labels[:, None]
        weights = (labels != IGNORED) * gradient
        chunks = (tensor.split(context.rows) for tensor in (logits, labels.clamp(min=0), weights, result))
        for chunk, label, weight, out in zip(*chunks, strict=True):
            out.copy_(chunk.softmax(-1, dtype=torch.float32).mul_(weight).scatter_add_(1, label, -weight))
        return result, None, None


class SummedLoss(nn.Module):
    """The summed cross-entropy of a micro-batch."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows = max(labels.numel() // _CHUNKS, _CHUNK_VALUES // logits.shape[-1], 1)
        if rows >= labels.numel():
            return summed_cross_entropy(logits.flatten(0, 1), labels.flatten())
        return _InChunks.apply(logits.flatten(0, 1), labels.flatten(), rows)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rotation(model: Model, positions: Tensor) -> Rotation:
    """The cosines, and the sines with the sign that each half of a head needs."""
    size = model.head_size
    rates = 1.0 / model.rope_theta ** (torch.arange(0, size, 2, device=positions.device).float() / size)
    rates = model.rope_scaling.applied_to(rates)
    angles = positions[:, :, None, None].float() * rates
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cosines, sines = rotation
    return (x * cosines + x.roll(x.shape[-1] // 2, -1) * sines).to(x.dtype)


def visible(queries: range, documents: Tensor | None, device: torch.device) -> Tensor | None:
    """Which keys these queries see. None where that is the plain causal mask, which has faster kernels."""
    if documents is None and queries.start == 0:
        return None
    places = torch.arange(queries.stop, device=device)
    mask = places[queries.start :, None] >= places
    if documents is not None:
        mask = mask & (
            documents[:, None, queries.start : queries.stop, None] == documents[:, None, None, : queries.stop]
        )
    return mask


class CausalMask(nn.Module):
    def forward(self, positions: Tensor, documents: Tensor | None) -> Tensor | None:
        return visible(range(positions.shape[1]), documents, positions.device)


class DotProductAttention(nn.Module):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """All are [batch, sequence, heads, head size]."""
        group = queries.shape[2] // keys.shape[2]
        # An accelerator's fused kernels take grouped heads only in half precision, and with no mask.
        if group > 1 and (mask is not None or (queries.dtype == torch.float32 and not queries.is_cpu)):
            keys, values, group = keys.repeat_interleave(group, 2), values.repeat_interleave(group, 2), 1
        heads_first = (x.transpose(1, 2) for x in (queries, keys, values))
        return F.scaled_dot_product_attention(
            *heads_first, mask, is_causal=mask is None, enable_gqa=group > 1
        ).transpose(1, 2)


class Attention(nn.Module):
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

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        queries = self.q_proj(x).unflatten(-1, (-1, self.head_size))
        keys = self.k_proj(x).unflatten(-1, (-1, self.head_size))
        values = self.v_proj(x).unflatten(-1, (-1, self.head_size))
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        return self.o_proj(self.attend(_rotate(queries, rotation), _rotate(keys, rotation), values, mask).flatten(2))


class MLP(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate_proj = Linear(model.hidden_size, model.intermediate_size, model.mlp_bias)
        self.up_proj = Linear(model.hidden_size, model.intermediate_size, model.mlp_bias)
        self.down_proj = Linear(model.intermediate_size, model.hidden_size, model.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(model.hidden_size, model.rms_norm_eps)
        self.self_attn = Attention(model)
        self.post_attention_layernorm = RMSNorm(model.hidden_size, model.rms_norm_eps)
        self.mlp = MixtureOfExperts(model) if has_experts else MLP(model)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.settings, with_experts = model, set(model.expert_layers)
        table = torch.empty(model.vocab_size, model.hidden_size)
        self.embed_tokens = nn.Embedding(*table.shape, _weight=table) if layers.start == 0 else None
        self.mask = CausalMask()
        self.layers = nn.ModuleDict({str(layer): Layer(model, layer in with_experts) for layer in layers})
        self.norm = RMSNorm(model.hidden_size, model.rms_norm_eps) if layers.stop == model.num_hidden_layers else None

    def forward(self, x: Tensor, position_ids: Tensor, documents: Tensor | None) -> Tensor:
        if self.embed_tokens is not None:
            x = self.embed_tokens(x).to(getattr(torch, self.settings.compute_dtype))
        turn, mask = rotation(self.settings, position_ids), self.mask(position_ids, documents)
        for layer in self.layers.values():
            x = layer(x, turn, mask)
        return x if self.norm is None else self.norm(x)


class Decoder(nn.Module):
    """A range of the layers, with the embedding if they are the first and the output layer if they are the last."""

    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.model = Backbone(model, layers)
        self.lm_head = None if self.model.norm is None else Linear(model.hidden_size, model.vocab_size, False)
        self.loss = SummedLoss()
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.model.settings.tie_word_embeddings and self.lm_head is not None and self.model.embed_tokens is not None:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self, x: Tensor, position_ids: Tensor, documents: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """From token ids or hidden states; to hidden states, logits or, given labels, the sum of their losses."""
        x = self.model(x, position_ids, documents)
        if self.lm_head is None:
            return x
        return self.lm_head(x) if labels is None else self.loss(self.lm_head(x), labels)
