"""A rank's part of the model: built without memory, cut up, and only then filled."""

from __future__ import annotations

import functools

import torch
from torch.utils.checkpoint import checkpoint

from trainprobe.train.config.schema import Config
from trainprobe.train.pytorch.context_parallel import apply_context_parallel
from trainprobe.train.pytorch.data_parallel import apply_data_parallel
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.expert_parallel import apply_expert_parallel, balance_whole_sequences
from trainprobe.train.pytorch.experts import MixtureOfExperts
from trainprobe.train.pytorch.tensor_parallel import apply_tensor_parallel
from trainprobe.train.pytorch.world import World


def build_stages(config: Config, world: World) -> list[Decoder]:
    """Their weights are not set yet."""
    layout, options = world.layout, config.parallelism
    # Making a mesh takes all ranks, also those of a stage with no experts.
    spread = world.sparse["ep"] if layout.has_experts and layout.ep * layout.tp > 1 else None
    sequence = world.sequence if layout.has_experts and layout.cp * layout.tp > 1 else None
    recomputed = config.recompute.parts(config.model.num_hidden_layers)
    stages = []
    for layers in layout.stages_of(layout.pipeline_rank(world.rank)):
        with torch.device("meta"):
            decoder = Decoder(config.model, layers)
        if layout.tp > 1:
            apply_tensor_parallel(decoder, world.dense["tp"], options)
        if layout.cp > 1:
            apply_context_parallel(decoder, world.context, options.context_parallel_method, config.source.seq_length)
        for number, layer in decoder.model.layers.items():
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.mlp.balance.scale /= layout.global_batch
                if layout.ep > 1:
                    apply_expert_parallel(layer.mlp, spread)
                if sequence is not None:
                    balance_whole_sequences(layer.mlp, sequence)
            for module in map(layer.get_submodule, recomputed.get(int(number), ())):
                # In place of a wrapper, so that names stay. The model draws no random numbers.
                module.forward = functools.partial(
                    checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
                )
        if layout.uses_fsdp:
            apply_data_parallel(decoder, world, config)
        decoder.to_empty(device=world.device).tie_weights()
        stages.append(decoder)
    return stages
