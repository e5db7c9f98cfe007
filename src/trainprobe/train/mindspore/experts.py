"""Qwen3's mixture of experts. No token is dropped."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops
from mindspore.mint.nn import functional as F

from trainprobe.train.config.model import Model
from trainprobe.train.mindspore.layers import Linear, cast, unfilled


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
