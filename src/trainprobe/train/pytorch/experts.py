"""The mixtures of experts of Qwen3 and DeepSeek-V3. No token is dropped."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe import devices
from trainprobe.train.config.model import Model
from trainprobe.train.pytorch.layers import MLP

_ALIGNMENT = 16  # bytes, of each row that the grouped product takes


def run_experts(rows: Tensor, counts: Tensor, *stacks: Tensor) -> Tensor:
    """The rows are sorted by expert. One with no rows still runs, so that its gradient is zero and not missing."""
    gate, up, down = (stack.to(rows.dtype) for stack in stacks)
    is_aligned = all(size * rows.element_size() % _ALIGNMENT == 0 for size in gate.shape[1:])
    if is_aligned and len(rows) and devices.by_type(rows.device.type).has_grouped_mm(torch, rows.dtype):
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device)
        inner = F.silu(F.grouped_mm(rows, gate.mT, offs=ends)) * F.grouped_mm(rows, up.mT, offs=ends)
        return F.grouped_mm(inner, down.mT, offs=ends)
    each = zip(rows.split(counts.tolist()), gate.unbind(), up.unbind(), down.unbind(), strict=True)
    return torch.cat([F.linear(F.silu(F.linear(x, g)) * F.linear(x, u), d) for x, g, u, d in each])


class _Reordered(torch.autograd.Function):
    """Its gradient is copied back, where autograd's indexed sum is slower, and in no fixed order on an accelerator."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse, context.copies = inverse, len(order) // max(len(rows), 1)
        return rows.index_select(0, order // context.copies if context.copies > 1 else order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.index_select(0, context.inverse)
        return rows.unflatten(0, (-1, context.copies)).sum(1) if context.copies > 1 else rows, None, None


def reordered(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Each row, repeated until there are as many as `order` permutes, in that order."""
    return _Reordered.apply(rows, order, inverse)


class Experts(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        count, hidden, inner = model.num_experts, model.hidden_size, model.moe_intermediate_size
        self.gate_proj = nn.Parameter(torch.empty(count, inner, hidden))
        self.up_proj = nn.Parameter(torch.empty(count, inner, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, inner))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return run_experts(rows, counts, self.gate_proj, self.up_proj, self.down_proj)


class Router(nn.Linear):
    def __init__(self, model: Model) -> None:
        super().__init__(model.hidden_size, model.num_experts, False)
        self.settings, self.top_k = model, model.num_experts_per_tok
        self.register_buffer("e_score_correction_bias", torch.zeros(model.num_experts) if model.is_deepseek else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All experts' probabilities, and the weights and numbers of the chosen ones.

        In float32: bfloat16 would turn near ties into ties.
        """
        model, logits = self.settings, F.linear(x.float(), self.weight.to(x.dtype).float())
        if model.is_deepseek:
            scores = logits.sigmoid()
            chosen = self._eligible(scores.detach() + self.e_score_correction_bias).topk(self.top_k).indices
            probabilities, weights = _shares(scores), scores.gather(-1, chosen)
        else:
            probabilities = logits.softmax(-1)
            weights, chosen = probabilities.topk(self.top_k)
        if model.norm_topk_prob:
            weights = _shares(weights)
        return probabilities, weights * model.routed_scaling_factor, chosen

    def _eligible(self, scores: Tensor) -> Tensor:
        """A token may use only the groups whose two best experts score highest."""
        if not self.settings.limits_groups:
            return scores
        groups = scores.unflatten(-1, (self.settings.n_group, -1))
        merits = groups.topk(2).values.sum(-1)
        best = merits.topk(self.settings.topk_group).indices
        penalties = torch.full_like(merits, -math.inf).scatter(-1, best, 0.0)
        return (groups + penalties.unsqueeze(-1)).flatten(-2)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class _JoinsLoss(torch.autograd.Function):
    """Adds a term to whatever loss the weights reach, so that it need not travel there with them."""

    @staticmethod
    def forward(context: Any, weights: Tensor, term: Tensor, balance: Balance) -> Tensor:
        context.term, context.balance = term.detach(), balance
        return weights.view_as(weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        context.balance.terms.append(context.term)  # once, even where the forward pass is repeated
        return gradient, torch.full_like(context.term, context.balance.coefficient), None


class Balance(nn.Module):
    """The Switch Transformer's balancing loss, taken per sequence so that batching does not change it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coefficient, self.top_k = model.balance_weight, model.num_experts_per_tok
        self.scale = model.balance_scale  # the trainer also divides it by the sequences of a step
        self.terms: list[Tensor] = []

    def forward(self, weights: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
        lengths = counts.sum(-1, keepdim=True) / self.top_k
        term = (counts / lengths * probabilities.sum(1) / lengths).sum() * (counts.shape[-1] * self.scale)
        return _JoinsLoss.apply(weights, term, self)

    def take_total(self) -> Tensor:
        total = torch.stack(self.terms).sum()
        self.terms.clear()
        return total


class MixtureOfExperts(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.top_k, self.is_biased = model.num_experts_per_tok, model.is_deepseek
        self.gate = Router(model)
        self.balance = Balance(model)
        self.experts = Experts(model)
        shared = model.n_shared_experts * model.moe_intermediate_size
        self.shared_experts = MLP(model.hidden_size, shared) if shared else None
        self.load: Tensor | int = 0  # each expert's tokens, until the trainer clears it

    def forward(self, x: Tensor) -> Tensor:
        probabilities, weights, chosen = self.gate(x)
        counts = favoured = _counts(chosen, probabilities)
        if self.is_biased:  # the loss balances what the scores would choose by themselves
            favoured = _counts(probabilities.topk(self.top_k).indices, probabilities)
        weights = self.balance(weights, probabilities, favoured)
        load = counts.sum(0).long()
        self.load = self.load + load
        order = chosen.flatten().argsort(stable=True)
        inverse = order.argsort()
        results = self.experts(reordered(x.flatten(0, 1), order, inverse), load)
        results = reordered(results, inverse, order).unflatten(0, chosen.shape)
        routed = (results * weights.to(x.dtype).unsqueeze(-1)).sum(-2)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


def _counts(chosen: Tensor, probabilities: Tensor) -> Tensor:
    """Each expert's tokens in each sequence."""
    return torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0).sum(1)
