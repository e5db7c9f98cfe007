"""An all-to-all with a gradient. PyTorch's is private, and its backward pass returns memory that is not yet filled."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=mesh.get_group())
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
        context.way_back = received, sent, mesh
        return _all_to_all(rows, sent, received, mesh)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *context.way_back), None, None, None


def exchange(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """Rank r gets the next sent[r] rows, and gives received[r]."""
    return _Exchange.apply(rows, sent, received, mesh)
