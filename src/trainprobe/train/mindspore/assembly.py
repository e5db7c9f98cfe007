"""A rank's part of the model: built without memory, cut up, and only then filled."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from mindspore import Parameter, Tensor, nn

from trainprobe.store.checkpoint import Region, shape_of, whole
from trainprobe.train.config.schema import Config
from trainprobe.train.mindspore.context_parallel import apply_context_parallel
from trainprobe.train.mindspore.data_parallel import Gatherer, Sharded
from trainprobe.train.mindspore.decoder import Decoder
from trainprobe.train.mindspore.experts import MixtureOfExperts
from trainprobe.train.mindspore.tensor_parallel import apply_tensor_parallel, split_axis
from trainprobe.train.mindspore.world import Group, World
from trainprobe.train.weights import EMBEDDING, HEAD, Weights, weight_shapes


@dataclass(frozen=True)
class WeightShard:
    name: str
    parameter: Parameter
    region: Region
    replicas: Group  # the ranks that hold this region; each has a part of its gradient

    @property
    def is_original(self) -> bool:
        """True on one of the replicas: that one counts it and saves it."""
        return self.replicas.place == 0


def build_decoder(
    config: Config, world: World, weights: Weights, gatherer: Gatherer
) -> tuple[Decoder, list[WeightShard]]:
    layout, options, decoder = world.layout, config.parallelism, Decoder(config.model)
    if layout.tp > 1:
        apply_tensor_parallel(decoder, world.tensor, options)
    if layout.cp > 1:
        apply_context_parallel(decoder, world.context, config.source.seq_length)
    shards, sharded = _fill(decoder, config, world, weights)
    parts = config.recompute.parts(config.model.num_hidden_layers)
    recomputed = [f"model.layers.{layer}.{part}".rstrip(".") for layer in parts for part in sorted(parts[layer])]

    # As with PyTorch, the embedding and the output layer are freed only on request.
    units = dict.fromkeys(["model.embed_tokens", "lm_head"], options.reshard_after_forward_policy == "always")
    for number, layer in enumerate(decoder.model.layers):
        if isinstance(layer.mlp, MixtureOfExperts):
            _share_balance(layer.mlp, config, world)
        for part in ("self_attn", "mlp"):
            is_saved = not {"", part} & parts.get(number, set())
            units[f"model.layers.{number}.{part}"] = options.frees_weights and is_saved
    for path, frees in units.items():
        if own := [weight for name, weight in sharded.items() if name.startswith(f"{path}.")]:
            gatherer.apply(_cell(decoder, path), own, frees=frees)
    for path in recomputed:
        _cell(decoder, path).recompute()
    return decoder.set_train(), shards


def _cell(decoder: Decoder, path: str) -> nn.Cell:
    return functools.reduce(getattr, path.split("."), decoder)


def _fill(
    decoder: Decoder, config: Config, world: World, weights: Weights
) -> tuple[list[WeightShard], dict[str, Sharded]]:
    shards, sharded = [], {}
    for name, shape in weight_shapes(config.model).items():
        path, _, attribute = name.rpartition(".")
        region, axis = list(whole(shape)), split_axis(name)
        if axis is not None:
            region[axis] = world.tensor.own(shape[axis])
        rows, ranks = shape_of(tuple(region))[0], world.shard.size
        # Vectors stay whole, and so does a matrix that would leave a rank empty. All ranks must agree on that.
        cuts = {rows} if axis != 0 else {-(-shape[0] // world.tensor.size), _last_part(shape[0], world.tensor.size)}
        is_sharded = ranks > 1 and len(shape) > 1 and all(_last_part(cut, ranks) > 0 for cut in cuts)
        if is_sharded:
            sharded[name] = Sharded(_cell(decoder, path), attribute, shape_of(tuple(region)))
            own = world.shard.own(rows)
            region[0] = slice(region[0].start + own.start, region[0].start + own.stop)
        parameter = Parameter(Tensor(weights.read(name, tuple(region))), name)
        setattr(_cell(decoder, path), attribute, parameter)
        replicas = world.replicas(is_split=axis is not None, is_sharded=is_sharded)
        shards.append(WeightShard(name, parameter, tuple(region), replicas))
    decoder.tie_weights()
    if config.model.tie_word_embeddings and EMBEDDING in sharded:
        sharded[HEAD] = Sharded(decoder.lm_head, "weight", sharded[EMBEDDING].shape)
    return shards, sharded


def _last_part(length: int, ranks: int) -> int:
    return length - -(-length // ranks) * (ranks - 1)


def _share_balance(mixture: MixtureOfExperts, config: Config, world: World) -> None:
    """Where ranks share a sequence, each one's part of the balancing loss needs the counts of all."""
    splits_tokens = config.parallelism.sequence_parallel
    mixture.balance.scale /= world.layout.global_batch * (1 if splits_tokens else world.layout.tp)

    def add_up(cell: nn.Cell, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        counts = world.context.add_up(inputs[-1])
        return *inputs[:-1], world.tensor.add_up(counts) if splits_tokens else counts

    if world.layout.cp * world.layout.tp > 1:
        mixture.balance.register_forward_pre_hook(add_up)
