"""The code that would notice a function mode: what is compiled, and attention's inference kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.modes import is_compiling

FAST_PATH_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


def with_boundaries(original: Callable[..., Any], cross: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, with each compiled function called as `cross(compiled, *args, **kwargs)`.

    A compiled module needs no boundary: it is known by its type.
    """

    @functools.wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        compiled = original(model, *args, **kwargs)
        if model is None or isinstance(model, Module | type) or is_compiling():
            return compiled

        @functools.wraps(compiled)
        def boundary(*args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs) if is_compiling() else cross(compiled, *args, **kwargs)

        return boundary

    return compile


def takes_fast_path(module: Module) -> bool:
    """PyTorch's attention modules have an inference kernel that a function mode would turn off."""
    return (
        not module.training
        and isinstance(module, FAST_PATH_MODULES)
        and not (torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()))
    )
