"""PyTorch's side of the pre-check."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.resources
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainprobe import devices
from trainprobe.replay.calls import Array, Call, Results, Unchecked
from trainprobe.replay.pytorch import allowed, fused, grouped

_CASTS = tuple(f"torch.Tensor.{name}" for name in ("float", "half", "bfloat16"))
_TRANSFERS = tuple(f"torch.Tensor.{device.type}" for device in (devices.CPU, *devices.ACCELERATORS))


class Backend:
    def __init__(self, references: Mapping[str, Callable[..., Any]], *, on_device: bool) -> None:
        self._references = {**fused.REFERENCES, **grouped.REFERENCES, **references}
        self._on_device = on_device
        warnings.simplefilter("ignore")

    def has_device(self, device: str) -> bool:
        match = re.fullmatch(r"([a-z]+)(?::(\d{1,4}))?", device)
        if not match or (kind := devices.by_type(match[1])) not in devices.ACCELERATORS:
            return device == "cpu"
        kind.import_plugin()
        module = kind.torch_module()
        return module is not None and module.is_available() and int(match[2] or 0) < module.device_count()

    def refusal(self, op: str) -> str:
        if op in self._references or op in _TRANSFERS or allowed.find(op):
            return ""
        return "it is not a listed operator, and has no reference; register one with trainprobe.reference"

    def reproducer(self) -> bytes:
        return importlib.resources.files("trainprobe.replay").joinpath("reproduce.py.txt").read_bytes()

    def run(self, call: Call, inputs: Sequence[Array], gradients: Mapping[int, Array], device: str | None) -> Results:
        is_exact, place = device is None, torch.device(device or "cpu")
        function = self._function(call.op, place, is_exact)
        tensors = []
        for slot, (values, dtype) in enumerate(zip(inputs, call.dtypes, strict=True)):
            tensor = _from_array(values).to(place, _constant(dtype, is_exact))
            tensors.append(_strided(tensor, call.strides[slot]) if self._on_device and slot in call.strides else tensor)
        leaves = {slot: tensors[slot].requires_grad_() for slot in call.differentiated if gradients}
        is_in_place = re.fullmatch(r".*([^_]_|__i\w+__)", call.op) or call.kwargs.get("inplace") or "out" in call.kwargs
        for slot in range(len(tensors)) if is_in_place or call.op in self._references else call.written:
            tensors[slot] = tensors[slot].clone()
        args, kwargs = _arguments(call, tensors, place, is_exact)
        torch.set_default_dtype(torch.float64 if is_exact else torch.float32)
        devices.by_type(place.type).allow_reduced_precision(torch, bool(call.reduced_precision))
        autocast = contextlib.nullcontext()
        if call.autocast and not is_exact:
            autocast = torch.autocast(place.type, _constant(call.autocast, False))
        with autocast:
            returned = _tensors_in(function(*args, **kwargs))
        # A call on lists that works in place returns nothing, and is recorded as returning its first input.
        outputs = [*returned, *(tensors[slot] for slot in call.written)] or tensors[:1]
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if leaves and all(place < len(outputs) and outputs[place].requires_grad for place in gradients):
            seeds = [_from_array(values).to(outputs[at].device, outputs[at].dtype) for at, values in gradients.items()]
            roots = [outputs[at] for at in gradients]
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
        by_slot = {slot: _to_array(tensor) for slot, tensor in zip(leaves, found, strict=True) if tensor is not None}
        return Results([_to_array(tensor) for tensor in outputs], by_slot)

    def _function(self, op: str, device: torch.device, is_exact: bool) -> Callable[..., Any]:
        if op in self._references and not self._on_device:
            return self._references[op]
        if op in _TRANSFERS or (is_exact and op in _CASTS):
            return lambda tensor, *args, **kwargs: tensor.to(device, torch.float64 if op in _CASTS else tensor.dtype)
        if function := allowed.find(op):
            return function
        if op not in self._references:
            raise Unchecked(self.refusal(op))
        try:  # the name is ours or the user's here, not merely the run's
            if op in grouped.HOMES:
                importlib.import_module(grouped.HOMES[op])
            if op.startswith("torch."):
                return functools.reduce(getattr, op.split(".")[1:], torch)
            module, _, name = op.rpartition(".")
            return getattr(importlib.import_module(module), name).apply
        except (ImportError, AttributeError) as error:
            raise Unchecked("its kernel is not loaded here; import it in a file for --references") from error


def _constant(name: str, is_exact: bool) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise Unchecked("an argument names no dtype, layout or memory format")
    return torch.float64 if is_exact and getattr(found, "is_floating_point", False) else found


def _arguments(
    call: Call, tensors: list[torch.Tensor], device: torch.device, is_exact: bool
) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = call.rebuild(tensors, functools.partial(_constant, is_exact=is_exact), device)
    kwargs.pop("pin_memory", None)
    if kwargs.get("device") is not None:
        kwargs["device"] = device
    if call.op == "torch.Tensor.to":
        args = [device if type(arg) in (str, int) else arg for arg in args]
    if call.op.endswith(".view") and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        raise Unchecked("it reads bits as another dtype, which has no higher precision")
    return args, kwargs


def _strided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Laid out as it was in the job, since kernels often go wrong only there. Overlapping layouts stay dense."""
    reach = 1
    for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor
        reach += stride * (size - 1)
    if reach > 8 * tensor.numel():
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


# Through buffers, which also works for a PyTorch built for NumPy 1 beside NumPy 2.
def _from_array(values: Array) -> torch.Tensor:
    dtype = getattr(torch, values.dtype.name)
    if not values.size:
        return torch.zeros(values.shape, dtype=dtype)
    return torch.frombuffer(np.ascontiguousarray(values), dtype=dtype).reshape(values.shape).detach()


def _to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.layout is not torch.strided or tensor.is_complex():
        raise Unchecked("its result is sparse or complex")
    tensor = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).contiguous()
    try:
        return tensor.numpy()
    except RuntimeError:
        values = np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
        _from_array(values).copy_(tensor)
        return values
