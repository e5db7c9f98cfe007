"""Causal attention with rotary positions: with grouped heads, and DeepSeek's latent one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.config.model import Model
from trainprobe.train.pytorch.layers import Linear, RMSNorm
from trainprobe.train.weights import LATENT_EPS

Rotation = tuple[Tensor, Tensor]


def rotation(model: Model, positions: Tensor) -> Rotation:
    """The cosines, and the sines with the sign that each half of a head needs."""
    angles = positions[:, :, None, None].float() * torch.from_numpy(model.rotary_rates).to(positions.device)
    cosines, sines = angles.cos() * model.rope_scaling.amplitude, angles.sin() * model.rope_scaling.amplitude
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
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """All are [batch, sequence, heads, head size]."""
        group, size = queries.shape[2] // keys.shape[2], values.shape[-1]
        # An accelerator's fused kernels take grouped heads only in half precision, and with no mask.
        if group > 1 and (mask is not None or (queries.dtype == torch.float32 and not queries.is_cpu)):
            keys, values, group = keys.repeat_interleave(group, 2), values.repeat_interleave(group, 2), 1
        # Flash attention takes only heads of one size, and the plain kernel keeps all scores.
        widest = max(size, keys.shape[-1])
        padded = (x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (queries, keys, values))
        attended = F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in padded), mask, is_causal=mask is None, scale=self.scale, enable_gqa=group > 1
        ).transpose(1, 2)
        return attended if size == widest else attended[..., :size]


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
        self.attend = DotProductAttention(model.attention_scale)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        queries = self.q_proj(x).unflatten(-1, (-1, self.head_size))
        keys = self.k_proj(x).unflatten(-1, (-1, self.head_size))
        values = self.v_proj(x).unflatten(-1, (-1, self.head_size))
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        return self.o_proj(self.attend(_rotate(queries, rotation), _rotate(keys, rotation), values, mask).flatten(2))


class LatentAttention(nn.Module):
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

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        model, plain = self.settings, self.settings.qk_nope_head_dim
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if model.q_lora_rank else self.q_proj(x)
        queries, turning = queries.unflatten(-1, (-1, model.head_size)).split([plain, model.rotary_size], -1)
        queries = torch.cat([queries, self._rotate(turning, rotation)], -1)
        latent, shared = self.kv_a_proj_with_mqa(x).split([model.kv_lora_rank, model.rotary_size], -1)
        pairs = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (-1, plain + model.v_head_dim))
        keys, values = pairs.split([plain, model.v_head_dim], -1)
        shared = self._rotate(self.for_all_heads(shared).unsqueeze(2), rotation)
        keys = torch.cat([keys, shared.expand(-1, -1, keys.shape[2], -1)], -1)
        return self.o_proj(self.attend(queries, keys, values, mask).flatten(2))

    def for_all_heads(self, shared: Tensor) -> Tensor:
        """Tensor parallelism replaces this, as other ranks have other heads."""
        return shared

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Queries and keys are reordered alike, so their products do not change."""
        return _rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1) if self.settings.rope_interleave else x, rotation)
