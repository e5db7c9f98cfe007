"""Following the batches of PyTorch's data loaders."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.monitor.gauge import own_part
from trainprobe.collect.hooks import Call, Subscriptions
from trainprobe.collect.monitor.epochs import leaves_of
from trainprobe.collect.monitor.monitor import BaseMonitor


def follow_loaders(monitor: BaseMonitor, subscriptions: Subscriptions, is_on: Callable[[], bool]) -> None:
    """A loader asks for indices before the first step, so those hooks do not wait for the monitor to open."""
    epochs = monitor.epochs

    def sampled(call: Call, indices: Any) -> None:
        with contextlib.suppress(Exception):  # a sampler may give anything
            epochs.of(call.args[0]).indices.append(_identity(indices))

    def restarted(call: Call) -> None:
        with contextlib.suppress(TypeError):
            epochs.end(call.args[0])

    def read(iterator: Any, batch: Any, indices: int | None) -> None:
        is_stream, workers = internals.kind_of_loader(iterator)
        parts = leaves_of(batch, own_part)
        may_echo = is_stream and workers < 2
        epochs.read(monitor.readings, epochs.of(iterator), parts, None if is_stream else indices, may_echo=may_echo)

    def arrived(call: Call, batch: Any) -> None:
        with contextlib.suppress(TypeError):  # an iterator that cannot be hashed
            waiting = epochs.of(call.args[0]).indices
            indices = waiting.popleft() if waiting else None
            if is_on():
                monitor.guarded(read, call.args[0], batch, indices)

    subscriptions.after(internals.NEXT_INDICES, sampled)
    subscriptions.before(internals.NEXT_EPOCH, restarted)
    subscriptions.after(internals.NEXT_BATCH, arrived)


def _identity(indices: Any) -> int:
    """Indices on an accelerator are not read, and count as alike."""
    if isinstance(indices, list | tuple):
        return hash(tuple(index if type(index) is int else _identity(index) for index in indices))
    if hasattr(indices, "tolist"):
        return _identity(indices.tolist()) if getattr(indices, "is_cpu", True) else 0
    return hash(indices) if isinstance(indices, int | str) else 0
