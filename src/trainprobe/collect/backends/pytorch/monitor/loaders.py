"""Following the batches of PyTorch's data loaders."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.monitor.gauge import own_part
from trainprobe.collect.hooks import Call, Subscriptions
from trainprobe.collect.monitor.epochs import Order, leaves_of
from trainprobe.collect.monitor.monitor import BaseMonitor

_MANY_SAMPLES = 32  # fewer may come in the same order by chance


def follow_loaders(monitor: BaseMonitor, subscriptions: Subscriptions, is_on: Callable[[], bool]) -> None:
    """A loader asks for indices before the first step, so those hooks do not wait for the monitor to open."""
    epochs = monitor.epochs
    orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()

    def sampled(call: Call, indices: Any) -> None:
        with contextlib.suppress(Exception):  # a sampler may give anything
            epochs.of(call.args[0]).indices.append(_identity(indices))

    def restarted(call: Call) -> None:
        with contextlib.suppress(TypeError):
            epochs.end(call.args[0])

    def started(call: Call, iterator: Any) -> None:
        with contextlib.suppress(Exception):  # a loader may be anything too
            if _shuffles(loader := call.args[0]) and len(loader.dataset) >= _MANY_SAMPLES:
                epochs.of(iterator).order = orders.setdefault(loader, Order())

    def read(iterator: Any, batch: Any, indices: int | None) -> None:
        is_stream, workers = internals.kind_of_loader(iterator)
        if indices is not None and epochs.of(iterator).repeats_order(indices, monitor.step):
            monitor.readings.put("loader.same_order", 1)
        parts = leaves_of(batch, own_part)
        may_echo = is_stream and workers < 2
        epochs.read(monitor.readings, epochs.of(iterator), parts, None if is_stream else indices, may_echo=may_echo)

    def arrived(call: Call, batch: Any) -> None:
        with contextlib.suppress(TypeError):  # an iterator that cannot be hashed
            waiting = epochs.of(call.args[0]).indices
            indices = waiting.popleft() if waiting else None
            if is_on():
                monitor.guarded(read, call.args[0], batch, indices)

    subscriptions.after(internals.LOADING, started)
    subscriptions.after(internals.NEXT_INDICES, sampled)
    subscriptions.before(internals.NEXT_EPOCH, restarted)
    subscriptions.after(internals.NEXT_BATCH, arrived)


def _shuffles(source: Any, depth: int = 4) -> bool:
    """Of a loader, or of a sampler inside it."""
    own = getattr(source, "__dict__", {})
    inner = (own[name] for name in ("sampler", "batch_sampler") if depth and own.get(name) is not None)
    return own.get("shuffle", "Random" in type(source).__name__) is True or any(
        _shuffles(part, depth - 1) for part in inner
    )


def _identity(indices: Any) -> int:
    """Indices on an accelerator are not read, and count as alike."""
    if isinstance(indices, list | tuple):
        return hash(tuple(index if type(index) is int else _identity(index) for index in indices))
    if hasattr(indices, "tolist"):
        return _identity(indices.tolist()) if getattr(indices, "is_cpu", True) else 0
    return hash(indices) if isinstance(indices, int | str) else 0
