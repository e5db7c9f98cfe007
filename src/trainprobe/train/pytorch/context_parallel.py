"""Each rank holds one stretch of the sequence. Only attention needs the others.

PyTorch's own context parallelism has kernels for CUDA alone, so this is built on its collectives.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from trainprobe.train.pytorch.decoder import CausalMask, Decoder, DotProductAttention, visible
from trainprobe.train.pytorch.exchange import exchange


class _StretchMask(CausalMask):
    def __init__(self, queries: range) -> None:
        super().__init__()
        self._queries = queries

    def forward(self, positions: Tensor, documents: Tensor | None) -> Tensor | None:
        return visible(self._queries, documents, positions.device)


class _GatheredAttention(DotProductAttention):
    """colossal: a rank's own queries meet all the keys up to theirs."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        pairs = DTensor.from_local(torch.stack([keys, values]), self._mesh, [Shard(2)])
        seen = queries.shape[1] * (self._mesh.get_local_rank() + 1)
        keys, values = pairs.full_tensor(grad_placements=[Partial()])[:, :, :seen].unbind()
        return super().forward(queries, keys, values, mask)


class _ExchangedAttention(DotProductAttention):
    """ulysses: ranks trade their stretch of all heads for the whole sequence of some."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if keys.shape[2] % self._mesh.size():
            keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
        queries, keys, values = (self._exchange(x, split=2, join=1) for x in (queries, keys, values))
        return self._exchange(super().forward(queries, keys, values, mask), split=1, join=2)

    def _exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        one_each = [1] * self._mesh.size()
        parts = exchange(torch.stack(x.chunk(len(one_each), split)), one_each, one_each, self._mesh)
        return torch.cat(parts.unbind(), join)


def stretch_of(length: int, ranks: int, rank: int) -> slice:
    return slice(length // ranks * rank, length // ranks * (rank + 1))


def apply_context_parallel(decoder: Decoder, mesh: DeviceMesh, method: str, length: int) -> None:
    gathers = method == "colossal"
    own = stretch_of(length, mesh.size(), mesh.get_local_rank())
    decoder.model.mask = _StretchMask(range(length)[own] if gathers else range(length))
    for layer in decoder.model.layers.values():
        layer.self_attn.attend = _GatheredAttention(mesh) if gathers else _ExchangedAttention(mesh)
