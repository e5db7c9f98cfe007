"""The places at which MindSpore's API is entered. It has no function mode, so each gets a wrapper.

The outermost one records. A function that the script bound before the wrappers were set, as with
`from mindspore.ops import relu`, is therefore seen through the primitives and methods that it calls.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.hooks.gate import Args, Gate, Kwargs, Run
from trainprobe.collect.backends.mindspore.layers import LAYERS, describe_layer
from trainprobe.collect.backends.mindspore.names import subclasses
from trainprobe.collect.backends.mindspore.operators import Operator, describe_function, describe_primitive
from trainprobe.collect.patches import Patches

Describe = Callable[[tuple[Any, ...]], Operator | None]
Call = Callable[[Describe, Run, Args, Kwargs], Any]
_NAMESPACES = ("ops", "ops.functional", "mint", "mint.nn.functional", "mint.special", "mint.linalg")
_COMPUTING = re.compile(
    r"mindspore\.(mint.*|graph\..*|ops\.(auto_generate\..*|functional_overload|composite\.math_ops|.*\.ops_def"
    r"|function\.(math|nn|array|linalg|spectral|image|random|parameter|clip)_func))"
)
# Those that compute nothing, and those that are loops over many tensors.
_IGNORED_FUNCTIONS = re.compile("shape|dyn_shape|rank|size|numel|is_.*|clip_by_(global_)?norm|manual_seed|_.*")
_IGNORED_METHODS = re.compile(
    "dim|ndimension|numel|nelement|stride|.*storage.*|data_.*|element_size|is_.*|.*hook.*|requires_grad_|init_data"
    "|set_[a-z].*|assign_value_cpp|wait_pipeline|offload.*|flush.*|get_bytes|.*dlpack|pin_memory|slice_num.*|_[a-z].*"
    "|__(init|new|len|hash|repr|str|iter|contains|deepcopy|[gs]etstate|subclasshook)__"
)
_IGNORED_PRIMITIVES = re.compile(
    "Shape|Rank|DType|Depend|Partial|Generator|UpdateState|(?i:scalar|sequence|tuple|list).*(?<!Tensor)|.*ToEnum|Is[A-Z].*"
)


class _Current:
    """Wrappers are made once, and outlive their session if the script has bound one."""

    listener: tuple[Gate, Call] | None = None


_wrappers: dict[tuple[int, str], tuple[Any, Any]] = {}


def _wrapper(original: Any, describe: Describe) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        listener = _Current.listener
        if listener is None or listener[0].thread != threading.get_ident():
            return original(*args, **kwargs)
        _, call = listener
        return call(describe, original, args, kwargs)

    return functools.wraps(original)(wrapper) if inspect.isfunction(original) else wrapper


def _function(name: str) -> Callable[[Any], Describe]:
    return lambda original: lambda args: describe_function(name, original)


def _primitive(original: Any) -> Describe:
    return lambda args: describe_primitive(args[0])


def _layer(cls: type) -> Callable[[Any], Describe]:
    return lambda original: lambda args: describe_layer(cls, args[0])


Place = tuple[Any, str, Callable[[Any], Describe]]


def _primitives() -> Iterator[Place]:
    for cls in subclasses(ops.Primitive):
        # A constexpr is a primitive too, but takes and gives no tensor.
        is_operator = "<locals>" not in cls.__qualname__ and not _IGNORED_PRIMITIVES.fullmatch(cls.__name__)
        if is_operator and "__call__" in vars(cls):
            yield cls, "__call__", _primitive


@functools.cache
def _collectives() -> list[Place]:
    names = re.compile("Primitive|(Dist|Inner)Comm.*|All(Reduce|Gather)")
    return [place for place in _primitives() if names.fullmatch(place[0].__name__)]


@functools.cache
def _everything() -> list[Place]:
    places = list(_primitives())
    for namespace in _NAMESPACES:
        module = sys.modules.get(f"mindspore.{namespace}")
        public = "ops" if namespace == "ops.functional" else namespace
        for name, value in vars(module).items() if module else ():
            computes = inspect.isfunction(value) and _COMPUTING.fullmatch(value.__module__ or "")
            if computes and not _IGNORED_FUNCTIONS.fullmatch(name):
                places.append((module, name, _function(f"mindspore.{public}.{name}")))
    overloads = sys.modules.get("mindspore.ops.functional_overload")
    for name in vars(overloads) if overloads else ():
        if match := re.fullmatch(r"_(\w+)_instance", name):
            places.append((overloads, name, _function(f"mindspore.mint.{match[1]}")))
    for name in dir(Tensor):
        method = inspect.getattr_static(Tensor, name)
        is_method = inspect.isfunction(method) or type(method).__name__ in ("method_descriptor", "instancemethod")
        if is_method and not (_IGNORED_METHODS.fullmatch(name) or method is vars(object).get(name)):
            places.append((Tensor, name, _function(f"mindspore.Tensor.{name}")))
    return places + [(cls, "construct", _layer(cls)) for cls in LAYERS]


class Surface:
    def __init__(self, gate: Gate, call: Call) -> None:
        self.level: str | None = None
        self._listener = gate, call
        self._patches = Patches()

    def set_level(self, level: str | None) -> None:
        """At module level only the collectives are wrapped, and with None nothing is."""
        if level == self.level:
            return
        self.level = level
        self._patches.undo()
        _Current.listener = self._listener if level else None
        for owner, name, describer in _everything() if level == "api" else _collectives() if level else ():
            original = getattr(owner, name)
            known = _wrappers.get((id(owner), name))
            if known is not None and original is known[1]:
                continue  # another library wrapped it meanwhile, and has since put it back
            if known is None or known[0] is not original:
                known = _wrappers[id(owner), name] = original, _wrapper(original, describer(original))
            self._patches.set(owner, name, known[1])
