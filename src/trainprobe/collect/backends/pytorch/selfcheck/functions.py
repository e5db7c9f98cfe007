"""A call of a custom `autograd.Function`, kept so that it can be made again with other inputs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import plain
from trainprobe.collect.backends.pytorch.record.tensor_registry import PLAIN_TENSORS, readable
from trainprobe.collect.backends.pytorch.selfcheck.framework import (
    function_name,
    generators_now,
    modes_now,
    without_autocast,
)
from trainprobe.collect.hooks import Call, Subscriptions
from trainprobe.collect.selfcheck.derivatives import CustomFunction
from trainprobe.collect.selfcheck.framework import Refused

_REGISTERED = re.compile(
    "GeneratedBackwardFor_(.*?)(_default)?"
)  # the class that `torch.library` makes for an operator
_PLAIN = (type(None), bool, int, float, str, tuple, list, torch.dtype, torch.device, Tensor)


def name_of(function: type) -> str:
    return found[1] if (found := _REGISTERED.fullmatch(function.__name__)) else function_name(function)


def form_of(call: Call, *, is_alone: bool) -> Hashable:
    """None for a call that is not checked: one of PyTorch's own functions, or one that may need other ranks."""
    function, *args = call.args
    is_registered = bool(_REGISTERED.fullmatch(function.__name__))
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not torch.is_grad_enabled() or not any(map(_is_wanted, tensors)):
        return None
    if function.__module__.startswith(("torch.", "trainprobe.collect.")) and not is_registered:
        return None
    if not all(type(tensor) in PLAIN_TENSORS and readable(tensor) for tensor in tensors):
        return None
    if not (is_alone or is_registered or all(isinstance(arg, _PLAIN) for arg in args)):
        return None
    return tuple(
        (arg.shape[-1:], arg.dtype, arg.requires_grad) if isinstance(arg, Tensor) else str(plain(arg)) for arg in args
    )


def _is_wanted(tensor: Tensor) -> bool:
    """Megatron's kernels add a weight's gradient to `main_grad`, and return none."""
    return (
        tensor.requires_grad and tensor.is_floating_point() and tensor.numel() > 0 and not hasattr(tensor, "main_grad")
    )


def _refuse(call: Call) -> None:
    raise Refused("a collective")


class Function(CustomFunction):
    def __init__(self, call: Call, module: str) -> None:
        self._function, *args = call.args
        self._places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor) and arg.is_floating_point()]
        self._args = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
        self._kwargs, device = call.kwargs, args[self._places[0]].device
        self._modes, self._generators = modes_now(device), generators_now(device, [])
        code = getattr(self._function.forward, "__code__", None)
        names = [name for name in (code.co_varnames[: code.co_argcount] if code else ()) if name != "ctx"]
        super().__init__(
            name_of(self._function),
            module,
            internals.SITES.current(),
            [self._args[place] for place in self._places],
            [number for number, place in enumerate(self._places) if _is_wanted(args[place])],
            [names[place] if place < len(names) else str(place) for place in self._places],
        )

    @contextlib.contextmanager
    def _applied(self, inputs: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """The inputs as leaves, and the results."""
        leaves = [tensor.detach().requires_grad_(number in self.wanted) for number, tensor in enumerate(inputs)]
        given: dict[int, Any] = dict(enumerate(self._args)) | dict(zip(self._places, leaves, strict=True))
        is_own_type = all(one.dtype == other.dtype for one, other in zip(inputs, self.inputs, strict=True))
        self._generators()
        try:
            with Subscriptions() as subscriptions, torch.enable_grad():
                for hook in (internals.COLLECTIVE, internals.FUNCTIONAL_COLLECTIVE):
                    subscriptions.before(hook, _refuse)
                with self._modes(casts=is_own_type):
                    # A kernel may write into its arguments.
                    args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in given.values()]
                    result = self._function.apply(*args, **self._kwargs)
                results = result if isinstance(result, tuple | list) else [result]
                with without_autocast():
                    yield leaves, [own for own in results if isinstance(own, Tensor) and own.requires_grad]
        except Exception as error:
            raise Refused(type(error).__name__) from error

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        with self._applied(inputs) as (_, results):
            return [results[place].detach() for place in self._used(results)]

    def backward(self, inputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        with self._applied(inputs) as (leaves, results):
            torch.autograd.backward([results[place] for place in self._used(results)], [seed.clone() for seed in seeds])
            return [leaf.grad for leaf in leaves]

    def _used(self, results: list[Tensor]) -> list[int]:
        """Those that got a gradient in the job. A backward may ignore the others, such as attention's statistics."""
        return sorted(self.used) or list(range(len(results)))[:1]
