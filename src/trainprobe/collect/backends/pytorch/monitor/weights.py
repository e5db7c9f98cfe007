"""The job's weights by name. It holds none of them, so a model that the job drops is freed."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.internals import FLAT_WEIGHT_MARKS
from trainprobe.collect.backends.pytorch.names import Names


class Weights:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # in order; their updates
        self._known: dict[int, str] = {}
        self._foreign: dict[int, str] = {}  # an optimizer's own copies, which no module holds

    def count_update(self, optimizer: Any) -> None:
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + 1

    def updates(self) -> dict[int, int]:
        """How often each weight's optimizer has stepped, by the weight's id."""
        counts = list(self._optimizers.items())
        return {id(weight): count for optimizer, count in counts for weight in self.of(optimizer).values()}

    def never_updated(self) -> dict[str, torch.Tensor]:
        """Those of an optimizer that has not stepped yet, unless another has taken them over."""
        counts = list(self._optimizers.items())
        idle = {name: weight for own, count in counts if not count for name, weight in self.of(own).items()}
        taken = {name for own, count in counts if count and idle for name in self.of(own)}
        return {name: weight for name, weight in idle.items() if name not in taken and weight.requires_grad}

    def refresh(self) -> None:
        self._known = {}

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers.setdefault(optimizer, 0)

    def of(self, optimizer: Any) -> dict[str, torch.Tensor]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if unknown := [weight for weight in weights if id(weight) not in self._known]:
            originals = self._names.master_copies()
            for weight in unknown:
                # Looking for a weight's module searches the heap, so it is tried once.
                found = None if id(weight) in self._foreign else self._names.weight(originals.get(id(weight), weight))
                name = found[1] if found else ""
                self._known[id(weight)] = name or self._foreign.setdefault(id(weight), f"tensor{len(self._foreign)}")
        return {self._known[id(weight)]: weight for weight in weights}

    def optimized(self) -> dict[str, torch.Tensor]:
        """With no optimizer, all that can be trained."""
        if not self._optimizers:
            return {name: weight for model in self._models() for name, weight in model.items()}
        return {name: weight for optimizer in list(self._optimizers) for name, weight in self.of(optimizer).items()}

    def _models(self) -> list[dict[str, torch.Tensor]]:
        return [
            {name: weight for name, weight in model.items() if weight.requires_grad}
            for model in self._names.parameters_by_model()
        ]

    def behind_copies(self) -> dict[str, torch.Tensor]:
        """The model's weights, if the optimizers step master copies of exactly these in their place."""
        optimized = {id(weight): weight for weight in self.optimized().values()}
        own = {name: weight for model in self._models() for name, weight in model.items()}
        rest = {name: weight for name, weight in own.items() if optimized.pop(id(weight), None) is None}
        sizes = [sum(weight.numel() for weight in side.values()) for side in (rest, optimized)]
        return rest if sizes[0] == sizes[1] else {}

    def left_out(self) -> dict[str, torch.Tensor]:
        """Trainable, and in no optimizer. A teacher's weights, which get no gradient, are not meant."""
        optimized = self.optimized()
        if any(
            id(weight) in self._foreign and not isinstance(weight, torch.nn.Parameter) for weight in optimized.values()
        ):
            return {}  # it cannot be told which weights these copies stand for
        return {
            name: weight
            for model in self._models()
            for name, weight in model.items()
            if name not in optimized and (weight.grad is not None or not optimized.keys().isdisjoint(model))
        }


def piece_of(weight: torch.Tensor) -> int:
    """Ranks with the same positive number hold the same part. -1 is some part, and 0 is not known."""
    if hasattr(weight, "device_mesh"):
        mesh, piece = weight.device_mesh, 0
        for axis, placement in enumerate(weight.placements):
            if not placement.is_replicate():
                piece = piece * mesh.size(axis) + mesh.get_coordinate()[axis]
        return piece + 1 if any(not placement.is_replicate() for placement in weight.placements) else 0
    is_flat = any(hasattr(weight, mark) for mark in (*FLAT_WEIGHT_MARKS, "ds_id"))
    is_megatrons = getattr(weight, "tensor_model_parallel", False) or getattr(weight, "allreduce", True) is False
    return -1 if is_flat or is_megatrons or not isinstance(weight, torch.nn.Parameter) else 0
