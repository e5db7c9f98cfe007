"""The weights and the optimizer's state: into a rank's shards, and out of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainprobe.store.checkpoint import Values
from trainprobe.train.config.schema import Optimizer
from trainprobe.train.pytorch.shards import WeightShard, local
from trainprobe.train.saving import Pieces
from trainprobe.train.start import Start

_MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(shards: list[WeightShard], options: Optimizer) -> torch.optim.AdamW:
    # One fused call takes only weights of one mesh.
    groups: dict[tuple[float, Any], list[Tensor]] = {}
    for shard in shards:
        decay = options.decay_of(shard.name, shard.parameter.ndim)
        groups.setdefault((decay, getattr(shard.parameter, "device_mesh", None)), []).append(shard.parameter)
    listed = [{"params": parameters, "weight_decay": decay} for (decay, _), parameters in groups.items()]
    return torch.optim.AdamW(listed, betas=options.betas, eps=options.eps, fused=options.use_fused or None)


def load_state(shards: list[WeightShard], optimizer: torch.optim.AdamW, start: Start) -> None:
    for shard in shards:
        _fill(shard.parameter, start.weights.read(shard.name, shard.region))
        if start.resumed:
            device = shard.parameter.device if optimizer.defaults["fused"] else None
            state = optimizer.state[shard.parameter]
            state["step"] = torch.tensor(float(start.step), device=device)
            for moment in _MOMENTS:
                state[moment] = torch.zeros_like(shard.parameter)
                _fill(state[moment], start.resumed.read(f"{shard.name}:{moment}", shard.region))


def _fill(tensor: Tensor, values: Values) -> None:
    if values.size:
        local(tensor).copy_(torch.from_numpy(values))


def weight_pieces(shards: list[WeightShard]) -> Pieces:
    return {shard.name: (shard.region, local(shard.parameter).cpu().numpy()) for shard in shards if shard.is_original}


def optimizer_pieces(shards: list[WeightShard], optimizer: torch.optim.AdamW) -> Pieces:
    return {
        f"{shard.name}:{moment}": (shard.region, local(optimizer.state[shard.parameter][moment]).cpu().numpy())
        for shard in shards
        if shard.is_original
        for moment in _MOMENTS
    }
