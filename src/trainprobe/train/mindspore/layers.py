"""The small cells of the decoder. Weights are float32, and are cast to the activations' dtype where they are used."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.common.initializer import initializer
from mindspore.mint.nn import functional as F

from trainprobe.train.data.batches import IGNORED


def unfilled(*shape: int) -> Parameter:
    """It takes no memory until it is used."""
    return Parameter(initializer("zeros", shape, ms.float32))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


class Linear(nn.Cell):
    def __init__(self, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = unfilled(outputs, inputs)
        self.bias = unfilled(outputs) if has_bias else None

    def construct(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else cast(self.bias, x.dtype)
        return F.linear(x, cast(self.weight, x.dtype), bias)


class Embedding(nn.Cell):
    def __init__(self, rows: int, size: int) -> None:
        super().__init__()
        self.weight = unfilled(rows, size)

    def construct(self, x: Tensor) -> Tensor:
        return ops.gather(self.weight, x, 0)


class RMSNorm(nn.Cell):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = unfilled(size), float(eps)

    def construct(self, x: Tensor) -> Tensor:
        wide = cast(x, ms.float32)
        return cast(wide * mint.rsqrt(mint.mean(mint.square(wide), -1, True) + self.eps) * self.weight, x.dtype)


class SummedLoss(nn.Cell):
    def construct(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        rows, labels = cast(logits, ms.float32).reshape(-1, logits.shape[-1]), labels.reshape(-1).astype(ms.int32)
        if weights is None:
            return ops.cross_entropy(rows, labels, ignore_index=IGNORED, reduction="sum")
        return (ops.cross_entropy(rows, labels, ignore_index=IGNORED, reduction="none") * weights.reshape(-1)).sum()


class MLP(nn.Cell):
    def __init__(self, hidden: int, inner: int, has_bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, inner, has_bias)
        self.up_proj = Linear(hidden, inner, has_bias)
        self.down_proj = Linear(inner, hidden, has_bias)

    def construct(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
