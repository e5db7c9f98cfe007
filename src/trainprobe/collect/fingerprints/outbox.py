"""Small results on their way from a device to the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from trainprobe.collect.fingerprints.arrays import Arrays, Tensor

Receiver = Callable[[NDArray[Any]], object]
_HELD = 1 << 20  # bytes on the device
BLOCK = 512  # the least that an allocator hands out


class Outbox:
    """They leave in bulk, on the stream that made them, and are looked at only after a wait."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._held: dict[str, list[tuple[Tensor, Receiver]]] = {}
        self._bytes = 0
        self._sent: list[tuple[Callable[[], NDArray[Any]], list[tuple[int, Receiver]]]] = []

    def send(self, tensor: Tensor, receiver: Receiver) -> None:
        """The receiver gets the values as one axis."""
        self._held.setdefault(self._arrays.dtype(tensor), []).append((tensor, receiver))
        self._bytes += BLOCK + tensor.nbytes
        if self._bytes > _HELD:
            self._start_copies()

    def _start_copies(self) -> None:
        held, self._held, self._bytes = self._held, {}, 0
        for own in held.values():
            arriving = self._arrays.download(self._arrays.join([tensor.reshape(-1) for tensor, _ in own]))
            self._sent.append((arriving, [(math.prod(tensor.shape), receiver) for tensor, receiver in own]))

    def deliver(self) -> None:
        self._start_copies()
        sent, self._sent = self._sent, []
        if sent:
            self._arrays.wait()
        for arrived, receivers in sent:
            values, start = arrived(), 0
            for size, receiver in receivers:
                receiver(values[start : start + size])
                start += size
