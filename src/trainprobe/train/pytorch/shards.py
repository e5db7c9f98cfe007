"""Which part of each whole weight this rank holds, what follows for its gradient, and how it is loaded and saved."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainprobe.store.checkpoint import Region, Values, shape_of
from trainprobe.train.checkpoints.saving import Pieces
from trainprobe.train.checkpoints.start import Start
from trainprobe.train.config.optimizer import Optimizer
from trainprobe.train.config.schema import Config
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.parallelism import has_partial_gradient
from trainprobe.train.pytorch.world import World
from trainprobe.train.weights import EMBEDDING, HEAD, is_expert, is_trained


@dataclass(frozen=True)
class Cut:
    group: dist.ProcessGroup
    dimension: int
    length: int  # before the cut


@dataclass(frozen=True)
class WeightShard:
    name: str
    parameter: Tensor  # or a buffer
    region: Region
    is_original: bool  # true on one of the ranks that hold this region: that one counts it and saves it
    cuts: tuple[Cut, ...]  # in the order in which they were made


def local(tensor: Tensor) -> Tensor:
    """The same memory, outside autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def find_shards(stages: list[Decoder], config: Config, world: World) -> list[WeightShard]:
    shards = []
    named = ((stage, *pair) for stage in stages for pair in (*stage.named_parameters(), *stage.named_buffers()))
    for stage, name, parameter in named:
        is_copy = (name == HEAD and config.model.tie_word_embeddings) or (name == EMBEDDING and not stage.is_first)
        is_original, axes, cuts = not is_copy and (is_trained(name) or world.is_first_of_stage), (), []
        bounds = [range(size) for size in parameter.shape]
        if isinstance(parameter, DTensor):
            mesh, axes = parameter.device_mesh, parameter.device_mesh.mesh_dim_names
            # From the inside out: tensor and expert parallelism cut first, and FSDP cuts their pieces.
            for axis, placement in reversed(list(enumerate(parameter.placements))):
                place = mesh.get_local_rank(axis)
                if placement.is_replicate():
                    is_original &= place == 0
                else:
                    cuts.append(Cut(mesh.get_group(axis), placement.dim, len(bounds[placement.dim])))
                    size = -(-len(bounds[placement.dim]) // mesh.size(axis))
                    bounds[placement.dim] = bounds[placement.dim][place * size : (place + 1) * size]
        if "tp" not in axes and not is_expert(name):
            is_original &= world.tp_rank == 0
        region = tuple(slice(bound.start, bound.stop) for bound in bounds)
        if shape_of(region) != local(parameter).shape and local(parameter).numel():
            raise RuntimeError(f"PyTorch cut {name} to {tuple(local(parameter).shape)}, not to {shape_of(region)}")
        shards.append(WeightShard(EMBEDDING if is_copy else name, parameter, region, is_original, tuple(cuts)))
    return shards


class Gradients:
    def __init__(self, shards: list[WeightShard], config: Config, world: World) -> None:
        self._shards = shards
        self._split = [s.parameter for s in shards if isinstance(s.parameter, DTensor) and not world.layout.uses_fsdp]
        self._sums: list[tuple[dist.ProcessGroup, list[WeightShard]]] = []
        if world.layout.tp > 1:
            partial = [shard for shard in shards if has_partial_gradient(shard.name, config.parallelism)]
            self._sums.append((world.dense["tp"].get_group(), partial))
        if world.layout.pp > 1 and (config.model.tie_word_embeddings or config.model.prediction_layers):
            self._sums.append((world.pipeline_ends(), [shard for shard in shards if shard.name == EMBEDDING]))

    def completed(self) -> list[Tensor]:
        """This rank's pieces, after the sums that neither FSDP nor DTensor makes by itself."""
        for parameter in self._split:
            if parameter.grad.placements != parameter.placements:
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        for group, shards in self._sums:
            if gradients := [local(shard.parameter.grad) for shard in shards]:
                joined = torch.cat([gradient.flatten() for gradient in gradients])
                dist.all_reduce(joined, group=group)
                for gradient, summed in zip(gradients, joined.split([g.numel() for g in gradients]), strict=True):
                    gradient.copy_(summed.view_as(gradient))
        return [local(shard.parameter.grad) for shard in self._shards]

    def squared_norm(self, pieces: list[Tensor]) -> Tensor | float:
        """This rank's part. By rows first: one long sum in float32 loses digits, and differently in each layout."""
        counted = (piece for piece, shard in zip(pieces, self._shards, strict=True) if shard.is_original)
        rows = [torch.linalg.vector_norm(piece, dim=-1).flatten() for piece in counted]
        return torch.cat(rows).square().sum() if rows else 0.0


def load_state(shards: list[WeightShard], optimizer: torch.optim.Optimizer, options: Optimizer, start: Start) -> None:
    for shard in shards:
        _fill(shard.parameter, start.weights.read(shard.name, shard.region))
        if start.resumed and is_trained(shard.name):
            device = shard.parameter.device if options.use_fused else None
            state = optimizer.state[shard.parameter]
            state["step"] = torch.tensor(float(start.step), device=device)
            for name in options.state_of(shard.name, shard.parameter.ndim):
                state[name] = torch.zeros_like(shard.parameter)
                _fill(state[name], start.resumed.read(f"{shard.name}:{name}", shard.region))


def _fill(tensor: Tensor, values: Values) -> None:
    if values.size:
        local(tensor).copy_(torch.from_numpy(values))


def weight_pieces(shards: list[WeightShard]) -> Pieces:
    return {shard.name: (shard.region, local(shard.parameter).cpu().numpy()) for shard in shards if shard.is_original}


def optimizer_pieces(shards: list[WeightShard], optimizer: torch.optim.Optimizer) -> Pieces:
    return {
        f"{shard.name}:{name}": (shard.region, local(state).cpu().numpy())
        for shard in shards
        if shard.is_original
        for name, state in optimizer.state.get(shard.parameter, {}).items()
        if name != "step"
    }
