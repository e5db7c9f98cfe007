"""The boundaries of compiled functions, so that the compiler never meets our hooks, and those of its graphs.

A compiled module needs none: it is known by its type.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.capture import note_traced_call, program_of
from trainprobe.collect.backends.pytorch.compiled.program import Program, Unsupported
from trainprobe.collect.backends.pytorch.internals import CALL_METHOD, COMPILE, compiler_is_off, is_compiling
from trainprobe.collect.hooks import Call, Run, Subscriptions, chain
from trainprobe.collect.module_tree import instances_of


@dataclasses.dataclass(slots=True)
class CompiledCall:
    module: Module | None  # if it has compiled itself, with `module.compile()`
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_off: bool  # the compiler is, so the code runs as it is


_MARK = "trainprobe_boundary"
_handlers: list[Callable[[CompiledCall, Run], Any]] = []


def around_compiled(subscriptions: Subscriptions, handler: Callable[[CompiledCall, Run], Any]) -> None:
    """For the functions that are compiled from now on, and for each module that has compiled itself."""
    _handlers.append(handler)
    subscriptions.callback(_handlers.remove, handler)
    subscriptions.around(COMPILE, _add_boundary)
    if "torch._dynamo" in sys.modules and len(_handlers) == 1:
        _add_late_boundaries()


def _add_late_boundaries() -> None:
    """Under the Python API, the script may have called `module.compile()` before our hooks were there."""
    for module in instances_of(Module):
        compiled = vars(module).get(internals.COMPILED_CALL_METHOD)
        if compiled is not None and not hasattr(compiled, _MARK):
            name = f"torch.compile({type(module).__name__})"
            vars(module)[internals.COMPILED_CALL_METHOD] = _with_boundary(compiled, module, name)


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
    name = f"torch.compile({getattr(model, '__qualname__', type(model).__name__)})"
    return _with_boundary(compiled, module, name, is_disabled=bool(options.get("disable")))


def _with_boundary(compiled: Any, module: Module | None, name: str, *, is_disabled: bool = False) -> Any:
    @functools.wraps(compiled)
    def boundary(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return compiled(*args, **kwargs)
        crossing = CompiledCall(module, name, args, kwargs, is_disabled or compiler_is_off())
        return chain(_handlers, crossing, functools.partial(compiled, *args, **kwargs))()

    setattr(boundary, _MARK, True)
    return boundary


@dataclasses.dataclass(eq=False)
class Graph:
    """One that Dynamo has handed to the job's back end."""

    program: Program | None
    backend: Any = None
    refusal: str = ""  # why it has no program


@dataclasses.dataclass(slots=True)
class GraphCall:
    graph: Graph
    args: tuple[Any, ...]


_thread = threading.local()


def keep_graphs(subscriptions: Subscriptions) -> None:
    """The graphs that are compiled from now on can be watched. The compiler and its caches get what they always do."""
    hooks = {
        internals.GRAPH_COMPILATION: _add_graph_boundary,
        internals.TRACED_MODULE_CALL: note_traced_call,
        internals.TRACED_FUNCTION: note_traced_call,
    }
    for hook, handler in hooks.items():
        subscriptions.around(hook, handler)

    def refresh(call: Call, compiled: Any) -> None:
        for hook in hooks:
            hook.refresh()

    subscriptions.after(COMPILE, refresh)  # it imports Dynamo


@contextlib.contextmanager
def around_graphs(handler: Callable[[GraphCall, Run], Any] | None) -> Iterator[None]:
    """For the calls that this thread makes meanwhile, but not those that the handler makes."""
    earlier, _thread.handler = getattr(_thread, "handler", None), handler
    try:
        yield
    finally:
        _thread.handler = earlier


def _add_graph_boundary(call: Call, run: Run) -> Any:
    try:
        tracer, module = call.args[:2]
        if tracer.export or getattr(tracer, "package", None) is not None:  # these are saved
            graph = None
        else:
            graph = Graph(program_of(module, internals.notes_of(tracer)), internals.backend_of(tracer))
    except Unsupported as error:
        graph = Graph(None, refusal=str(error))
    except Exception as error:
        graph = Graph(None, refusal=f"its graph could not be read ({type(error).__name__})")
    compiled = run()
    if graph is None:
        return compiled

    def boundary(*args: Any) -> Any:
        if (handler := getattr(_thread, "handler", None)) is None:
            return compiled(*args)
        with around_graphs(None):
            return handler(GraphCall(graph, args), functools.partial(compiled, *args))

    return boundary
