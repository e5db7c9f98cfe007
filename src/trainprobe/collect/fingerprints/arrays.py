"""What the portable path asks of a framework, beyond the operators and methods that their tensors have in common."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint

Tensor = Any
_TRIED: dict[tuple[Hashable, Hashable], bool] = {}
_FLOAT32_BITS, _TF32_BITS = 24, 11
_SIDE = 128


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
        """Along the last axis, in the weights' dtype."""

    def tried(self, key: Hashable, trial: Callable[[], tuple[Tensor, NDArray[Any]]]) -> bool:
        """Whether the device gives the result that `trial` returns beside it. It is asked once in a process."""
        if (self.device, key) not in _TRIED:
            try:
                result, expected = trial()
                found = self.download(result)
                self.wait()
                _TRIED[self.device, key] = np.array_equal(found(), expected)
            except (RuntimeError, TypeError):  # it lacks a kernel
                _TRIED[self.device, key] = False
        return _TRIED[self.device, key]

    def kept_bits(self) -> int:
        """How many significant bits of a float32 operand reach a matrix product: all, TF32's, or none for sure.

        A device may round with no setting that says so.
        """
        setting = self.reduced_precision()
        for bits in {None: (_FLOAT32_BITS, _TF32_BITS), "tf32": (_TF32_BITS,)}.get(setting, ()):
            if self.tried((setting, bits), functools.partial(self._product_of, bits)):
                return bits
        return 0

    def _product_of(self, bits: int) -> tuple[Tensor, NDArray[Any]]:
        values = np.full((_SIDE, _SIDE), (2**bits - 1) * 2.0**20, np.float32)  # past float16's range
        return self.upload(values) @ self.upload(np.eye(_SIDE, dtype=np.float32)), values

    def wraps_around(self, dtype: str) -> bool:
        """Whether its products and sums of int32 or int64 drop the carry. They may saturate, or pass through floats."""

        def trial() -> tuple[Tensor, NDArray[Any]]:
            weights = fingerprint.integer_weights(fingerprint.ROWS, 0, _SIDE).view(dtype)
            on_device, words = self.upload(weights), weights.view(np.int16).reshape(-1, len(weights))
            found = self.weighted_sums(self.viewed(on_device, "int16").reshape(words.shape), on_device)
            return found, words.astype(dtype) @ weights

        return self.tried(dtype, trial)
