"""A rank's part of the model: built without memory, cut up by each kind of parallelism, and only then filled."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, mint, nn, ops

from trainprobe.store.checkpoint import Region, shape_of, whole
from trainprobe.train.config.schema import Config, Parallelism
from trainprobe.train.data.batches import IGNORED
from trainprobe.train.mindspore.decoder import (
    MLP,
    CausalMask,
    Decoder,
    DotProductAttention,
    Embedding,
    Linear,
    MixtureOfExperts,
    SummedLoss,
    cast,
    visible,
)
from trainprobe.train.mindspore.world import Group, World, in_place
from trainprobe.train.weights import EMBEDDING, HEAD, Weights, weight_shapes

Combine = Callable[[Tensor], Tensor]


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


def split_axis(name: str) -> int | None:
    """Experts are never cut."""
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return 1
    by_output = name.rpartition(".")[0].endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"))
    return 0 if by_output or name in (EMBEDDING, HEAD) else None


def _within(ids: Tensor, own: slice) -> tuple[Tensor, Tensor]:
    """Their places in this rank's part of the vocabulary, and 1 for those that lie in it."""
    inside = mint.logical_and(ids >= own.start, ids < own.stop)
    return (ids - own.start) * inside.astype(ids.dtype), inside.astype(ms.float32)


class _SplitEmbedding(nn.Cell):
    def __init__(self, whole: Embedding, own: slice, combine: Combine) -> None:
        super().__init__()
        self.weight, self._own, self._combine = whole.weight, own, combine

    def construct(self, x: Tensor) -> Tensor:
        rows, inside = _within(x, self._own)
        return self._combine(ops.gather(self.weight, rows, 0) * inside.expand_dims(-1))


class _RowLinear(nn.Cell):
    def __init__(self, whole: Linear, combine: Combine) -> None:
        super().__init__()
        self.weight, self.bias, self._combine = whole.weight, whole.bias, combine

    def construct(self, x: Tensor) -> Tensor:
        y = self._combine(mint.nn.functional.linear(x, cast(self.weight, x.dtype)))
        return y if self.bias is None else y + cast(self.bias, x.dtype)


class _SplitLoss(SummedLoss):
    """Each rank has the logits of its part of the vocabulary."""

    def __init__(self, group: Group, vocabulary: int, gathers: bool) -> None:
        super().__init__()
        self._group, self._vocabulary, self._gathers = group, vocabulary, gathers

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._gathers:
            return super().construct(self._group.gather(logits, 2, self._vocabulary), labels)
        logits = cast(logits, ms.float32)
        columns, inside = _within(labels, self._group.own(self._vocabulary))
        right = ops.gather_elements(logits, 2, columns.expand_dims(-1)) * inside.expand_dims(-1)
        parts = self._group.gather(ops.stack([_log_sum_exp(logits), right]), 3)
        losses = _log_sum_exp(parts[0]).squeeze(-1) - parts[1].sum(-1)
        return (losses * (labels != IGNORED).astype(ms.float32)).sum()


def _log_sum_exp(x: Tensor) -> Tensor:
    largest = ops.stop_gradient(ops.amax(x, -1, True))
    return mint.log(mint.exp(x - largest).sum(-1, keepdims=True)) + largest


def apply_tensor_parallel(decoder: Decoder, group: Group, options: Parallelism) -> None:
    """Megatron's tensor parallelism. Every rank ends with the whole loss, and counts its share of it."""

    def combine(x: Tensor) -> Tensor:
        return group.scatter_sum(x, 1) if options.sequence_parallel else group.add_up(x)

    def gather_sequence(cell: nn.Cell, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.gather(inputs[0], 1), *inputs[1:]

    model, vocabulary = decoder.model, decoder.model.settings.vocab_size
    model.embed_tokens = _SplitEmbedding(model.embed_tokens, group.own(vocabulary), combine)
    decoder.loss = _SplitLoss(group, vocabulary, not options.enable_loss_parallel)
    split = [decoder.lm_head]
    for layer in model.layers:
        layer.self_attn.o_proj = _RowLinear(layer.self_attn.o_proj, combine)
        split.append(layer.self_attn)
        if isinstance(layer.mlp, MLP):
            layer.mlp.down_proj = _RowLinear(layer.mlp.down_proj, combine)
            split.append(layer.mlp)
    for cell in split if options.sequence_parallel else ():
        cell.register_forward_pre_hook(gather_sequence)


class _StretchMask(CausalMask):
    def __init__(self, queries: range) -> None:
        super().__init__()
        self._queries = queries

    def construct(self, positions: Tensor, documents: Tensor | None) -> Tensor:
        return visible(self._queries, documents)


class _GatheredAttention(DotProductAttention):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        pairs = self._group.gather(ops.stack([keys, values]), 2)
        keys, values = ops.unstack(ops.narrow(pairs, 2, 0, mask.shape[-1]))
        return super().construct(queries, keys, values, mask)


def apply_context_parallel(decoder: Decoder, group: Group, length: int) -> None:
    """Each rank holds one stretch of the sequence. Its queries meet all the keys up to theirs."""
    decoder.model.mask = _StretchMask(range(length)[group.own(length)])
    for layer in decoder.model.layers:
        layer.self_attn.attend = _GatheredAttention(group)


@dataclass(frozen=True)
class Sharded:
    """A weight of which this rank holds some rows."""

    owner: nn.Cell
    attribute: str
    shape: tuple[int, ...]  # once it is gathered


class Gatherer:
    """FSDP: a cell's weights are whole only while it works. The gradient of that gather is the reduce-scatter."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._latest: tuple[object, list[Tensor]] = (None, [])  # gathered again for the backward pass of one call

    def apply(self, cell: nn.Cell, weights: list[Sharded], *, frees: bool) -> None:
        """With `frees`, autograd does not keep the whole weights: the backward pass gathers them again."""
        construct = cell.construct

        def with_whole_weights(cell: nn.Cell, *inputs: Any) -> Any:
            shards = [getattr(weight.owner, weight.attribute) for weight in weights]
            wholes = self._gather(weights, shards)
            for weight, gathered in zip(weights, wholes, strict=True):
                vars(weight.owner)[weight.attribute] = gathered  # it hides the parameter
            try:
                with self._not_saving(weights, shards, wholes) if frees else contextlib.nullcontext():
                    return construct(*inputs)
            finally:
                for weight in weights:
                    del vars(weight.owner)[weight.attribute]

        cell.construct = types.MethodType(with_whole_weights, cell)  # recomputation takes only a method

    def forget(self) -> None:
        self._latest = (None, [])

    def _gather(self, weights: list[Sharded], shards: list[Tensor]) -> list[Tensor]:
        """In one collective."""
        placed = [
            in_place(shard, 0, self._group.own(weight.shape[0]), weight.shape[0]).reshape(-1)
            for weight, shard in zip(weights, shards, strict=True)
        ]
        flat = ops.split(self._group.add_up(mint.cat(placed)), [part.size for part in placed])
        # Each gets memory of its own, by which it is recognised: a kernel would copy a view, and save the copy.
        return [part.reshape(weight.shape) * 1.0 for weight, part in zip(weights, flat, strict=True)]

    def _not_saving(self, weights: list[Sharded], shards: list[Tensor], wholes: list[Tensor]) -> Any:
        call, numbers = object(), {(each.data_ptr(), each.shape): number for number, each in enumerate(wholes)}

        def pack(tensor: Tensor) -> Tensor | int:
            return numbers.get((tensor.data_ptr(), tensor.shape), tensor) if tensor.is_contiguous() else tensor

        def unpack(saved: Tensor | int) -> Tensor:
            if not isinstance(saved, int):
                return saved
            if self._latest[0] is not call:
                self.forget()
                self._latest = call, self._gather(weights, [ops.stop_gradient(shard) for shard in shards])
            return self._latest[1][saved]

        return ms.saved_tensors_hooks(pack, unpack)
