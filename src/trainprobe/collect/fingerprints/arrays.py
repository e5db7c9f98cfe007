"""What the portable path asks of a framework, beyond the operators and methods that their tensors have in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint

Tensor = Any
_KEPT_BITS: dict[tuple[Hashable, str | None], int] = {}
_WRAPS: dict[Hashable, bool] = {}
_FLOAT32_BITS, _TF32_BITS = 24, 11
_PROBE_SIDE = 128


class Arrays(abc.ABC):
    """A framework's arithmetic on one stream of one device. Only `wait` and a device's first trials wait."""

    device: Hashable

    @abc.abstractmethod
    def upload(self, values: NDArray[Any]) -> Tensor: ...

    @abc.abstractmethod
    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """The function gives the values, after `wait`."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @abc.abstractmethod
    def reduced_precision(self) -> str | None:
        """The narrower type in which the job's settings let the device multiply float32."""

    @abc.abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abc.abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    @abc.abstractmethod
    def copy(self, tensor: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def zeroed(self, tensor: Tensor, where: Tensor) -> Tensor:
        """A copy in float32."""

    @abc.abstractmethod
    def select(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def stack(self, tensors: Sequence[Tensor]) -> Tensor: ...

    @abc.abstractmethod
    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Along the last axis."""

    @abc.abstractmethod
    def pad(self, tensor: Tensor, count: int) -> Tensor:
        """With zeros, at the end of the last axis."""

    @abc.abstractmethod
    def count(self, masks: Tensor) -> Tensor:
        """For each matrix of a stack, in float32."""

    @abc.abstractmethod
    def absmax(self, matrices: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def row_squares(self, matrices: Tensor) -> Tensor:
        """It may overwrite them."""

    @abc.abstractmethod
    def arange(self, start: int, stop: int) -> Tensor: ...

    @abc.abstractmethod
    def shift_right(self, words: Tensor, bits: int) -> Tensor: ...

    @abc.abstractmethod
    def viewed(self, tensor: Tensor, dtype: str) -> Tensor:
        """Each row's bits, as numbers of a type that is no wider."""

    @abc.abstractmethod
    def weighted_sums(self, words: Tensor, weights: Tensor) -> Tensor:
        """Along the last axis, in int32."""

    def kept_bits(self) -> int:
        """How many significant bits of a float32 operand reach a matrix product: all, TF32's, or none for sure.

        A device may round with no setting that says so, so it is tried too, once for each setting.
        """
        setting = self.reduced_precision()
        if (key := (self.device, setting)) not in _KEPT_BITS:
            claimed = {None: (_FLOAT32_BITS, _TF32_BITS), "tf32": (_TF32_BITS,)}.get(setting, ())
            _KEPT_BITS[key] = next(filter(self._keeps, claimed), 0)
        return _KEPT_BITS[key]

    def wraps_around(self) -> bool:
        """Whether its int32 arithmetic is that modulo 2^32. It may saturate, or pass through floats."""
        if self.device not in _WRAPS:
            weights = fingerprint.word_weights(fingerprint.ROWS, 0, _PROBE_SIDE)
            words = weights.view(np.int16).reshape(2, -1)
            try:
                on_device = self.upload(weights)
                found = self.weighted_sums(self.viewed(on_device, "int16").reshape(2, -1), on_device)
                sums = self.download(found)
                self.wait()
                _WRAPS[self.device] = np.array_equal(sums(), words.astype(np.int32) @ weights)
            except (RuntimeError, TypeError):  # it lacks a kernel
                _WRAPS[self.device] = False
        return _WRAPS[self.device]

    def _keeps(self, bits: int) -> bool:
        values = np.full((_PROBE_SIDE, _PROBE_SIDE), (2**bits - 1) * 2.0**20, np.float32)  # past float16's range
        product = self.download(self.upload(values) @ self.upload(np.eye(_PROBE_SIDE, dtype=np.float32)))
        self.wait()
        return np.array_equal(product(), values)
