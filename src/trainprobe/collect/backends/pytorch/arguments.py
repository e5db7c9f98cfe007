"""Taking a call's arguments apart into tensors and plain values."""

from __future__ import annotations

import functools
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.internals import LOCAL_SHARD
from trainprobe.collect.backends.pytorch.operators import Operator, parameters_of_call
from trainprobe.collect.backends.pytorch.record.tensor_registry import PLAIN_TENSORS, dtype_name, readable
from trainprobe.collect.record.arguments import Arguments
from trainprobe.collect.record.arguments import to_json as to_json

Named = list[tuple[str, torch.Tensor]]

_INCIDENTAL = {
    "device", "non_blocking", "pin_memory", "memory_format", "layout", "inplace", "copy", "requires_grad",
    "_stacklevel", "cudnn_enabled", "dtype", "generator",
}  # fmt: skip
_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")  # autocast's functions do, from PyTorch 2.4
_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64"}
ARGUMENTS = Arguments(torch.Tensor, torch.dtype, dtype_name, frozenset(_INCIDENTAL), (torch.device, torch.dtype))
tensors_in, plain = ARGUMENTS.tensors_in, ARGUMENTS.plain


def split(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
    """A call's tensors, and its other arguments by name."""
    tensors, values = ARGUMENTS.split(parameters_of_call(operator, args, kwargs), operator.defaults, args, kwargs)
    return tensors, {} if operator.only_converts else values


def replay_text(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Named) -> str:
    """The call in the form that it is made again from, or "" if it cannot be."""
    strides = {}
    for slot, (_, tensor) in enumerate(tensors):
        # Of a DTensor only the local shard is recorded, on which the same call means something else.
        if type(tensor) not in PLAIN_TENSORS and (not readable(tensor) or hasattr(tensor, LOCAL_SHARD)):
            return ""
        if tensor.layout is not torch.strided or tensor.is_nested:
            return ""
        if not tensor.is_contiguous():
            strides[str(slot)] = tensor.stride()
    call = ARGUMENTS.encode(args, kwargs, tensors, _encode_constant)
    if call is None:
        return ""
    call["autocast"] = autocast_dtype(tensors[0][1].device.type) if tensors else None
    return to_json({**call, "strides": strides} if strides else call)


def _encode_constant(value: Any) -> dict[str, str]:
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return {"constant": str(value).rpartition(".")[2]}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, type) and value in _PYTHON_DTYPES:
        return {"constant": _PYTHON_DTYPES[value]}
    raise TypeError


@functools.cache
def _has_autocast(device: str) -> bool:
    return bool(torch.amp.is_autocast_available(device))


def autocast_dtype(device: str) -> str | None:
    if _TAKES_DEVICE:
        is_on = _has_autocast(device) and torch.is_autocast_enabled(device)
        return dtype_name(torch.get_autocast_dtype(device)) if is_on else None
    if device == "cpu":
        return dtype_name(torch.get_autocast_cpu_dtype()) if torch.is_autocast_cpu_enabled() else None
    return dtype_name(torch.get_autocast_gpu_dtype()) if torch.is_autocast_enabled() else None
