"""The monitor's own ways into MindSpore: loss scalers, clipping and collectives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mindspore import amp, ops

from trainprobe.collect.mindspore.collectives import collective_name
from trainprobe.collect.mindspore.monitor.monitor import Monitor
from trainprobe.collect.mindspore.surface import Describe
from trainprobe.collect.mindspore.values import tensors_in


def own_hooks(monitor: Monitor) -> list[tuple[Any, str, Callable[..., Any]]]:
    def scale(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        monitor.loss_scaled(args[0].scale_value)
        return run(*args, **kwargs)

    def clip(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        monitor.guarded(lambda: monitor.completed([tensor for _, tensor in tensors_in(args[:1])], scaled=False))
        return run(*args, **kwargs)

    scalers = [(cls, "scale", scale) for cls in (amp.DynamicLossScaler, amp.StaticLossScaler)]
    return [*scalers, (ops, "clip_by_global_norm", clip), (ops, "clip_by_norm", clip)]


def launching(monitor: Monitor, describe: Describe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (operator := describe(args)) is not None and operator.collective:
        tensors, values = operator.split(args, kwargs)
        inputs = [tensor for place, tensor in tensors if place.partition(".")[0] not in ("other", "tensor_list")]
        monitor.sending(collective_name(operator), str(values.get("group", "")), inputs)
