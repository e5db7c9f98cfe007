"""The settings that a running MindSpore job really has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore
from mindspore import nn

from trainprobe import devices
from trainprobe.collect.backends.mindspore.internals import context_value, is_deterministic
from trainprobe.collect.backends.mindspore.values import current_device
from trainprobe.collect.config.configuration import settings_of
from trainprobe.store.config import Setting, Source

_PARALLEL = ("parallel_mode", "gradients_mean", "gradient_fp32_sync", "full_batch", "pipeline_stages")


def reduced_precision(family: str) -> str | None:
    """The narrower type in which the device multiplies float32. Convolutions do so unless told not to."""
    if (device := current_device()) is devices.CPU:
        return None
    chosen = context_value(f"{family}_allow_{device.reduced_type}")
    return "tf32" if (family == "conv" if chosen in (None, "") else chosen in (True, "1")) else None


def framework_settings(models: Sequence[nn.Cell]) -> list[Setting]:
    """Named as PyTorch's are, where both have the switch."""
    values: dict[str, Any] = {
        "mode": "graph" if mindspore.get_context("mode") == mindspore.GRAPH_MODE else "pynative",
        "deterministic_algorithms": context_value("deterministic") == "ON",
        **{f"{family}.allow_tf32": reduced_precision(family) == "tf32" for family in ("matmul", "conv")},
    }
    values["deterministic_algorithms"] |= is_deterministic()
    if precision := context_value("precision_mode"):
        values["precision_mode"] = precision
    values["parallel"] = {name: mindspore.get_auto_parallel_context(name) for name in _PARALLEL}
    if models:
        values["training_mode"] = models[0].training
    return settings_of(values, Source.FRAMEWORK)
