"""The mixtures of experts of Qwen3 and DeepSeek-V3. No token is dropped."""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.mint.nn import functional as F

from trainprobe.train.config.model import Model
from trainprobe.train.data.indexed import Array
from trainprobe.train.mindspore import ascend
from trainprobe.train.mindspore.layers import MLP, Linear, cast, unfilled


class Experts(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__()
        count, hidden, inner = model.num_experts, model.hidden_size, model.moe_intermediate_size
        self.gate_proj = unfilled(count, inner, hidden)
        self.up_proj = unfilled(count, inner, hidden)
        self.down_proj = unfilled(count, hidden, inner)

    def construct(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self.run(rows, counts.asnumpy())

    def run(self, rows: Tensor, counts: Array) -> Tensor:
        """The rows are sorted by expert."""
        gate, up, down = (cast(stack, rows.dtype) for stack in (self.gate_proj, self.up_proj, self.down_proj))
        if ascend.takes(rows):
            inner = F.silu(ascend.grouped_linear(rows, gate, counts)) * ascend.grouped_linear(rows, up, counts)
            return ascend.grouped_linear(inner, down, counts)
        weights = list(zip(*map(ops.unstack, (gate, up, down)), strict=True))
        busy = np.flatnonzero(counts)  # the CPU kernels cannot take an expert with no rows
        each = zip(ops.split(rows, counts[busy].tolist()), map(weights.__getitem__, busy), strict=True)
        return mint.cat([F.linear(F.silu(F.linear(x, g)) * F.linear(x, u), d) for x, (g, u, d) in each])


class Router(Linear):
    def __init__(self, model: Model) -> None:
        super().__init__(model.hidden_size, model.num_experts, False)
        self.settings, self.top_k = model, model.num_experts_per_tok
        if model.is_deepseek:
            self.e_score_correction_bias = Parameter(ops.zeros(model.num_experts), requires_grad=False)

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All experts' probabilities, and the weights and numbers of the chosen ones.

        In float32: bfloat16 would turn near ties into ties.
        """
        model, logits = self.settings, F.linear(cast(x, ms.float32), cast(cast(self.weight, x.dtype), ms.float32))
        if model.is_deepseek:
            scores = mint.sigmoid(logits)
            chosen = ops.topk(self._eligible(ops.stop_gradient(scores) + self.e_score_correction_bias), self.top_k)[1]
            probabilities, weights = _shares(scores), ops.gather_elements(scores, -1, chosen)
        else:
            probabilities = F.softmax(logits, -1)
            weights, chosen = ops.topk(probabilities, self.top_k)
        if model.norm_topk_prob:
            weights = _shares(weights)
        return probabilities, weights * float(model.routed_scaling_factor), chosen

    def _eligible(self, scores: Tensor) -> Tensor:
        """A token may use only the groups whose two best experts score highest."""
        if not self.settings.limits_groups:
            return scores
        groups = scores.reshape(*scores.shape[:-1], self.settings.n_group, -1)
        merits = ops.topk(groups, 2)[0].sum(-1)
        best = ops.topk(merits, self.settings.topk_group)[1]
        penalties = ops.tensor_scatter_elements(ops.full_like(merits, -math.inf), best, ops.zeros(best.shape), 2)
        return (groups + penalties.expand_dims(-1)).reshape(scores.shape)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)


class Balance(nn.Cell):
    """The Switch Transformer's balancing loss, taken per sequence so that batching does not change it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coefficient, self.top_k = model.balance_weight, model.num_experts_per_tok
        self.scale = model.balance_scale  # the trainer also divides it by the sequences of a step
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
        self.top_k, self.is_biased = model.num_experts_per_tok, model.is_deepseek
        self.gate = Router(model)
        self.balance = Balance(model)
        self.experts = Experts(model)
        shared = model.n_shared_experts * model.moe_intermediate_size
        self.shared_experts = MLP(model.hidden_size, shared) if shared else None
        self.load: Array | int = 0  # each expert's tokens, until the trainer clears it

    def construct(self, x: Tensor) -> Tensor:
        probabilities, weights, chosen = self.gate(x)
        choices = chosen.asnumpy()  # on the host, which needs the counts anyway, and has a stable sort
        counts = favoured = _counts(choices, probabilities)
        if self.is_biased:  # the loss balances what the scores would choose by themselves
            favoured = _counts(ops.topk(probabilities, self.top_k)[1].asnumpy(), probabilities)
        weights = self.balance(weights, probabilities, Tensor(favoured, ms.float32))
        load = counts.sum(0)
        self.load = self.load + load
        order = choices.ravel().argsort(kind="stable")
        rows = ops.gather(x.reshape(-1, x.shape[-1]), Tensor(order // self.top_k), 0)
        results = ops.gather(self.experts(rows, Tensor(load)), Tensor(order.argsort()), 0)
        routed = (results.reshape(*chosen.shape, -1) * cast(weights, x.dtype).expand_dims(-1)).sum(-2)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


def _counts(choices: Array, probabilities: Tensor) -> Array:
    """Each expert's tokens in each sequence."""
    return np.stack([np.bincount(sequence.ravel(), minlength=probabilities.shape[-1]) for sequence in choices])
