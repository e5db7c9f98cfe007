"""Taking a call's arguments apart into tensors and plain values."""

from __future__ import annotations

import dataclasses
import json
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from trainprobe.collect.pytorch.ledger import dtype_name
from trainprobe.collect.pytorch.operators import Operator

Named = list[tuple[str, torch.Tensor]]

# These say how a result is computed or where it is put, not what it is.
_INCIDENTAL = {
    "device", "non_blocking", "pin_memory", "memory_format", "layout", "inplace", "copy", "requires_grad",
    "_stacklevel", "cudnn_enabled", "dtype", "generator",
}  # fmt: skip
_MAX_DEPTH = 6
_MAX_VALUES = 16
_MAX_TEXT = 200
to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def tensors_in(value: Any, name: str = "", found: Named | None = None, depth: int = 0) -> Named:
    """The tensors in a nest of sequences, mappings and dataclasses, each named by its place."""
    found = [] if found is None else found
    if isinstance(value, torch.Tensor):
        found.append((name, value))
        return found
    if depth >= _MAX_DEPTH:
        return found
    items: Any
    if isinstance(value, list | tuple):
        if len(value) > 64 and isinstance(value[0], numbers.Number | str):
            return found  # data, however long
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        items = vars(value).items()
    else:
        return found
    for key, item in items:
        tensors_in(item, f"{name}.{key}" if name else str(key), found, depth + 1)
    return found


def plain(value: Any, depth: int = 0) -> Any:
    """A value as JSON can hold it. A tensor leaves a placeholder, and an object its type's name."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)[:_MAX_TEXT]
    if isinstance(value, torch.Tensor):
        return "<tensor>"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return ":".join("" if end is None else str(plain(end)) for end in ends).removesuffix(":")
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        if len(value) > _MAX_VALUES:
            return f"<{len(value)} values>"
        return [plain(item, depth + 1) for item in value]
    return "..." if value is Ellipsis else f"<{type(value).__name__}>"


def split(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
    """A call's tensors, and its other arguments by name."""
    names = operator.parameters
    tensors: Named = []
    values = dict(operator.defaults)
    given = [(names[place] if place < len(names) else f"arg{place}", arg) for place, arg in enumerate(args)]
    for name, value in (*given, *kwargs.items()):
        if isinstance(value, torch.Tensor):
            tensors.append((name, value))
            values.pop(name, None)
            continue
        before = len(tensors)
        if isinstance(value, list | tuple | dict):
            tensors_in(value, name, tensors)
        if value is None or name in _INCIDENTAL or isinstance(value, torch.device | torch.dtype):
            values.pop(name, None)
        elif len(tensors) == before or len(tensors) - before != len(value):
            values[name] = plain(value)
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
