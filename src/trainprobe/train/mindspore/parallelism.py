"""A rank's part of the model: built without memory, cut up by each kind of parallelism, and only then filled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from trainprobe.train.config.schema import Config, Parallelism
from trainprobe.train.data.batches import IGNORED
from trainprobe.train.mindspore.attention import CausalMask, DotProductAttention, LatentAttention, visible
from trainprobe.train.mindspore.collectives import Group, padded
from trainprobe.train.mindspore.decoder import Decoder
from trainprobe.train.mindspore.experts import Experts, MixtureOfExperts
from trainprobe.train.mindspore.layers import MLP, Embedding, Linear, SummedLoss, cast
from trainprobe.train.mindspore.shards import Gatherer, Sharded, WeightShard, cell_at, fill
from trainprobe.train.mindspore.world import World
from trainprobe.train.weights import Weights, is_expert, weight_shapes

Combine = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Stage:
    decoder: Decoder
    shards: list[WeightShard]
    gatherers: list[Gatherer]


def build_stage(config: Config, layers: range, world: World, weights: Weights) -> Stage:
    layout, options, decoder = world.layout, config.parallelism, Decoder(config.model, layers)
    if layout.tp > 1:
        apply_tensor_parallel(decoder, world.tensor, options)
    if layout.cp > 1:
        apply_context_parallel(decoder, world.context, options.context_parallel_method, config.source.seq_length)
    for layer in decoder.model.layers.values():
        if isinstance(layer.mlp, MixtureOfExperts):
            _share_balance(layer.mlp, config, world)
            if layout.ep > 1:
                layer.mlp.experts = _SpreadExperts(config, world.expert)
    shards, sharded = fill(decoder, weight_shapes(config.model), world, weights)
    recomputed = {
        f"model.layers.{number}": config.recomputed.get(int(number), set()) for number in decoder.model.layers
    }
    gatherers = apply_data_parallel(decoder, sharded, recomputed, world, options)
    for layer, parts in recomputed.items():
        for part in sorted(parts):
            # The reentrant form keeps its inputs on a stack, so a pipeline would rerun it on another micro-batch's.
            cell_at(decoder, f"{layer}.{part}".rstrip(".")).recompute(use_reentrant=False, early_stop=False)
    return Stage(decoder.set_train(), shards, gatherers)


def apply_data_parallel(
    decoder: Decoder, sharded: dict[str, Sharded], recomputed: dict[str, set[str]], world: World, options: Parallelism
) -> list[Gatherer]:
    dense, sparse = Gatherer(world.shard), Gatherer(world.expert_shard)
    spread = {name for name in sharded if is_expert(name) and world.layout.ep > 1}

    def apply(gatherer: Gatherer, path: str, frees: bool) -> None:
        inside = (name for name in sharded if name.startswith(f"{path}.") and (name in spread) == (gatherer is sparse))
        if own := [sharded[name] for name in inside]:
            gatherer.apply(cell_at(decoder, path), own, frees=frees)

    # As with PyTorch, the embedding and the output layer are freed only on request.
    for path in ("model.embed_tokens", "lm_head"):
        apply(dense, path, options.reshard_after_forward_policy == "always")
    for layer, parts in recomputed.items():
        for part in ("self_attn", "mlp", "eh_proj"):
            apply(dense, f"{layer}.{part}", options.frees_weights and not {"", part} & parts)
        apply(sparse, f"{layer}.mlp.experts", False)
    return [dense, sparse]


def _share_balance(mixture: MixtureOfExperts, config: Config, world: World) -> None:
    """Where ranks share a sequence, each one's part of the balancing loss needs the counts of all."""
    splits_tokens = config.parallelism.sequence_parallel
    mixture.balance.scale /= world.layout.global_batch * (1 if splits_tokens else world.layout.tp)

    def add_up(cell: nn.Cell, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        counts = world.context.add_up(inputs[-1])
        return *inputs[:-1], world.tensor.add_up(counts) if splits_tokens else counts

    if world.layout.cp * world.layout.tp > 1:
        mixture.balance.register_forward_pre_hook(add_up)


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

    def construct(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        if self._gathers:
            return super().construct(self._group.gather(logits, 2, self._vocabulary), labels, weights)
        logits = cast(logits, ms.float32)
        columns, inside = _within(labels, self._group.own(self._vocabulary))
        right = ops.gather_elements(logits, 2, columns.expand_dims(-1)) * inside.expand_dims(-1)
        parts = self._group.gather(ops.stack([_log_sum_exp(logits), right]), 3)
        losses = _log_sum_exp(parts[0]).squeeze(-1) - parts[1].sum(-1)
        return (losses * ((labels != IGNORED).astype(ms.float32) if weights is None else weights)).sum()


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
    if model.embed_tokens is not None:
        model.embed_tokens = _SplitEmbedding(model.embed_tokens, group.own(vocabulary), combine)
    decoder.loss = _SplitLoss(group, vocabulary, not options.enable_loss_parallel)
    split = [] if decoder.lm_head is None else [decoder.lm_head]
    for layer in model.layers.values():
        attention = layer.self_attn
        attention.o_proj = _RowLinear(attention.o_proj, combine)
        if isinstance(attention, LatentAttention):  # ranks gather the latent vectors, which are narrower
            split += [attention.q_b_proj if model.settings.q_lora_rank else attention.q_proj, attention.kv_b_proj]
            if options.sequence_parallel:
                attention.for_all_heads = functools.partial(group.gather, axis=1)  # type: ignore[method-assign]
        else:
            split.append(attention)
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
    """colossal: a rank's own queries meet all the keys up to theirs."""

    def __init__(self, scale: float, group: Group) -> None:
        super().__init__(scale)
        self._group = group

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        pairs = ops.narrow(self._group.gather(mint.cat([keys, values], -1), 1), 1, 0, mask.shape[-1])
        keys, values = ops.split(pairs, [keys.shape[-1], values.shape[-1]], -1)
        return super().construct(queries, keys, values, mask)


class _ExchangedAttention(DotProductAttention):
    """ulysses: ranks trade their stretch of all heads for the whole sequence of some."""

    def __init__(self, scale: float, group: Group) -> None:
        super().__init__(scale)
        self._group = group

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if keys.shape[2] % self._group.size:
            keys, values = (ops.repeat_interleave(x, queries.shape[2] // x.shape[2], 2) for x in (keys, values))
        queries, keys, values = (self._exchange(x, split=2, join=1) for x in (queries, keys, values))
        return self._exchange(super().construct(queries, keys, values, mask), split=1, join=2)

    def _exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        ranks = self._group.size
        parts = self._group.exchange(
            ops.stack(ops.split(x, x.shape[split] // ranks, split)), np.ones((ranks, ranks), int)
        )
        return ops.cat(ops.unstack(parts), join)


def apply_context_parallel(decoder: Decoder, group: Group, method: str, length: int) -> None:
    """Each rank holds one stretch of the sequence. Only attention needs the others."""
    gathers = method == "colossal"
    decoder.model.mask = _StretchMask(range(length)[group.own(length)] if gathers else range(length))
    for layer in decoder.model.layers.values():
        attention = layer.self_attn
        attention.attend = (_GatheredAttention if gathers else _ExchangedAttention)(attention.attend.scale, group)


class _SpreadExperts(Experts):
    """Each rank holds some of the experts. Tokens travel to theirs, and back."""

    def __init__(self, config: Config, group: Group) -> None:
        super().__init__(config.model)
        self._group = group

    def construct(self, rows: Tensor, counts: Tensor) -> Tensor:
        group = self._group
        # [sender, receiver, the receiver's expert]
        table = group.stacked(counts.astype(ms.float32)).asnumpy().astype(np.int64).reshape(group.size, group.size, -1)
        # A row of zeros goes to each rank, since no kernel and no backward pass would run on a rank with no rows.
        starts = np.cumsum([0, *table[group.place].sum(1)[:-1]])
        with_zeros = np.insert(np.arange(len(rows)), starts, len(rows))
        table[:, :, 0] += 1
        arriving = table[:, group.place]
        order = np.tile(np.arange(arriving.shape[1]), group.size).repeat(arriving.ravel()).argsort(kind="stable")

        sent = ops.gather(padded(rows, 0, 0, len(rows) + 1), Tensor(with_zeros), 0)
        results = self.run(ops.gather(group.exchange(sent, table.sum(2)), Tensor(order), 0), arriving.sum(0))
        returned = group.exchange(ops.gather(results, Tensor(order.argsort()), 0), table.sum(2).T)
        return ops.gather(returned, Tensor(np.flatnonzero(with_zeros < len(rows))), 0)
