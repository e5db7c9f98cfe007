"""The settings that a running job really has: PyTorch's switches, its optimizers', and Megatron's arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from trainprobe import devices
from trainprobe.collect.backends.pytorch.arguments import autocast_dtype
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name
from trainprobe.collect.config.configuration import plain_setting, settings_of, type_name
from trainprobe.store.config import Setting, Source

_MEGATRON_HOMES = ("megatron.training.global_vars", "megatron.global_vars")


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return str(value) if isinstance(value, torch.dtype) else type_name(value)


def framework_settings(models: Iterable[Module], device: str) -> list[Setting]:
    backends, modules = torch.backends, [module for model in models for module in model.modules()]
    values: dict[str, Any] = {
        "default_dtype": dtype_name(torch.get_default_dtype()),
        "autocast": autocast_dtype(device),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": backends.cudnn.deterministic,
        "cudnn.benchmark": backends.cudnn.benchmark,
        **devices.by_type(device).switches(torch),
    }
    configs = (vars(module).get("config") for module in modules)
    if chosen := {getattr(config, "_attn_implementation", None) for config in configs} - {None}:
        values["attention.implementation"] = sorted(map(str, chosen))
    if modules:
        values["training_mode"] = modules[0].training
    return settings_of(values, Source.FRAMEWORK, _plain)


def optimizer_groups(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {
            **{
                name: value if isinstance(value, Mapping) else plain_setting(value, _plain)
                for name, value in group.items()
                if name not in ("params", "param_names")
            },
            "tensors": len(group["params"]),
        }
        for group in optimizer.param_groups
    ]


def megatron_settings() -> list[Setting]:
    """Read where Megatron keeps them, so it does not matter who has patched `get_args`, or when."""
    for home in _MEGATRON_HOMES:
        if (arguments := getattr(sys.modules.get(home), "_GLOBAL_ARGS", None)) is not None:
            return settings_of(vars(arguments), Source.MEGATRON, _plain)
    for home in ("megatron.training", *_MEGATRON_HOMES, "megatron"):
        try:
            return settings_of(vars(vars(sys.modules[home])["get_args"]()), Source.MEGATRON, _plain)
        except (KeyError, AssertionError, TypeError):  # not loaded, or not yet initialised
            continue
    return []
