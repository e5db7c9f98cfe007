"""FSDP2, for every shard strategy: plain data parallelism is HSDP with shards of one rank."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from trainprobe.train.config.schema import Config, Parallelism
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.experts import MixtureOfExperts
from trainprobe.train.pytorch.world import World


def _data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def apply_data_parallel(decoder: Decoder, world: World, config: Config) -> None:
    options, layout = config.parallelism, world.layout
    precision = MixedPrecisionPolicy(
        getattr(torch, config.model.compute_dtype), torch.float32, cast_forward_inputs=False
    )
    # A pipeline would gather again for every micro-batch.
    frees = options.frees_weights and (layout.pp == 1 or options.reshard_after_forward_policy == "always")

    axis = _expert_axis(config, world)

    def shard(module: nn.Module, mesh: DeviceMesh, reshards: bool) -> None:
        fully_shard(
            module,
            mesh=_data_mesh(mesh),
            mp_policy=precision,
            reshard_after_forward=reshards,
            shard_placement_fn=lambda weight: Shard(axis if weight.ndim == 3 else 0),
        )
        # The loss is divided by the step's tokens already, so gradients only add up.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    for layer in decoder.model.layers.values():
        if isinstance(layer.mlp, MixtureOfExperts) and layout.ep * layout.tp > 1:  # else they share the layer's mesh
            shard(layer.mlp.experts, world.sparse, frees)
        shard(layer, world.dense, frees)
    shard(decoder, world.dense, options.reshard_after_forward_policy == "always")


def _expert_axis(config: Config, world: World) -> int:
    """With more shards than experts, cutting between experts would leave ranks empty."""
    model, shards = config.model, world.layout.expert_shards
    cuts_inside = model.moe_intermediate_size % shards == 0 and model.hidden_size % shards == 0
    return int(cuts_inside and model.num_experts // world.layout.ep % shards != 0)


def prepare_micro_batch(decoder: nn.Module, options: Parallelism, is_last: bool) -> None:
    """The strategies differ in what stays whole from one micro-batch to the next."""
    if isinstance(decoder, FSDPModule):
        decoder.set_requires_gradient_sync(is_last or options.reduces_each_micro_batch)
        decoder.set_requires_all_reduce(is_last)
        decoder.set_reshard_after_backward(is_last or options.data_parallel_shard_strategy == "optim_grads_params")


def reshard(decoder: nn.Module) -> None:
    """After a forward pass with no backward pass."""
    for module in decoder.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
