"""Finding the boundaries of compiled code, so that the compiler never meets the recorder."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.interceptors import Interceptors
from trainprobe.collect.backends.pytorch.hooks.modes import compiler_is_off, is_compiling
from trainprobe.collect.patches import Patches


def watch_compile(patches: Patches, interceptors: Interceptors, is_active: Callable[[], bool]) -> None:
    """Compiled modules are known by their type. Compiled functions get a boundary here."""
    original = torch.compile

    @functools.wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if model is None or isinstance(model, Module | type) or is_compiling():
            return original(model, *args, **kwargs)
        owner = getattr(model, "__self__", None)
        is_whole_module = isinstance(owner, Module) and model.__name__ == "_call_impl"  # module.compile()
        if is_whole_module:
            model = types.MethodType(inspect.unwrap(model.__func__), owner)
        compiled = original(model, *args, **kwargs)
        is_disabled = bool(kwargs.get("disable"))
        name = f"torch.compile({getattr(model, '__qualname__', type(model).__name__)})"

        @functools.wraps(compiled)
        def boundary(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or interceptors.suspended or not is_active():
                return compiled(*args, **kwargs)
            run = functools.partial(compiled, *args, **kwargs)
            is_off = is_disabled or compiler_is_off()
            if is_whole_module:
                return interceptors.call_module(owner, run, args, kwargs, not is_off)
            return run() if is_off else interceptors.call_compiled(name, run, args, kwargs)

        return boundary

    patches.set(torch, "compile", compile)
