"""The cross-entropy of the decoder's logits."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprobe.train.data.batches import IGNORED

_CHUNKS = 16
_CHUNK_VALUES = 1 << 19


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")


class _InChunks(torch.autograd.Function):
    """Autograd would make three float32 tensors as large as the logits, which are a step's largest."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, rows: int) -> Tensor:
        context.save_for_backward(logits, labels)
        context.rows = rows
        return torch.stack(list(map(summed_cross_entropy, logits.split(rows), labels.split(rows)))).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = context.saved_tensors
        result, labels = torch.empty_like(logits), labels[:, None]
        weights = (labels != IGNORED) * gradient
        chunks = (tensor.split(context.rows) for tensor in (logits, labels.clamp(min=0), weights, result))
        for chunk, label, weight, out in zip(*chunks, strict=True):
            out.copy_(chunk.softmax(-1, dtype=torch.float32).mul_(weight).scatter_add_(1, label, -weight))
        return result, None, None


class SummedLoss(nn.Module):
    """The summed cross-entropy of a micro-batch."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows = max(labels.numel() // _CHUNKS, _CHUNK_VALUES // logits.shape[-1], 1)
        if rows >= labels.numel():
            return summed_cross_entropy(logits.flatten(0, 1), labels.flatten())
        return _InChunks.apply(logits.flatten(0, 1), labels.flatten(), rows)
