"""PyTorch's arithmetic for the portable path, and its tensors as NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainprobe import devices
from trainprobe.collect.fingerprints.arrays import Arrays
from trainprobe.numerics import fingerprint


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Never for the job's own tensors: it forbids resizing their storage for good, which FSDP does."""
    try:
        return tensor.numpy()
    except RuntimeError:  # a PyTorch built for NumPy 1 beside NumPy 2
        return np.from_dlpack(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor)


def from_numpy(values: NDArray[Any]) -> Tensor:
    with torch.inference_mode(False):
        dtype = getattr(torch, values.dtype.name)
        return torch.frombuffer(bytearray(np.ascontiguousarray(values).data), dtype=dtype).reshape(values.shape)


def reduced_precision(device: str, family: str = "matmul") -> str | None:
    """The narrower type in which this device multiplies float32, if the job allows one."""
    return devices.by_type(device).reduced_precision(torch, family)


@functools.cache
def extreme_limit(dtype: torch.dtype) -> float:
    # An 8-bit float is scaled to fill its range, so its largest values are ordinary ones.
    masks_use_it = dtype.is_floating_point and torch.finfo(dtype).bits > 8
    return fingerprint.extreme_limit(torch.finfo(dtype).max if masks_use_it else math.inf)


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value. Ascend, and the CPU in early releases, may lack `aminmax` for 16 bits."""
    return (tensor.amin(), tensor.amax()) if tensor.element_size() == 2 else tuple(torch.aminmax(tensor))


@functools.cache
def stream_getter(device: torch.device) -> Callable[[], Hashable]:
    """Gives the current stream, or None for a device that has no streams."""
    module = None if device.type == "cpu" else getattr(torch, device.type)
    has_streams = hasattr(module, "current_stream") and hasattr(module, "stream")
    return functools.partial(module.current_stream, device) if module and has_streams else lambda: None


class TorchArrays(Arrays):
    device: torch.device

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self.device, self._stream = device, stream
        self._module: Any = None if device.type == "cpu" else getattr(torch, device.type)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return from_numpy(values).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        return functools.partial(to_numpy, tensor.to("cpu", non_blocking=True))

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        elif self._module is not None:
            self._module.synchronize()

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        return super().on_stream() if self._stream is None else self._module.stream(self._stream)

    def reduced_precision(self) -> str | None:
        return reduced_precision(self.device.type)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def zeroed(self, tensor: Tensor, where: Tensor) -> Tensor:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True).masked_fill_(where, 0)

    def select(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.where(condition, chosen, other)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(tensors, -1)

    def pad(self, tensor: Tensor, count: int) -> Tensor:
        return torch.constant_pad_nd(tensor, (0, count))

    def count(self, masks: Tensor) -> Tensor:
        return masks.sum((1, 2), dtype=torch.float32)

    def absmax(self, matrices: Tensor) -> Tensor:
        return matrices.abs().amax((1, 2))

    def row_squares(self, matrices: Tensor) -> Tensor:
        return matrices.square_().sum(-1)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def shift_right(self, words: Tensor, bits: int) -> Tensor:
        return words >> bits

    def viewed(self, tensor: Tensor, dtype: str) -> Tensor:
        return (tensor if tensor.stride(-1) == 1 else self.copy(tensor)).view(getattr(torch, dtype))

    def weighted_sums(self, words: Tensor, weights: Tensor) -> Tensor:
        terms = words * weights if words.dtype == weights.dtype else words.to(weights.dtype).mul_(weights)
        return terms.sum(-1, dtype=weights.dtype)
