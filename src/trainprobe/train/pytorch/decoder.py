"""The Llama and Qwen3 decoder, dense or with experts, under Hugging Face's module names.

Weights are float32, and are cast to the activations' dtype where they are used. Parallelism is applied from outside.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.config.model import Model
from trainprobe.train.pytorch.experts import MixtureOfExperts
from trainprobe.train.pytorch.loss import SummedLoss

Rotation = tuple[Tensor, Tensor]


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
