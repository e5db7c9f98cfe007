"""The places at which MindSpore's API is entered. It has no function mode, so each gets a wrapper.

The outermost one records. A function that the script bound before the wrappers were set, as with
`from mindspore.ops import relu`, is therefore seen through the primitives and methods that it calls.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys

from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.layers import LAYERS, describe_layer
from trainprobe.collect.backends.mindspore.names import subclasses
from trainprobe.collect.backends.mindspore.operators import Operator, describe_function, describe_primitive
from trainprobe.collect.hooks import Call, Hook, Place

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


@dataclasses.dataclass(slots=True)
class OperatorCall(Call):
    operator: Operator


_PRIMITIVE = ""  # the name of such a call; the primitive is its first argument
_LAYERS = {f"layer {number}": cls for number, cls in enumerate(LAYERS)}
_COMMUNICATES = re.compile("Primitive|(Dist|Inner)Comm.*|All(Reduce|Gather)")


def describe(call: Call) -> Operator | None:
    if call.name == _PRIMITIVE:
        return describe_primitive(call.args[0])
    layer = _LAYERS.get(call.name)
    return describe_function(call.name, call.function) if layer is None else describe_layer(layer, call.args[0])


@functools.cache
def primitives(*, communicate: bool) -> list[Place]:
    """A constexpr is a primitive too, but takes and gives no tensor, and the compiler does read those."""
    return [
        (cls, "__call__", _PRIMITIVE)
        for cls in subclasses(ops.Primitive)
        if "<locals>" not in cls.__qualname__ and not _IGNORED_PRIMITIVES.fullmatch(cls.__name__)
        if "__call__" in vars(cls) and bool(_COMMUNICATES.fullmatch(cls.__name__)) == communicate
    ]


@functools.cache
def _functions() -> list[Place]:
    places: list[Place] = []
    for namespace in _NAMESPACES:
        module = sys.modules.get(f"mindspore.{namespace}")
        public = "ops" if namespace == "ops.functional" else namespace
        for name, value in vars(module).items() if module else ():
            computes = inspect.isfunction(value) and _COMPUTING.fullmatch(value.__module__ or "")
            if computes and not _IGNORED_FUNCTIONS.fullmatch(name):
                places.append((module, name, f"mindspore.{public}.{name}"))
    overloads = sys.modules.get("mindspore.ops.functional_overload")
    for name in vars(overloads) if overloads else ():
        if match := re.fullmatch(r"_(\w+)_instance", name):
            places.append((overloads, name, f"mindspore.mint.{match[1]}"))
    for name in dir(Tensor):
        method = inspect.getattr_static(Tensor, name)
        is_method = inspect.isfunction(method) or type(method).__name__ in ("method_descriptor", "instancemethod")
        if is_method and not (_IGNORED_METHODS.fullmatch(name) or method is vars(object).get(name)):
            places.append((Tensor, name, f"mindspore.Tensor.{name}"))
    return places + [(cls, "construct", name) for name, cls in _LAYERS.items()]


PRIMITIVES = (
    Hook(functools.partial(primitives, communicate=True)),
    Hook(functools.partial(primitives, communicate=False)),
)
HOOKS_BY_LEVEL = {"module": PRIMITIVES[:1], "api": (*PRIMITIVES, Hook(_functions))}
