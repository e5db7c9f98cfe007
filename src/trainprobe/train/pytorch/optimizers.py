"""PyTorch's AdamW, and Muon for weights that are cut over ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from trainprobe.train.config.optimizer import ADAMW_STATE, MUON_EPS, MUON_STATE, Optimizer
from trainprobe.train.config.schema import Config
from trainprobe.train.pytorch.shards import Cut, WeightShard, local


def make_optimizer(shards: list[WeightShard], config: Config) -> torch.optim.Optimizer:
    options = config.optimizer
    # One fused call takes only weights of one mesh.
    groups: dict[tuple[float, Any], list[Tensor]] = {}
    for shard in shards:
        decay = options.decay_of(shard.name, shard.parameter.ndim)
        groups.setdefault((decay, getattr(shard.parameter, "device_mesh", None)), []).append(shard.parameter)
    listed = [{"params": parameters, "weight_decay": decay} for (decay, _), parameters in groups.items()]
    if options.type == "Muon":
        return Muon(listed, shards, options, getattr(torch, options.ns_dtype or config.model.compute_dtype))
    return torch.optim.AdamW(listed, **options.adamw, fused=options.use_fused or None)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` for matrices, also cut or stacked ones, and AdamW for the rest."""

    def __init__(
        self, groups: list[dict[str, Any]], shards: list[WeightShard], options: Optimizer, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": options.momentum, "nesterov": options.nesterov})
        self._options, self._dtype = options, dtype
        self._matrices = {s.parameter: s for s in shards if options.uses_muon(s.name, s.parameter.ndim)}

    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices:
                    self._update_matrix(self._matrices[weight], group)
            self._update_others([weight for weight in group["params"] if weight not in self._matrices], group)

    def _state(self, weight: Tensor, name: str) -> Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = torch.zeros_like(weight)
        return local(self.state[weight][name])

    def _update_matrix(self, shard: WeightShard, group: dict[str, Any]) -> None:
        weight, gradient = local(shard.parameter), local(shard.parameter.grad)
        mean = self._state(shard.parameter, *MUON_STATE).lerp_(gradient, 1 - group["momentum"])
        update = (gradient.lerp(mean, group["momentum"]) if group["nesterov"] else mean).to(self._dtype)
        # A part of a matrix cannot be orthogonalised alone. A cut between experts leaves their matrices whole.
        for cut in reversed(shard.cuts):
            if cut.dimension >= weight.ndim - 2:
                update = _joined(update, cut)
        if weight.numel():
            scale = self._options.muon_scale(*update.shape[-2:])
            update = _orthogonalized(update, self._options.newton_schulz)[(..., *shard.region[-2:])]
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)

    def _update_others(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        fused, (first, second) = self._options.use_fused, self._options.adamw["betas"]
        for weight in weights:
            self.state[weight].setdefault("step", torch.zeros((), device=weight.device if fused else None))
        adamw(
            list(map(local, weights)),
            [local(weight.grad) for weight in weights],
            *([self._state(weight, name) for weight in weights] for name in ADAMW_STATE),
            [],
            [self.state[weight]["step"] for weight in weights],
            fused=fused or None,
            amsgrad=False,
            maximize=False,
            beta1=first,
            beta2=second,
            eps=self._options.adamw["eps"],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
        )


def _joined(part: Tensor, cut: Cut) -> Tensor:
    """The last ranks' parts may be shorter, or empty."""
    ranks, part = cut.group.size(), part.movedim(cut.dimension, 0)
    padded = part.new_zeros(-(-cut.length // ranks), *part.shape[1:])
    padded[: len(part)] = part
    parts = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(parts, padded, cut.group)
    return torch.cat(parts)[: cut.length].movedim(0, cut.dimension).contiguous()


def _orthogonalized(matrices: Tensor, iterations: list[tuple[float, float, float]]) -> Tensor:
    """Newton-Schulz, on a matrix or a stack of them."""
    is_tall, add_product = matrices.shape[-2] > matrices.shape[-1], torch.baddbmm if matrices.ndim > 2 else torch.addmm
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=MUON_EPS)
    for a, b, c in iterations:
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
