"""The monitor's arithmetic on MindSpore tensors, in operators that every device has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.values import dtype_name, is_readable
from trainprobe.collect.monitor.readings import stride_of
from trainprobe.store.run.metrics import Values


def has_values(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and is_readable(tensor) and tensor.size > 0


def has_floats(tensor: Any) -> bool:
    return has_values(tensor) and tensor.dtype in mindspore.dtype.float_type


def has_numbers(tensor: Any) -> bool:
    """A data set's column may hold text."""
    return has_values(tensor) and (has_floats(tensor) or "int" in dtype_name(tensor.dtype))


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == mindspore.float32 else ops.cast(tensor, mindspore.float32)


def _sample(tensor: Tensor) -> Tensor:
    """By gathering: a slice would be a view, and change with the tensor."""
    return _wide(ops.gather(tensor.reshape(-1), Tensor(np.arange(0, tensor.size, stride_of(tensor.size))), 0))


class Gauge:
    def size(self, tensor: Tensor) -> int:
        return int(tensor.size)

    def dtype(self, tensor: Tensor) -> str:
        return dtype_name(tensor.dtype)

    def squares(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """By rows first: one long sum in float32 loses digits."""
        squares = (ops.square(_wide(tensor)) for tensor in tensors)
        return [(square.sum(-1) if square.ndim > 1 else square).sum() for square in squares]

    def extremes(self, tensor: Tensor) -> list[Tensor]:
        return [ops.amin(_wide(tensor)), ops.amax(_wide(tensor))]

    def samples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_sample(tensor) for tensor in tensors]

    def fetch(self, pieces: Sequence[Tensor]) -> list[Values]:
        if not pieces:
            return []
        joined = ops.cat([_wide(piece).reshape(-1) for piece in pieces]).asnumpy().astype(np.float64)
        return np.split(joined, np.cumsum([piece.size for piece in pieces])[:-1])
