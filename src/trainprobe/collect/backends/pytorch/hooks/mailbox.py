"""Copying single numbers from a device, and telling when each has landed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_function_modes

_SLOTS = 4096
_NOT_YET = 0x7FA5A5A5  # a signalling NaN, which no arithmetic returns


class Mailbox:
    """Host memory that a device copies losses into. A slot shows by itself when its copy has arrived."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._values = torch.empty(_SLOTS, dtype=torch.float32, device="cpu")
            with contextlib.suppress(RuntimeError):  # a copy to memory that is not pinned may wait
                self._values = self._values.pin_memory()
        self._numbers = to_numpy(self._values)
        self._bits = self._numbers.view("int32")
        self._bits[:] = _NOT_YET
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used == _SLOTS

    def send(self, loss: torch.Tensor) -> Callable[[bool], float | None]:
        """The result gives None until the loss has landed, unless it is told to wait."""
        slot, self._used = self._used, self._used + 1
        self._values[slot].copy_(loss, non_blocking=True)

        def arrived(wait: bool) -> float | None:
            if self._bits[slot] != _NOT_YET:
                return float(self._numbers[slot])
            with without_function_modes(), undisturbed():
                return loss.item() if wait else None

        return arrived
