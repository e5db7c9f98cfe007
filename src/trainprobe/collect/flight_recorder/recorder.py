"""The flight recorder of diagnosis mode: what a rank did last, for any framework."""

from __future__ import annotations

import collections
import functools
import inspect
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from trainprobe.collect.callsite import Site
from trainprobe.collect.steps import StepClock
from trainprobe.errors import notify
from trainprobe.store.ring import Ring, entry_of
from trainprobe.store.worker_agent import RING, Orders

_LOSSES_UNDER_WAY = 1024
_READING_SECONDS = 0.5


@functools.lru_cache(maxsize=8192)
def _operator_entry(name: str, site: Site, shapes: tuple[tuple[int, ...], ...]) -> bytes:
    return entry_of(name, site[1], site[0], [list(shape) for shape in shapes])


class FlightRecorder:
    def __init__(self, orders: Orders) -> None:
        ring = Ring(os.path.join(orders.folder, RING))
        self.types = orders.types
        self.is_on = True
        self.clock = StepClock(lambda optimizer: {id(optimizer)})
        self._write_operator = ring.writer("operators")
        self._write_collective = ring.writer("collectives")
        self._write_memory = ring.writer("memory")
        self._write_loss = ring.writer("losses")
        self._counts: collections.Counter[str] = collections.Counter()
        self._losses: collections.deque[tuple[int, float, Any]] = collections.deque(maxlen=_LOSSES_UNDER_WAY)
        self._first_bad_loss: tuple[float, ...] = ()  # its step and time
        self._device_bytes = 0
        self._next_reading = 0.0
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_on", False))

    def safely(self, method: Callable[..., None], *args: Any) -> None:
        if not self.is_on:
            return
        try:
            method(*args)
        except Exception as error:
            self.is_on = False
            notify(f"the flight recorder stopped ({type(error).__name__}: {error}); training goes on")

    def operator(self, name: str, site: Site, *shapes: tuple[int, ...]) -> None:
        """Called before the operator runs, since it may be the one that crashes."""
        self._write_operator(self.clock.step, _operator_entry(name, site, shapes))

    def collective(self, group: str, members: str, op: str, shape: Sequence[int], dtype: str, site: Site) -> None:
        """Called before the collective starts, since it may never return."""
        self._counts[group] += 1
        fields = (group, self._counts[group], op, ",".join(map(str, shape)), dtype, site[1], site[0])
        self._write_collective(self.clock.step, entry_of(*fields, members))

    def loss(self, value: Any) -> None:
        """It is read when the next one comes, so that nothing waits for the device.

        `value` converts to a float, or is a function as `collect.record.losses.Arriving` describes.
        """
        self._read_losses()
        self._losses.append((self.clock.step, time.time(), value))

    def close(self) -> None:
        self._write_operator = lambda step, text: None  # reading the loss is no operator of the script's
        self._read_losses()

    def _read_losses(self) -> None:
        while self._losses:
            step, when, value = self._losses[0]
            if (number := value(False) if inspect.isfunction(value) else float(value)) is None:
                return
            self._losses.popleft()
            if math.isfinite(number):
                self._first_bad_loss = ()
            elif not self._first_bad_loss:
                self._first_bad_loss = step, when  # every entry repeats it: the ring may have gone round since
            self._write_loss(step, entry_of(number, *self._first_bad_loss))

    def optimizer_stepped(self, optimizer: Any, device_bytes: Callable[[], int]) -> None:
        if not self.clock.optimizer_stepped(optimizer):
            return
        if "memory" in self.types and time.monotonic() > self._next_reading:
            self._next_reading = time.monotonic() + _READING_SECONDS
            self._device_bytes = device_bytes()
        self.clock.advance()

    def read_host_memory(self) -> None:
        if "memory" in self.types and os.path.exists("/proc/self/statm"):
            with open("/proc/self/statm") as file:
                resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            self._write_memory(self.clock.step, entry_of(resident, self._device_bytes))
