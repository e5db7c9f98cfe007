"""The cross-entropy of the decoder's logits."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.data.batches import IGNORED

_CHUNKS = 16
_CHUNK_VALUES = 1 << 19


def summed_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")
    losses = F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none")
    return (losses * weights).sum()


class _InChunks(torch.autograd.Function):
    """Autograd would make three float32 tensors as large as the logits, which are a step's largest.

    This makes none: as in Megatron, the gradient takes the place of the logits.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, weights: Tensor, rows: int) -> Tensor:
        context.save_for_backward(logits, labels, weights)
        context.rows = rows
        chunks = (tensor.split(rows) for tensor in (logits, labels, weights))
        return torch.stack(list(map(summed_cross_entropy, *chunks))).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, labels, weights = context.saved_tensors
        logits, labels, weights = logits.detach(), labels[:, None].clamp(min=0), weights[:, None] * gradient
        chunks = (tensor.split(context.rows) for tensor in (logits, labels, weights))
        for chunk, label, weight in zip(*chunks, strict=True):
            errors = chunk.softmax(-1, dtype=torch.float32).scatter_add_(1, label, torch.full_like(weight, -1))
            torch.mul(errors, weight, out=chunk)
        return logits, None, None, None


class SummedLoss(nn.Module):
    """The summed cross-entropy of a micro-batch, with each token's weight if they differ."""

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = max(labels.numel() // _CHUNKS, _CHUNK_VALUES // logits.shape[-1], 1)
        logits, labels, weights = logits.flatten(0, 1), labels.flatten(), None if weights is None else weights.flatten()
        if rows >= len(labels):
            return summed_cross_entropy(logits, labels, weights)
        return _InChunks.apply(logits, labels, (labels != IGNORED).float() if weights is None else weights, rows)
