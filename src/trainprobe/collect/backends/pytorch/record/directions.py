"""How much of a norm's gradient lies along its input, in a few rows.

A norm does not change when its input is scaled, so the right answer is none. A backward kernel that lacks a term is
off in just that direction, by too little for a fingerprint to tell from the noise that came in.
"""

from __future__ import annotations

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.internals import CHILDREN, PARAMETERS, undisturbed
from trainprobe.collect.backends.pytorch.record.tensor_registry import TensorRegistry, readable

_ROWS = 16


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    matrix = tensor.detach().reshape(-1, tensor.shape[-1])
    return matrix[:: -(-matrix.shape[0] // _ROWS)].clone()


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and readable(tensor)
    return is_dense and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 0


class Directions:
    def __init__(self, registry: TensorRegistry) -> None:
        self._registry = registry
        self._inputs: dict[int, tuple[int, torch.Tensor]] = {}  # by module call: its input's number, and some rows
        self._used: set[int] = set()
        self.samples: dict[int, int] = {}  # by gradient

    def module_entered(self, module: Module, call: int, number: int, tensor: torch.Tensor) -> None:
        weights = [weight for weight in vars(module)[PARAMETERS].values() if weight is not None]
        may_be_norm = all(weight.dim() == 1 for weight in weights) and (weights or "Norm" in type(module).__name__)
        if may_be_norm and not vars(module)[CHILDREN] and _is_plain(tensor):
            with undisturbed():
                self._inputs[call] = number, _rows(tensor)

    def gradient_left(self, module_call: int, subject: int, number: int, gradient: torch.Tensor) -> None:
        """The sample holds each row's length along the input, then its whole length."""
        known, rows = self._inputs.get(module_call, (-1, None))
        if rows is None or known != subject or not _is_plain(gradient):
            return
        self._used.add(module_call)
        with undisturbed():
            if (values := _rows(gradient).float()).shape == rows.shape and values.device == rows.device:
                rows = rows.float()
                lengths = torch.cat([(values * rows).sum(1) / rows.norm(dim=1), values.norm(dim=1)])
                self.samples[number] = self._registry.add_sample(lengths, gradient.dtype)

    def backward_ended(self) -> None:
        """So that the rows of all micro-batches do not pile up on the device."""
        while self._used:
            del self._inputs[self._used.pop()]

    def release(self) -> None:
        self._inputs, self._used = {}, set()
