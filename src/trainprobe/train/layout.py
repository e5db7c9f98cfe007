"""The parallel degrees of a job, derived from its settings and its number of workers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.numerics.degrees import Degrees, arithmetic, nearest_layouts, spell
from trainprobe.train.config.dataset import KEY
from trainprobe.train.config.schema import Config, layers_in
from trainprobe.train.config.section import SettingError, SettingErrors, refuse_all

_KEYS = {
    "dp_replicate": "parallelism.data_parallel_replicate",
    "dp_shard": "parallelism.data_parallel_shard",
    "cp": "parallelism.context_parallel",
    "tp": "parallelism.tensor_parallel",
    "pp": "parallelism.pipeline_parallel",
}


@dataclass(frozen=True)
class Layout:
    """Ranks run through tp fastest, then cp, dp_shard, dp_replicate and pp."""

    dp_replicate: int
    dp_shard: int
    cp: int
    tp: int
    pp: int
    ep: int
    has_experts: bool
    shards_weights: bool
    local_batch: int
    micro_batches: int = 1
    stages: tuple[range, ...] = ()  # the layers of each; stage i lives on pipeline rank i % pp

    @property
    def degrees(self) -> Degrees:
        return {name: getattr(self, name) for name in _KEYS}

    @property
    def world(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def global_batch(self) -> int:
        return self.dp * self.local_batch * self.micro_batches

    @property
    def shards(self) -> int:
        """Context-parallel ranks hold the same weights, so they shard them too."""
        return self.dp_shard * self.cp if self.shards_weights else 1

    @property
    def expert_shards(self) -> int:
        """Experts are spread over ep ranks, and then sharded over the rest of dp_shard * cp * tp."""
        ranks = self.shards * self.tp
        return ranks // math.gcd(ranks, self.ep) if self.shards_weights else 1

    @property
    def uses_fsdp(self) -> bool:
        """Whether any weight's gradient comes from several ranks' tokens."""
        return self.dp * self.cp > 1 or (self.has_experts and self.tp > self.ep)

    def stages_of(self, pipeline_rank: int) -> tuple[range, ...]:
        return self.stages[pipeline_rank :: self.pp]

    def data_rank(self, rank: int) -> int:
        return rank // (self.cp * self.tp) % self.dp

    def pipeline_rank(self, rank: int) -> int:
        return rank // (self.world // self.pp)


def derive_layout(config: Config, world: int) -> Layout:
    asked = {name: getattr(config.parallelism, key.partition(".")[2]) for name, key in _KEYS.items()}
    given = {name: degree for name, degree in asked.items() if degree > 0}
    if (degrees := _completed(given, world)) is not None:
        return _checked(config, degrees)

    def works(candidate: Degrees) -> bool:
        with contextlib.suppress(SettingError, SettingErrors):
            return (complete := _completed(candidate, world)) is not None and bool(_checked(config, complete))
        return False

    fitting = [spell(_completed(other, world) or {}) for other in nearest_layouts(given, world, works)]
    remedies = [f"use {' or '.join(fitting)}"] if fitting else []
    remedies.append(f"start {'' if len(given) == len(asked) else 'a multiple of '}{math.prod(given.values())} workers")
    raise SettingError(
        "parallelism",
        f"does not fit world_size {world}: {arithmetic(given)}, and {' * '.join(_KEYS)} must equal world_size "
        f"(expert parallelism is not part of it); {', or '.join(remedies)}",
    )


def shape_between_stages(config: Config, layout: Layout) -> tuple[int, int, int]:
    """Of the hidden states that a rank hands on for a micro-batch."""
    sharers = layout.cp * (layout.tp if config.parallelism.sequence_parallel else 1)
    return layout.local_batch, config.source.seq_length // sharers, config.model.hidden_size


def _completed(given: Degrees, world: int) -> Degrees | None:
    """What is left goes to dp_shard, or else to dp_replicate."""
    left, remainder = divmod(world, math.prod(given.values()))
    free = next((name for name in ("dp_shard", "dp_replicate") if name not in given), None)
    if remainder or (free is None and left != 1):
        return None
    return {name: given.get(name, left if name == free else 1) for name in _KEYS}


def _checked(config: Config, degrees: Degrees) -> Layout:
    parallelism = config.parallelism
    layout = Layout(
        **degrees,
        ep=parallelism.expert_parallel,
        has_experts=bool(config.model.expert_layers),
        shards_weights=parallelism.data_parallel_shard_strategy != "no_shard",
        local_batch=config.training.local_batch_size,
        stages=_stages(config, degrees["pp"]),
    )
    at_once = layout.dp * layout.local_batch
    layout = dataclasses.replace(layout, micro_batches=(config.training.global_batch_size or at_once) // at_once)
    refuse_all([*_problems_of_splitting(config, layout), *_problems_of_batching(config, layout)])
    return layout


def _divisors(*numbers: int) -> str:
    common = math.gcd(*numbers)
    return ", ".join(str(divisor) for divisor in range(1, min(common, 1024) + 1) if common % divisor == 0)


def _problems_of_splitting(config: Config, layout: Layout) -> Iterator[SettingError]:
    model, parallelism = config.model, config.parallelism
    split = {
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.key_value_heads,
        "intermediate_size": model.intermediate_size,
    }
    heads, vocabulary = model.num_attention_heads // layout.tp, model.vocab_size
    if name := next((name for name, size in split.items() if size % layout.tp), None):
        remedy = f"choose from {_divisors(*split.values())}"
        yield SettingError(_KEYS["tp"], f"{layout.tp} does not divide `model.{name}` {split[name]}; {remedy}")
    elif config.framework == "mindspore" and -(-vocabulary // layout.tp) * (layout.tp - 1) >= vocabulary:
        problem = f"{layout.tp} would leave a rank with none of the vocabulary's {vocabulary} tokens"
        yield SettingError(_KEYS["tp"], f"{problem}; lower it")
    elif parallelism.context_parallel_method == "ulysses" and heads % layout.cp:
        problem = f"{layout.cp} does not divide the {heads} heads of a rank, which ulysses splits"
        yield SettingError(_KEYS["cp"], f"{problem}; choose from {_divisors(heads)}, or use the method colossal")
    splitters = {"cp": layout.cp} | ({"tp": layout.tp} if parallelism.sequence_parallel or model.num_experts else {})
    if config.source.seq_length % math.prod(splitters.values()):
        problem = f"{config.source.seq_length} is split over {arithmetic(splitters)} ranks"
        key = "model.seq_length" if config.train_dataset.dataloader.reads_records else f"{KEY}.seq_length"
        yield SettingError(key, f"{problem}; make it a multiple of that")
    ranks = layout.world // layout.pp
    if layout.ep > 1 and not layout.has_experts:
        yield SettingError("parallelism.expert_parallel", "needs a model with experts; set it to 1")
    elif model.num_experts % layout.ep or ranks % layout.ep:
        problem = f"{layout.ep} must divide the {model.num_experts} experts and dp * cp * tp = {ranks}"
        yield SettingError(
            "parallelism.expert_parallel", f"{problem}; choose from {_divisors(model.num_experts, ranks)}"
        )


def _problems_of_batching(config: Config, layout: Layout) -> Iterator[SettingError]:
    at_once = layout.dp * layout.local_batch
    asked = config.training.global_batch_size or at_once
    count = layout.micro_batches
    if asked % at_once:
        factors = {
            "dp_replicate": layout.dp_replicate,
            "dp_shard": layout.dp_shard,
            "local_batch_size": layout.local_batch,
        }
        nearest = " or ".join(str(multiple * at_once) for multiple in (count, count + 1) if multiple)
        yield SettingError(
            "training.global_batch_size", f"{asked} is not a multiple of {arithmetic(factors)}; use {nearest}"
        )
        return
    if config.parallelism.pipeline_parallel_microbatch_size not in (1, count):
        problem = f"is derived from the batch sizes, which give {count} micro-batches"
        yield SettingError("parallelism.pipeline_parallel_microbatch_size", f"{problem}; remove it")
    if len(layout.stages) > layout.pp and count % max(1, count // layout.pp):
        problem = f"{asked} gives {count} micro-batches, which the interleaved schedule cannot split into equal groups"
        yield SettingError("training.global_batch_size", f"{problem}; use a multiple of {at_once * layout.pp}")


def _stages(config: Config, pp: int) -> tuple[range, ...]:
    layers, parallelism = config.model.num_hidden_layers, config.parallelism
    chunks = parallelism.pipeline_parallel_interleave_num if pp > 1 else 1
    count, listed = pp * chunks, parallelism.pipeline_parallel_layers_per_stage
    if count > layers:
        raise SettingError(
            _KEYS["pp"], f"makes {count} stages, but the model has only {layers} layers; use fewer stages"
        )
    if listed is None or pp == 1:
        # Where they cannot be equal, the last stage gets fewer: it has the output layer too.
        return tuple(itertools.starmap(range, itertools.pairwise(-(-layers * n // count) for n in range(count + 1))))
    key = "parallelism.pipeline_parallel_layers_per_stage"
    by_rank = [
        [layers_in([part], layers, key) for part in ([text] if chunks == 1 else text.split(","))] for text in listed
    ]
    stages = [stage for chunk in zip(*by_rank, strict=False) for stage in chunk]
    is_shaped = [len(parts) for parts in by_rank] == [chunks] * pp
    if not is_shaped or [layer for stage in stages for layer in stage] != list(range(layers)):
        problem = (
            f"must give each of the {pp} ranks {chunks} range{'s' * (chunks > 1)}, covering 0-{layers - 1} in order"
        )
        raise SettingError(key, f"{problem}; correct it, or write auto")
    return tuple(range(stage[0], stage[-1] + 1) for stage in stages)
