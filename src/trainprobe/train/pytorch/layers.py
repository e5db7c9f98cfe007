"""The small modules of the decoder. Weights are float32, and are cast to the activations' dtype where they are used."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class MLP(nn.Module):
    def __init__(self, hidden: int, inner: int, has_bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, inner, has_bias)
        self.up_proj = Linear(hidden, inner, has_bias)
        self.down_proj = Linear(inner, hidden, has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
