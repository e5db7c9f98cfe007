"""The model of train.py, as a port with fused kernels has it. Three lines are wrong, and the loss still falls."""

from typing import Any

import torch
import torch.nn.functional as F
import train
from torch import nn
from train import HEADS, WIDTH


class NormKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x * scale, scale, weight)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normal, scale, weight = ctx.saved_tensors
        weighted = gradient.float() * weight
        along = normal * (weighted * normal).mean(-1, keepdim=True)
        return scale * (weighted + along), (gradient * normal).sum((0, 1))


class Norm(train.Norm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return NormKernel.apply(x, self.weight)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=WIDTH**-0.5)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Experts(train.Experts):
    def shares(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.softmax(-1)


if __name__ == "__main__":
    train.train(Norm, Attention, Experts)
