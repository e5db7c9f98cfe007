"""Qwen3's mixture of experts. No token is dropped."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.config.model import Model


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
