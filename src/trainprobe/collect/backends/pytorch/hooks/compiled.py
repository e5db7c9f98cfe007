"""The boundaries of compiled functions, so that the compiler never meets our hooks.

A compiled module needs none: it is known by its type.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from trainprobe.collect.backends.pytorch.internals import CALL_METHOD, COMPILE, compiler_is_off, is_compiling
from trainprobe.collect.hooks import Call, Run, Subscriptions, chain


@dataclasses.dataclass(slots=True)
class CompiledCall:
    module: Module | None  # if it has compiled itself, with `module.compile()`
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_off: bool  # the compiler is, so the code runs as it is


_handlers: list[Callable[[CompiledCall, Run], Any]] = []


def around_compiled(subscriptions: Subscriptions, handler: Callable[[CompiledCall, Run], Any]) -> None:
    """For the functions that are compiled from now on."""
    _handlers.append(handler)
    subscriptions.callback(_handlers.remove, handler)
    subscriptions.around(COMPILE, _add_boundary)


def _add_boundary(call: Call, run: Run) -> Any:
    options = dict(call.kwargs)
    model = call.args[0] if call.args else options.pop("model", None)
    if model is None or isinstance(model, Module | type) or is_compiling():
        return run()
    owner = getattr(model, "__self__", None)
    module = owner if isinstance(owner, Module) and model.__name__ == CALL_METHOD else None
    if module is not None:
        model = types.MethodType(inspect.unwrap(model.__func__), module)
    compiled = call.function(model, *call.args[1:], **options)
    is_disabled = bool(options.get("disable"))
    name = f"torch.compile({getattr(model, '__qualname__', type(model).__name__)})"

    @functools.wraps(compiled)
    def boundary(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return compiled(*args, **kwargs)
        crossing = CompiledCall(module, name, args, kwargs, is_disabled or compiler_is_off())
        return chain(_handlers, crossing, functools.partial(compiled, *args, **kwargs))()

    return boundary
