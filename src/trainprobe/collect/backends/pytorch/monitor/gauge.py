"""The monitor's arithmetic on PyTorch tensors, done where each lives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch.fingerprints.arrays import extremes, to_numpy
from trainprobe.collect.backends.pytorch.internals import foreach_norm, sparse_values
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name, local, readable
from trainprobe.collect.monitor.readings import stride_of
from trainprobe.store.run.metrics import Values

_CHUNK = 1 << 23  # bounds the copy that a cast needs
_WIDE = (torch.float32, torch.float64)
_FUSES_NORMS = torch.__version__ >= (2, 4)  # earlier, _foreach_norm cannot widen, and float16 overflows


def own_part(tensor: Any) -> torch.Tensor | None:
    """What this rank holds of a tensor, if it has real values to read."""
    if not isinstance(tensor, torch.Tensor):
        return None
    tensor = local(tensor)
    if tensor.is_sparse:
        tensor = sparse_values(tensor)
    return tensor if readable(tensor) and tensor.numel() and not tensor.is_complex() else None


def floats(tensor: Any) -> torch.Tensor | None:
    part = own_part(tensor)
    return part if part is not None and part.is_floating_point() and part.element_size() > 1 else None


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of memory, so that a transposed tensor is not copied."""
    if tensor.dim() > 1 and not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _square_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """BLAS is several times quicker than the CPU's norm kernel."""
    flat = _flat(tensor)
    if flat.dtype in _WIDE:
        return torch.dot(flat, flat)
    return torch.stack([_square_on_host(piece.float()) for piece in flat.split(_CHUNK)]).sum()


class Gauge:
    def size(self, tensor: torch.Tensor) -> int:
        return tensor.numel()

    def dtype(self, tensor: torch.Tensor) -> str:
        return dtype_name(tensor.dtype)

    def squares(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pieces = []
        for (device, dtype), group in itertools.groupby(tensors, lambda tensor: (tensor.device, tensor.dtype)):
            if device.type == "cpu":
                pieces.append(torch.stack([_square_on_host(tensor) for tensor in group]))
            else:
                pieces.append(squares_on_device(list(group), torch.promote_types(dtype, torch.float32)))
        return pieces

    def extremes(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(extremes(_flat(tensor)))

    def samples(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        groups = itertools.groupby(tensors, lambda tensor: (tensor.device, tensor.dtype))
        return [torch.cat([t.reshape(-1)[:: stride_of(t.numel())] for t in group]) for _, group in groups]

    def fetch(self, pieces: Sequence[torch.Tensor]) -> list[Values]:
        places: dict[torch.device, list[int]] = {}
        for place, piece in enumerate(pieces):
            places.setdefault(piece.device, []).append(place)
        fetched: dict[int, Values] = {}
        for own in places.values():
            joined = to_numpy(torch.cat([pieces[place].reshape(-1).float() for place in own]).cpu()).astype(np.float64)
            ends = list(itertools.accumulate(pieces[place].numel() for place in own))
            fetched |= {place: joined[start:end] for place, start, end in zip(own, [0, *ends], ends, strict=False)}
        return [fetched[place] for place in range(len(pieces))]


def squares_on_device(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    if _FUSES_NORMS and devices.by_type(tensors[0].device.type).has_foreach_norm:
        return torch.stack(foreach_norm(tensors, 2, dtype=dtype)).square()
    return torch.stack([torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]).square()
