"""MindSpore's arithmetic for the portable path of fingerprints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import Tensor, ops
from numpy.typing import NDArray

from trainprobe.collect.backends.mindspore import values
from trainprobe.collect.backends.mindspore.config.switches import reduced_precision
from trainprobe.collect.fingerprints.arrays import Arrays


class MindSporeArrays(Arrays):
    device = "mindspore"  # a process has one

    def upload(self, values: NDArray[Any]) -> Tensor:
        return Tensor(values)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """At once: the recorder waits for the device between its batches of calls anyway."""
        return tensor.asnumpy().copy

    def wait(self) -> None:
        pass

    def reduced_precision(self) -> str | None:
        return reduced_precision("matmul")

    def dtype(self, tensor: Tensor) -> str:
        return values.dtype_name(tensor.dtype)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if self.dtype(tensor) == dtype else ops.cast(tensor, getattr(mindspore, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return ops.deepcopy(tensor)

    def zeroed(self, tensor: Tensor, where: Tensor) -> Tensor:
        return ops.masked_fill(self.cast(tensor, "float32"), where, 0.0)

    def select(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return ops.select(condition, chosen, other)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(list(tensors))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.cat(list(tensors), -1)

    def pad(self, tensor: Tensor, count: int) -> Tensor:
        return self.join([tensor, ops.zeros((*tensor.shape[:-1], count), tensor.dtype)])

    def count(self, masks: Tensor) -> Tensor:
        return self.cast(masks, "float32").sum((1, 2))

    def absmax(self, matrices: Tensor) -> Tensor:
        return ops.amax(abs(matrices), (1, 2))

    def row_squares(self, matrices: Tensor) -> Tensor:
        return ops.square(matrices).sum(-1)

    def arange(self, start: int, stop: int) -> Tensor:
        return ops.arange(start, stop, dtype=mindspore.int64)

    def shift_right(self, words: Tensor, bits: int) -> Tensor:
        return ops.bitwise_right_shift(words, Tensor(bits, words.dtype))

    def viewed(self, tensor: Tensor, dtype: str) -> Tensor:
        return self.copy(tensor).view(getattr(mindspore, dtype))

    def weighted_sums(self, words: Tensor, weights: Tensor) -> Tensor:
        """The CPU's `sum` of integers is not exact."""
        return self.copy(ops.cumsum(self.cast(words, self.dtype(weights)) * weights, -1)[..., -1])
