"""Megatron's tensor parallelism. Every rank ends with the whole loss, and counts its share of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from trainprobe.train.config.schema import Parallelism
from trainprobe.train.data.batches import IGNORED
from trainprobe.train.mindspore.decoder import MLP, Decoder
from trainprobe.train.mindspore.layers import Embedding, Linear, SummedLoss, cast
from trainprobe.train.mindspore.world import Group
from trainprobe.train.weights import EMBEDDING, HEAD

Combine = Callable[[Tensor], Tensor]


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
