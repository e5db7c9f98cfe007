"""Where a PyTorch step waits: in its loader, in collectives, and for DDP's buckets as the backward pass ends."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainprobe.collect.backends.pytorch.hooks.group_methods import METHODS
from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling
from trainprobe.collect.patches import Patches, like
from trainprobe.collect.watch.stopwatch import Activity, Stopwatch

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.monitor.monitor import Monitor


def accelerator() -> Any:
    """The module of the device that the job has set up, if any."""
    backends = (getattr(torch, name, None) for name in ("npu", "cuda", "xpu"))
    return next((backend for backend in backends if getattr(backend, "is_initialized", bool)()), None)


def watch_waits(patches: Patches, stopwatch: Stopwatch) -> None:
    def timed(activity: Activity, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            return stopwatch.time(activity, lambda: original(*args, **kwargs))

        return like(original, wrapper)

    patches.wrap(_BaseDataLoaderIter, "__next__", functools.partial(timed, "data"))
    if torch.distributed.is_available():
        communicating = functools.partial(timed, "communication")
        patches.wrap(torch._C._distributed_c10d.Work, "wait", communicating)
        patches.wrap(torch.distributed, "_broadcast_coalesced", communicating)
        for method in (*METHODS, "barrier", "monitored_barrier"):
            patches.wrap(torch.distributed.ProcessGroup, method, communicating)


@contextlib.contextmanager
def final_wait(monitor: Monitor, roots: Any) -> Iterator[None]:
    """DDP waits in a callback at the end of the pass. One that is queued before it tells when that begins."""
    stopwatch, ends = monitor.stopwatch, []

    def queue(gradients: Any) -> None:
        Variable._execution_engine.queue_callback(lambda: ends.append(stopwatch.begin("communication")))

    def hook() -> Any:
        node = getattr(roots[0], "grad_fn", None) if roots else None
        return None if node is None else node.register_prehook(queue)

    handle = monitor.guarded(hook) if monitor.is_distributed else None
    stopwatch.in_backward = True
    try:
        yield
    finally:
        stopwatch.in_backward = False
        for end in ends:
            end()
        if handle is not None:
            handle.remove()
