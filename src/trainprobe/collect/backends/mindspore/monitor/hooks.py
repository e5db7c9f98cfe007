"""The monitor's own ways into MindSpore: clipping and collectives."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from mindspore import _c_expression, ops

from trainprobe.collect.backends.mindspore.hooks.surface import Describe
from trainprobe.collect.backends.mindspore.monitor.monitor import Monitor
from trainprobe.collect.backends.mindspore.record.collectives import collective_name
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.patches import Patches


def own_hooks(monitor: Monitor) -> list[tuple[Any, str, Callable[..., Any]]]:
    def clip(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        monitor.guarded(lambda: monitor.completed([tensor for _, tensor in tensors_in(args[:1])], scaled=False))
        return run(*args, **kwargs)

    def wait(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return monitor.stopwatch.time("communication", lambda: run(*args, **kwargs))

    waits = [(getattr(_c_expression, "CommHandle", None), "wait", wait)]
    return [*waits, (ops, "clip_by_global_norm", clip), (ops, "clip_by_norm", clip)]


def watch_datasets(patches: Patches, monitor: Monitor) -> None:
    """Importing them is slow, and a script that uses them has done so before its first step."""
    iterator = getattr(sys.modules.get("mindspore.dataset.engine.iterators"), "Iterator", None)
    patches.wrap(iterator, "__next__", lambda real: lambda own: monitor.stopwatch.time("data", lambda: real(own)))


def launching(monitor: Monitor, describe: Describe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (operator := describe(args)) is not None and operator.collective:
        tensors, values = operator.split(args, kwargs)
        inputs = [tensor for place, tensor in tensors if place.partition(".")[0] not in ("other", "tensor_list")]
        monitor.sending(collective_name(operator), str(values.get("group", "")), inputs)
