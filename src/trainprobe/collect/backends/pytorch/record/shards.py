"""Which part of a whole weight a parameter is."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.record.tensor_registry import local
from trainprobe.numerics.placement import Placement
from trainprobe.numerics.shard_hints import Hint

_MEGATRON_STATES = ("megatron.core.parallel_state", "megatron.mpu.initialize")


def of_distributed_tensor(tensor: Any) -> Placement | None:
    mesh, bounds = tensor.device_mesh, [range(length) for length in tensor.shape]
    # A strided shard is FSDP's cut of what tensor parallelism has cut before it.
    for axis, placement in sorted(enumerate(tensor.placements), key=lambda cut: hasattr(cut[1], "split_factor")):
        if hasattr(placement, "dim"):
            own, index = bounds[placement.dim], mesh.get_coordinate()[axis]
            size = -(-len(own) // mesh.size(axis))
            bounds[placement.dim] = own[index * size : (index + 1) * size]
    found = Placement(tuple(tensor.shape), tuple(bound.start for bound in bounds), tuple(map(len, bounds)))
    return found if found.shape == tuple(local(tensor).shape) and found.shape != found.whole else None


def is_partial_sum(tensor: torch.Tensor) -> bool:
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


class Placements:
    """A hint comes first, then DTensor, then Megatron's attributes."""

    def __init__(self, hints: list[Hint]) -> None:
        self._hints = hints
        self._smallest_group: tuple[int, int] | None = None  # this rank's place, and the size

    def saw_forward_collective(self, group: Any) -> None:
        """With Megatron's attributes but not its library, this is the sign of the tensor-parallel group."""
        if group.size() > 1 and (self._smallest_group is None or group.size() < self._smallest_group[1]):
            self._smallest_group = group.rank(), group.size()

    def find(self, name: str, parameter: torch.Tensor) -> tuple[Placement | None, str]:
        """With its source. A source with no placement is a shard whose indices are not known."""
        distributed, shape = torch.distributed, tuple(parameter.shape)
        if not (distributed.is_available() and distributed.is_initialized() and shape):
            return None, ""
        for hint in self._hints if local(parameter) is parameter else ():
            if hint.matches(name):
                cut = hint.cut(len(shape), distributed.get_rank(), distributed.get_world_size())
                return (Placement.even(shape, *cut), "hint") if cut else (None, "")
        if hasattr(parameter, "device_mesh"):
            is_cut = shape != tuple(local(parameter).shape)
            return (of_distributed_tensor(parameter), "dtensor") if is_cut else (None, "")
        if getattr(parameter, "allreduce", True) is False:  # one of this rank's own experts
            return None, "megatron"
        if getattr(parameter, "tensor_model_parallel", False):
            index, count = self._tensor_parallel_place()
            axis = getattr(parameter, "partition_dim", -1)
            is_block = getattr(parameter, "partition_stride", 1) == 1 and 0 <= axis < len(shape)
            if count > 1:
                return Placement.even(shape, axis, index, count) if is_block else None, "megatron"
        return None, ""

    def _tensor_parallel_place(self) -> tuple[int, int]:
        for name in _MEGATRON_STATES:
            with contextlib.suppress(KeyError, AttributeError, AssertionError):  # not loaded, or not initialised
                state = sys.modules[name]
                return state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_world_size()
        return self._smallest_group or (0, 1)
