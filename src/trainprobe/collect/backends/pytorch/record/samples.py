"""The few numbers that are taken of a weight, its gradient and its optimizer state, where they lie."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints.arrays import extremes
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_autocast
from trainprobe.collect.backends.pytorch.record.tensor_registry import local
from trainprobe.numerics import fingerprint
from trainprobe.numerics.placement import Placement


def _positions(what: int | Placement) -> NDArray[np.int64]:
    return fingerprint.sample_indices(what) if isinstance(what, int) else what.samples()[0]


def _indices(what: int | Placement, shape: tuple[int, ...]) -> NDArray[np.int64]:
    return np.stack(np.unravel_index(_positions(what), shape))


def _not_held(placement: Placement) -> NDArray[np.bool_]:
    return ~placement.samples()[1]


class Samples:
    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints

    def _taken(self, data: torch.Tensor, what: int | Placement) -> torch.Tensor:
        """Not with `take`, which Ascend lacks for bfloat16."""
        stream = self._fingerprints.stream_of(data)
        if data.is_contiguous():
            return data.view(-1).index_select(0, stream.constant(_positions, what))
        return data[stream.constant(_indices, what, tuple(data.shape)).unbind()]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """64 fixed elements."""
        with undisturbed():
            data = local(tensor).detach()
            values = self._taken(data, data.numel())
            return values if values.dtype == torch.float64 else values.float()

    def placed(self, tensor: torch.Tensor, placement: Placement) -> torch.Tensor:
        """The whole's sampled elements, with zeros for those of other ranks."""
        with undisturbed():
            data = local(tensor).detach()
            not_held = self._fingerprints.stream_of(data).constant(_not_held, placement)
            return self._taken(data, placement).float().masked_fill_(not_held, 0)

    def placed_sketch(self, tensor: torch.Tensor, placement: Placement) -> torch.Tensor:
        """Added to those of the other shards, it is the whole's sketch."""
        if math.prod(placement.whole) <= fingerprint.SKETCH:
            return self.placed(tensor, placement)
        with undisturbed(), without_autocast():
            data = local(tensor).detach()
            return self._fingerprints.stream_of(data).portable.placed_sketch(data, placement)


def bounds(tensor: torch.Tensor) -> torch.Tensor:
    """The least and the greatest value. One NaN anywhere makes both NaN."""
    with undisturbed():
        data = local(tensor).detach()
        return torch.stack(extremes(data if data.element_size() > 1 else data.float())).float()
