"""Allocations that no function mode sees: DDP's buckets, FSDP's gathered weights, and what collectives are given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainprobe.collect.backends.pytorch.hooks.group_methods import METHODS
from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling
from trainprobe.collect.patches import Patches, like

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.memory.tracker import Tracker


def watch_buffers(patches: Patches, tracker: Tracker) -> None:
    def stretch(op: str, phase: str, kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = None if is_compiling() else tracker.call_here(op, phase, kind)
            return tracker.within(call, lambda: original(*args, **kwargs))

        return like(original, wrapper)

    def collective(original: Callable[..., Any]) -> Callable[..., Any]:
        def launch(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                tracker.exchanging(args[:2])
            return original(group, *args, **kwargs)

        return launch

    patches.wrap(_BaseDataLoaderIter, "__next__", functools.partial(stretch, "DataLoader", "data", ""))
    if not torch.distributed.is_available():
        return
    buckets = functools.partial(stretch, "DDP buckets", "", "communication")
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", buckets)
    patches.wrap(torch.distributed.Reducer, "_rebuild_buckets", buckets)
    patches.wrap(torch.UntypedStorage, "resize_", functools.partial(stretch, "resize_", "", "communication"))
    for method in METHODS:
        patches.wrap(torch.distributed.ProcessGroup, method, collective)
