"""What the recorder knows about each function of PyTorch's API."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import warnings
from collections.abc import Hashable
from types import CodeType, GetSetDescriptorType, MethodWrapperType
from typing import Any

import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch.internals import BUILT_IN_LAYERS, REGISTERED_OPERATOR, schema_of
from trainprobe.collect.hooks import find

# Calls that neither compute nor write, or that are recorded elsewhere.
_IGNORED = re.compile(
    r"size|dim|ndimension|numel|nelement|stride|storage.*|untyped_storage|_typed_storage|data_ptr|element_size"
    r"|get_device|_?is_.*|register_.*|retain_grad|requires_grad_|record_stream|share_memory_|backward|grad"
    r"|__(len|hash|repr|format|set|delete|deepcopy|reduce_ex|setstate|dir|dlpack.*)__|_set_grad_enabled"
    r"|result_type|_has_compatible_shallow_copy_type|_assert.*|_use_count"
)
_IGNORED_LIBRARIES = ("profiler", "c10d", "_c10d_functional", "c10d_functional")
_TENSOR_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_ESCAPES = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__index__"}
_MAYBE_RANDOM = re.compile(
    "dropout|rand|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|gumbel|rrelu|attention"
    "|cauchy|geometric|gamma|dirichlet|binomial|lstm|gru|rnn"
)
_OVERWRITES = re.compile(
    r"(copy|fill|zeros?|ones|constant|eye|dirac|orthogonal|sparse|bernoulli|random|exponential"
    r"|(kaiming_|xavier_|trunc_)?(normal|uniform))_"
)
_IN_PLACE_METHODS = re.compile(r"__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")
# Where torch.overrides has no signature, or one that is out of date.
_PARAMETERS = {
    "scaled_dot_product_attention": ("query", "key", "value", "attn_mask", "dropout_p", "is_causal"),
    "topk": ("input", "k", "dim", "largest", "sorted"),
    "__setitem__": ("input", "idx", "value"),
}
# These have a second overload for packed sequences, and torch.overrides knows only one of the two.
_RECURRENCES = frozenset(
    f"{home}.{short}" for home in ("torch", "torch.ops.aten") for short in ("lstm", "gru", "rnn_tanh", "rnn_relu")
)
_OF_A_RECURRENCE = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_NAMESPACES = ("torch.nn.functional", "torch", "torch.linalg", "torch.special", "torch.fft", "torch.nn.init")
_MAX_WRAPPERS = 3  # around one function


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Operator:
    name: str
    parameters: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    wrappers: tuple[CodeType, ...] = ()  # that another library has put around it
    ignored: bool = False
    escapes: bool = False  # hands the tensor's values to Python
    shares: bool = False  # and lets Python write to them
    allocates: bool = False  # returns uninitialised memory
    slices: bool = False  # returns a view, and reads nothing
    detaches: bool = False  # returns the same memory without its graph
    adds_product: bool = False  # to its first tensor, times `beta`
    in_place: bool = False
    overwrites: bool = False  # in place, whatever was there before
    maybe_random: bool = False
    for_each: bool = False
    keeps_statistics: bool = False  # writes running_mean and running_var without raising their version
    rectifies: bool = False  # its derivative jumps where its result changes sign
    copies: bool = False  # maybe to the host, and without waiting
    exposes: bool = False  # hands out the tensor's address, as Triton's launcher asks it to
    adds_hook: bool = False  # that gets the tensor's gradient
    is_foreign: bool = False  # another library's kernel, which may write any tensor without raising its version
    writes: frozenset[str] = frozenset()  # the parameters that such a kernel says it writes
    only_converts: bool = False  # its arguments say no more than its result's dtype and device do


@functools.lru_cache(maxsize=8192)
def describe(func: Any) -> Operator:
    short = getattr(func, "__name__", type(func).__name__)
    if short == "__get__":
        short = getattr(getattr(func, "__self__", None), "__name__", "")
        is_ignored = short not in _TENSOR_PROPERTIES
        return Operator(f"torch.Tensor.{short}", ("input",), ignored=is_ignored, detaches=short == "data")
    if isinstance(func, REGISTERED_OPERATOR):
        return _describe_registered(func)
    home = getattr(func, "__module__", None) or ""
    if _IGNORED.fullmatch(short) or home.startswith("torch.distributed"):
        return Operator(short, ignored=True, exposes=short == "data_ptr", adds_hook=short == "register_hook")
    parameters, defaults = _signature(func, short)
    name = _full_name(func, short, home)
    wrappers = _wrappers(find(name), func) or ()
    return dataclasses.replace(_by_name(name, short), parameters=parameters, defaults=defaults, wrappers=wrappers)


def has_overloads(operator: Operator) -> bool:
    """Whether its parameters' names depend on the tensors that it is given."""
    return operator.name in _RECURRENCES


def parameters_of_call(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """Those of the overload that was called."""
    if not has_overloads(operator):
        return operator.parameters
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    if isinstance(second, torch.Tensor) and second.dtype == torch.int64:
        return ("data", "batch_sizes", *_OF_A_RECURRENCE)
    return ("input", *_OF_A_RECURRENCE, "batch_first")


def describe_replacement(name: str, func: Any) -> Operator:
    """For another library's function that stands where PyTorch's `name` was."""
    short = name.rpartition(".")[2]
    parameters, defaults = _signature(func, short)
    known = _by_name(name, short)
    return dataclasses.replace(known, parameters=parameters, defaults=defaults, ignored=bool(_IGNORED.fullmatch(short)))


@functools.lru_cache(maxsize=8192)
def operator_name(func: Any) -> str:
    """As `describe` names it, without the cost of its signature. Empty for a call that computes nothing."""
    short = getattr(func, "__name__", type(func).__name__)
    if isinstance(func, REGISTERED_OPERATOR):
        return "" if str(func).startswith("profiler.") else f"torch.ops.{func}"
    if short in ("__get__", "device") or (_IGNORED.fullmatch(short) and short not in ("backward", "grad")):
        return ""
    return _full_name(func, short, getattr(func, "__module__", None) or "")


def is_query(func: Any) -> bool:
    """Whether it gets or sets a tensor's attribute that no collector follows, such as `shape`."""
    is_accessor = type(func) is MethodWrapperType and type(func.__self__) is GetSetDescriptorType
    return is_accessor and func.__self__.__name__ not in _TENSOR_PROPERTIES


def _by_name(name: str, short: str) -> Operator:
    return Operator(
        name,
        escapes=short in _ESCAPES,
        shares=short in ("numpy", "__array__"),
        allocates=bool(re.fullmatch(r"(new_)?empty(_like|_strided|_permuted)?", short)),
        slices=short in ("narrow", "view", "select", "split", "chunk", "__getitem__"),
        detaches=short == "detach",
        adds_product=short in ("addmm", "baddbmm", "addbmm", "addmv", "addr"),
        in_place=bool(re.fullmatch(r".*[^_]_", short) or _IN_PLACE_METHODS.fullmatch(short)),
        overwrites=bool(_OVERWRITES.fullmatch(short)),
        maybe_random=bool(_MAYBE_RANDOM.search(short)),
        for_each=short.startswith("_foreach_"),
        keeps_statistics=short in ("batch_norm", "instance_norm"),
        rectifies=short.rstrip("_") in ("relu", "leaky_relu"),
        copies=short in ("to", "type", "cpu", "copy_", "_to_copy", "_foreach_copy_"),
        only_converts=short in ("to", "type", "cpu", *(device.type for device in devices.ACCELERATORS)),
    )


def _describe_registered(func: Any) -> Operator:
    name, parameters, written = schema_of(func)
    library, _, short = name.partition("::")
    return dataclasses.replace(
        _by_name(f"torch.ops.{library}.{short}", short),
        parameters=parameters,
        ignored=library in _IGNORED_LIBRARIES,
        maybe_random=True,
        is_foreign=library not in ("aten", "prims"),
        writes=written if library != "aten" else frozenset(),
    )


def _full_name(func: Any, short: str, home: str) -> str:
    if getattr(func, "__qualname__", "").startswith(("TensorBase.", "_TensorBase.", "Tensor.")):
        return f"torch.Tensor.{short}"
    if home == "torch.utils.backend_registration":  # it makes a plug-in's methods, such as `Tensor.npu`
        return f"torch.Tensor.{short}"
    for namespace in _NAMESPACES:
        name = short.removeprefix(namespace.rpartition(".")[2] + "_")
        if _wrappers(getattr(find(namespace), name, None), func) is not None:
            return f"{namespace}.{name}"
    return f"{'torch.nn.functional' if home == BUILT_IN_LAYERS.__name__ else home or 'torch'}.{short}"


def _wrappers(public: Any, func: Any, depth: int = 0) -> tuple[CodeType, ...] | None:
    """Those of other libraries that lie between what has a public name and `func`. None if it does not lead there."""
    if public is func or public is None or depth > _MAX_WRAPPERS:
        return () if public is func else None
    if isinstance(public, functools.partial):
        return _wrappers(public.func, func, depth + 1)
    if not inspect.isfunction(public):
        return _wrappers(inspect.getattr_static(public, "__wrapped__", None), func, depth + 1)
    if public.__code__.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep):
        return None
    held = [vars(public).get("__wrapped__"), *map(public.__globals__.get, public.__code__.co_names)]
    with contextlib.suppress(ValueError):  # an empty cell
        held += [cell.cell_contents for cell in public.__closure__ or ()]
    inner = (_wrappers(own, func, depth + 1) for own in held if callable(own) and own is not public)
    return next(((public.__code__, *found) for found in inner if found is not None), None)


@functools.cache
def stand_ins() -> dict[Any, Any]:
    """Functions with the signatures of PyTorch's. It is best asked for before a library has replaced any of those."""
    with warnings.catch_warnings(), contextlib.suppress(AttributeError, TypeError):  # a replacement without a name
        warnings.simplefilter("ignore")  # building the table touches deprecated names
        return torch.overrides.get_testing_overrides()
    return {}


def _signature(func: Any, short: str) -> tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]:
    """Names make f(x, 1) and f(x, dim=1) one call. Built-in functions have theirs in torch.overrides."""
    if short in _PARAMETERS:
        return _PARAMETERS[short], ()
    # The table is of the functions that had the public names when it was made, and those may be wrappers.
    public = find(_full_name(func, short, getattr(func, "__module__", None) or ""))
    stand_in = stand_ins().get(func) or (stand_ins().get(public) if isinstance(public, Hashable) else None)
    is_functional = inspect.isfunction(func) and not func.__qualname__.startswith(("Tensor", "_Tensor"))
    try:
        parameters = inspect.signature(func if is_functional or stand_in is None else stand_in).parameters
    except (TypeError, ValueError):
        return (), ()
    named = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    defaults = tuple((p.name, p.default) for p in named if isinstance(p.default, str | float))
    return tuple("input" if p.name == "self" else p.name for p in named if p.name != "out"), defaults
