"""Calling MindSpore's own kernels by their recorded names. The reproducer holds this text, so it stands alone."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

TARGETS = {"cpu": "CPU", "npu": "Ascend", "cuda": "GPU"}
FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*FLOATS, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_HOMES = {
    "ops": (ops, getattr(ops, "auto_generate", None), ops.operations.nn_ops, ops.operations._inner_ops),
    "mint": (mint, getattr(ops, "functional_overload", None)),
    "mint.nn.functional": (mint.nn.functional,),
    "mint.special": (getattr(mint, "special", None),),
    "mint.linalg": (getattr(mint, "linalg", None),),
    "Tensor": (Tensor,),
}


def spelling(name: str) -> str:
    """One for `log_softmax`, `LogSoftmaxExt` and their in-place forms."""
    return re.sub(r"^inplace|(?<=...)(view|ext|v\d)+$", "", name.lower().replace("_", ""))


def find(op: str, listed: Collection[str]) -> Callable[..., Any] | None:
    """None unless its `spelling` is listed: a run is data, and may name nothing else."""
    home, _, name = op.removeprefix("mindspore.").rpartition(".")
    if not op.startswith("mindspore.") or (home != "nn" and spelling(name) not in listed):
        return None
    if home == "nn":
        return functools.partial(_call_layer, name) if name in _LAYERS else None
    found = next((getattr(owner, name) for owner in _HOMES.get(home, ()) if hasattr(owner, name)), None)
    if isinstance(found, type):
        return functools.partial(_call_primitive, found) if issubclass(found, ops.Primitive) else None
    return found if callable(found) else None


def _call_primitive(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = {name: kwargs.pop(name) for name in inspect.signature(cls.__init__).parameters if name in kwargs}
    return cls(**settings)(*args, **kwargs)


def _convolution(cls: Any, weights: Mapping[str, Tensor], group: int, pad_mode: str, **spacing: Any) -> Any:
    outputs, inputs, *kernel = weights["weight"].shape
    spacing = {name: tuple(value) if isinstance(value, list) else value for name, value in spacing.items()}
    if cls is nn.Conv1d:  # it keeps its settings as those of a Conv2d of height 1
        spacing = {name: value[-1] if isinstance(value, tuple) else value for name, value in spacing.items()}
    size = kernel[-1] if cls is nn.Conv1d else tuple(kernel)
    return cls(inputs * group, outputs, size, pad_mode=pad_mode, group=group, has_bias="bias" in weights, **spacing)


def _batch_norm(cls: Any, weights: Mapping[str, Tensor], eps: float, momentum: float, training: bool) -> Any:
    return cls(weights["weight"].size, eps, float(momentum)).set_train(training)


def _layer_norm(cls: Any, weights: Mapping[str, Tensor], epsilon: float, begin_norm_axis: int) -> Any:
    return cls(
        weights["weight"].shape, begin_norm_axis, begin_norm_axis if weights["weight"].ndim > 1 else -1, epsilon=epsilon
    )


_LAYERS: dict[str, Callable[..., Any]] = {
    "Dense": lambda cls, weights: cls(*weights["weight"].shape[::-1], has_bias="bias" in weights),
    "Embedding": lambda cls, weights, **_: cls(*weights["weight"].shape),
    "LayerNorm": _layer_norm,
    "GroupNorm": lambda cls, weights, num_groups, eps: cls(num_groups, weights["weight"].size, eps),
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d"), _batch_norm),
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), _convolution),
    "Dropout": lambda cls, weights, p, training: cls(p=p).set_train(training),
    "GELU": lambda cls, weights, approximate: cls(approximate in (True, "tanh")),
    **dict.fromkeys(("LeakyReLU", "CrossEntropyLoss"), lambda cls, weights, **settings: cls(**settings)),
}
_ATTRIBUTES = {
    "weight": ("weight", "gamma", "embedding_table"),
    "bias": ("bias", "beta"),
    "running_mean": ("moving_mean",),
    "running_var": ("moving_variance",),
}


def _call_layer(name: str, /, *inputs: Tensor, **kwargs: Any) -> Any:
    """A new cell, with the call's tensors in the place of its own."""
    weights = {key: kwargs.pop(key) for key in _ATTRIBUTES if key in kwargs}
    cell = _LAYERS[name](getattr(nn, name), weights, **kwargs)
    for key, tensor in weights.items():
        vars(cell).update(dict.fromkeys(_ATTRIBUTES[key], tensor))
    return cell.construct(*inputs)


def dtype_of(name: str) -> Any:
    if name not in _DTYPES:
        raise NotImplementedError(f"it uses the type {name[:20]}")
    return getattr(mindspore, "bool_" if name == "bool" else name)


def to_tensor(values: Any, dtype: str) -> Tensor:
    if dtype == "bfloat16":
        return Tensor(np.array(values, np.float32, order="C")).astype(mindspore.bfloat16)
    return Tensor(np.array(values, dtype, order="C"), dtype_of(dtype))


def to_array(tensor: Tensor) -> Any:
    is_narrow = tensor.dtype in (mindspore.float16, mindspore.bfloat16)
    return np.array((tensor.astype(mindspore.float32) if is_narrow else tensor).asnumpy())


def _results_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [found for item in value for found in _results_in(item)]
    return [value] if isinstance(value, Tensor) or value is NotImplemented else []


def evaluate(
    call: Callable[[list[Tensor]], Any],
    inputs: Sequence[Tensor],
    written: Sequence[int],
    wanted: Sequence[int],
    seeds: Mapping[int, Any],
    autocast: str | None = None,
) -> tuple[list[Any], dict[int, Any]]:
    """The outputs and `written` inputs, and the gradients of the `wanted` inputs for the outputs' `seeds`.

    An output that the call gives as NotImplemented comes back as None.
    """
    outputs: list[Any] = []

    def forward(*leaves: Tensor) -> Any:
        tensors = list(inputs)
        for slot in written:
            tensors[slot] = Parameter(tensors[slot], name=f"input{slot}", requires_grad=False)
        for slot, leaf in zip(wanted, leaves, strict=False):
            tensors[slot] = leaf * 1  # the call may work in place, which a leaf does not allow
        for slot, tensor in enumerate(tensors) if autocast else ():
            tensors[slot] = tensor.astype(dtype_of(str(autocast))) if _name(tensor) == "float32" else tensor
        outputs[:] = [*_results_in(call(tensors)), *(tensors[slot] for slot in written)] or tensors[:1]
        if not leaves:
            return None
        # The gradient of this sum for each output is its seed, exactly.
        terms = [(outputs[at] * to_tensor(seed, _name(outputs[at]))).sum() for at, seed in seeds.items()]
        return functools.reduce(ops.add, (term.astype(mindspore.float32) for term in terms))

    def guarded(*leaves: Tensor) -> Any:
        try:
            return forward(*leaves)
        except Exception as error:  # raised through grad, it would leave MindSpore in the middle of a graph
            failures.append(error)
            return leaves[0].sum()

    gradients, failures = [], list[Exception]()
    if seeds and wanted:
        found = mindspore.grad(guarded, tuple(range(len(wanted))))(*(inputs[slot] for slot in wanted))
        gradients = _results_in(found)
        if failures:
            raise failures[0]
    else:
        forward()
    arrays = [None if output is NotImplemented else to_array(output) for output in outputs]
    return arrays, {slot: to_array(gradient) for slot, gradient in zip(wanted, gradients, strict=False)}


def _name(tensor: Tensor) -> str:
    return str(tensor.dtype).lower()


def start(device: str) -> None:
    """A process has one device, and chooses it before its first operator."""
    kind, _, number = device.partition(":")
    if number or mindspore.get_context("device_target") != TARGETS[kind]:
        mindspore.set_device(TARGETS[kind], int(number) if number else None)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        with contextlib.suppress(RuntimeError, ValueError):
            mindspore.device_context.cpu.op_tuning.threads_num(int(threads))
    settle()


def settle() -> None:
    """An operator's failure is raised at later calls too. Beside NumPy 2, the very first call fails."""
    for _ in range(8):
        with contextlib.suppress(Exception):
            one = to_tensor([1], "float32")
            to_array((one * one)[0])
            return
