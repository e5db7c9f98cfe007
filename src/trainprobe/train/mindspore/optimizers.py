"""PyTorch's AdamW and Muon. Of MindSpore's AdamWs, one has no CPU kernel, one no bias correction, and one compiles at
every step."""

from __future__ import annotations

import math
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, mint, ops
from mindspore.experimental.optim import Optimizer

from trainprobe.train.config.optimizer import ADAMW_STATE, MUON_EPS, MUON_STATE
from trainprobe.train.config.schema import Config
from trainprobe.train.mindspore import ascend
from trainprobe.train.mindspore.layers import cast
from trainprobe.train.mindspore.shards import WeightShard


class AdamW(Optimizer):
    def __init__(self, shards: list[WeightShard], config: Config) -> None:
        options = config.optimizer
        by_decay: dict[float, list[WeightShard]] = {}
        for shard in shards:
            by_decay.setdefault(float(options.decay_of(shard.name, shard.parameter.ndim)), []).append(shard)
        groups = [{"params": [s.parameter for s in alike], "weight_decay": decay} for decay, alike in by_decay.items()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, **options.adamw})
        self.shards = [shard for alike in by_decay.values() for shard in alike]  # in the order of its parameters
        self.steps, self._options, self._is_fused = 0, options, options.use_fused and ascend.is_used()
        self.moments = {
            shard.name: {
                name: Parameter(ops.zeros(shard.parameter.shape), f"{name}.{shard.name}", requires_grad=False)
                for name in options.state_of(shard.name, shard.parameter.ndim)
            }
            for shard in self.shards
        }

    def construct(self, gradients: tuple[Tensor, ...]) -> None:
        self.steps += 1
        groups = [group for group in self.param_groups for _ in group["params"]]
        for shard, gradient, group in zip(self.shards, gradients, groups, strict=True):
            self._update(shard, gradient, group)

    def _update(self, shard: WeightShard, gradient: Tensor, group: dict[str, Any]) -> None:
        weight, (mean, square) = shard.parameter, map(self.moments[shard.name].get, ADAMW_STATE)
        if self._is_fused:
            ascend.adamw(weight, gradient, mean, square, self.steps, group)
            return
        rate, (first, second) = float(group["lr"]), group["betas"]
        ops.assign(mean, mean + (gradient - mean) * (1 - first))
        ops.assign(square, square * second + mint.square(gradient) * (1 - second))
        spread = mint.sqrt(square) / math.sqrt(1 - second**self.steps) + group["eps"]
        update = mean / spread * (rate / (1 - first**self.steps))
        ops.assign(weight, weight * (1 - rate * group["weight_decay"]) - update)


class Muon(AdamW):
    """For matrices, also cut or stacked ones, and AdamW for the rest."""

    def __init__(self, shards: list[WeightShard], config: Config) -> None:
        super().__init__(shards, config)
        self._dtype = getattr(ms, config.optimizer.ns_dtype or config.model.compute_dtype)

    def _update(self, shard: WeightShard, gradient: Tensor, group: dict[str, Any]) -> None:
        options, weight, rate = self._options, shard.parameter, float(group["lr"])
        if (mean := self.moments[shard.name].get(*MUON_STATE)) is None:
            super()._update(shard, gradient, group)
            return
        moved = mean + (gradient - mean) * (1 - options.momentum)
        ops.assign(mean, moved)
        update = cast(gradient + (moved - gradient) * options.momentum if options.nesterov else moved, self._dtype)
        # A part of a matrix cannot be orthogonalised alone. A cut between experts leaves their matrices whole.
        for cut in reversed(shard.cuts) if weight.ndim == 2 else ():
            update = cut.group.gather(update, cut.axis, cut.length)
        scale = options.muon_scale(*update.shape[-2:])
        update = cast(_orthogonalized(update, options.newton_schulz)[(..., *shard.region[-2:])], ms.float32)
        ops.assign(weight, weight * (1 - rate * group["weight_decay"]) - update * (rate * scale))


def _orthogonalized(matrices: Tensor, iterations: list[tuple[float, float, float]]) -> Tensor:
    """Newton-Schulz, on a matrix or a stack of them."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.swapaxes(-1, -2) if is_tall else matrices
    norms = mint.sqrt(mint.square(cast(x, ms.float32)).sum(-1, keepdims=True).sum(-2, keepdims=True))
    x = x / cast(ops.maximum(norms, MUON_EPS), x.dtype)
    for a, b, c in iterations:
        gram = mint.matmul(x, x.swapaxes(-1, -2))
        x = x * a + mint.matmul(gram * b + mint.matmul(gram, gram) * c, x)
    return x.swapaxes(-1, -2) if is_tall else x
