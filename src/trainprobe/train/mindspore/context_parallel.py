"""Each rank holds one stretch of the sequence. Its queries meet all the keys up to theirs."""

from __future__ import annotations

from mindspore import Tensor, ops

from trainprobe.train.mindspore.decoder import CausalMask, Decoder, DotProductAttention, visible
from trainprobe.train.mindspore.world import Group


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
    decoder.model.mask = _StretchMask(range(length)[group.own(length)])
    for layer in decoder.model.layers:
        layer.self_attn.attend = _GatheredAttention(group)
