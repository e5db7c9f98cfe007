"""Reading the loss of each backward pass of the whole job, without ever waiting for the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.hooks.mailbox import Mailbox
from trainprobe.collect.backends.pytorch.internals import (
    can_observe,
    constant_factor,
    undisturbed,
    without_function_modes,
)
from trainprobe.collect.backends.pytorch.record.tensor_registry import local, readable
from trainprobe.collect.record.losses import Arriving

_LEAST_FIRST_SCALE = 128


class LossWatch:
    def __init__(self, note_loss: Callable[[float | Arriving], None]) -> None:
        self.scale: torch.Tensor | None = None  # GradScaler's, from `scale()` to the end of the step
        self._note_loss = note_loss
        self._scales_itself: bool | None = None
        self._mailbox: Mailbox | None = None

    def read(self, roots: Any) -> None:
        with without_function_modes(), undisturbed():
            for root in roots if can_observe() else ():
                if not isinstance(root, torch.Tensor) or root.numel() != 1 or not root.is_floating_point():
                    continue
                if not readable(loss := local(root)) or not loss.numel():
                    continue
                scale = self._own_scale(root) if self.scale is None else self.scale
                if loss.is_cpu and (scale is None or scale.is_cpu):
                    self._note_loss(loss.item() / (1.0 if scale is None else scale.item() or 1.0))
                    continue
                loss = loss.detach().reshape(()).float()
                if self._mailbox is None or self._mailbox.is_full:
                    self._mailbox = Mailbox()
                if scale is not None:
                    loss = loss / scale.detach().reshape(())
                self._note_loss(self._mailbox.send(loss))

    def _own_scale(self, root: torch.Tensor) -> torch.Tensor | None:
        """Megatron and DeepSpeed multiply the loss by a power of two, which starts large and then changes."""
        if self._scales_itself is False:
            return None
        factor = constant_factor(root)
        if factor is not None and (factor.numel() != 1 or not readable(factor)):
            factor = None
        if self._scales_itself is None:
            first = 0.0 if factor is None else float(factor)  # this waits, once
            self._scales_itself = first >= _LEAST_FIRST_SCALE and math.frexp(first)[0] == 0.5
        return factor if self._scales_itself else None
