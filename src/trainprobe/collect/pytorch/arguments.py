"""Taking a call's arguments apart into tensors and plain values."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from trainprobe.collect.arguments import Arguments
from trainprobe.collect.arguments import to_json as to_json
from trainprobe.collect.pytorch.ledger import dtype_name
from trainprobe.collect.pytorch.operators import Operator

Named = list[tuple[str, torch.Tensor]]

_INCIDENTAL = {
    "device", "non_blocking", "pin_memory", "memory_format", "layout", "inplace", "copy", "requires_grad",
    "_stacklevel", "cudnn_enabled", "dtype", "generator",
}  # fmt: skip
_ARGUMENTS = Arguments(torch.Tensor, torch.dtype, dtype_name, frozenset(_INCIDENTAL), (torch.device, torch.dtype))
tensors_in, plain = _ARGUMENTS.tensors_in, _ARGUMENTS.plain


def split(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
    """A call's tensors, and its other arguments by name."""
    tensors, values = _ARGUMENTS.split(operator.parameters, operator.defaults, args, kwargs)
    return tensors, {} if operator.only_converts else values


def replay_text(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Named) -> str:
    """The call in the form that a reproducer rebuilds it from, or "" if an argument has no such form."""
    slots = {id(tensor): slot for slot, (_, tensor) in reversed(list(enumerate(tensors)))}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": slots[id(value)]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if isinstance(value, slice):
            return {"slice": [encode(value.start), encode(value.stop), encode(value.step)]}
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            return {"constant": str(value).rpartition(".")[2]}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if value is Ellipsis:
            return {"ellipsis": None}
        if value is None or isinstance(value, numbers.Real | str):
            return plain(value)
        raise TypeError

    try:
        call = {"args": encode(args)["tuple"], "kwargs": {key: encode(item) for key, item in kwargs.items()}}
    except (TypeError, KeyError, RecursionError):
        return ""
    return to_json({**call, "autocast": autocast_dtype(tensors[0][1].device.type) if tensors else None})


def autocast_dtype(device: str) -> str | None:
    if hasattr(torch, "get_autocast_dtype"):
        known = torch.amp.is_autocast_available(device)
        return dtype_name(torch.get_autocast_dtype(device)) if known and torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return dtype_name(torch.get_autocast_cpu_dtype()) if torch.is_autocast_cpu_enabled() else None
    return dtype_name(torch.get_autocast_gpu_dtype()) if torch.is_autocast_enabled() else None
