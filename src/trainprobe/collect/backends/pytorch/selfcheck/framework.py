"""PyTorch's tensors, models and ranks, as the checks need them."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import ARGUMENTS, autocast_dtype
from trainprobe.collect.backends.pytorch.fingerprints.arrays import from_numpy, to_numpy
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.names import TREE, unwrapped
from trainprobe.collect.backends.pytorch.operators import describe, is_query
from trainprobe.collect.backends.pytorch.randomness import TurnedOff, disable_dropout, rng_state, set_rng_state
from trainprobe.collect.backends.pytorch.record.tensor_registry import local, readable
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.patches import Patches
from trainprobe.collect.selfcheck.batch import mapped
from trainprobe.collect.selfcheck.framework import Framework, Observer, Refused, Values
from trainprobe.store.run.schema import Role

_SHARD_MARKS = (*internals.FLAT_WEIGHT_MARKS, internals.LOCAL_SHARD, "ds_id")


def function_name(function: type) -> str:
    return f"{function.__module__}.{function.__qualname__}".removeprefix("__main__.")


def modes_now(device: torch.device) -> Callable[..., AbstractContextManager[None]]:
    """What brings back autocast, and the default device."""
    dtype = autocast_dtype(device.type)
    defaults = [mode.device for mode in internals.function_modes() if type(mode).__name__ == "DeviceContext"]

    @contextlib.contextmanager
    def entered(*, casts: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for default in defaults[-1:]:
                stack.enter_context(default)
            is_on = casts and dtype is not None
            autocast = functools.partial(torch.autocast, device.type, cache_enabled=False)
            stack.enter_context(autocast(getattr(torch, str(dtype))) if is_on else without_autocast())
            yield

    return entered


def without_autocast() -> AbstractContextManager[object]:
    guard: AbstractContextManager[object] = internals.without_autocast()
    return guard


def generators_now(device: torch.device, own: list[torch.Generator]) -> Callable[[], bool]:
    states = {place: rng_state(place) for place in (torch.device("cpu"), device)}
    own_states = [generator.get_state() for generator in own]

    def set_back() -> bool:
        now = [*map(rng_state, states), *(generator.get_state() for generator in own)]
        for place, state in states.items():
            set_rng_state(state, place)
        for generator, state in zip(own, own_states, strict=True):
            generator.set_state(state)
        return not all(map(torch.equal, now, [*states.values(), *own_states]))

    return set_back


class PyTorch(Framework):
    tree, arguments, sites, arrays = TREE, ARGUMENTS, internals.SITES, torch

    def __init__(self) -> None:
        self.device = torch.device("cpu")  # of the latest batch
        self._communicates = False  # a pass of ours has

    def identity(self, tensor: Tensor) -> int:
        return id(getattr(tensor, internals.LOCAL_SHARD, tensor))

    def array(self, tensor: Tensor) -> Tensor | None:
        data = local(tensor)
        return data.detach() if readable(data) and not data.is_complex() else None

    def widened(self, array: Tensor) -> Tensor:
        return array.float()

    def constant(self, values: Values, beside: Tensor) -> Tensor:
        return from_numpy(values).to(beside.device)

    def to_host(self, array: Tensor) -> Values:
        is_narrow = array.is_floating_point() and array.dtype is not torch.float64
        return to_numpy(array.to("cpu", torch.float32 if is_narrow else array.dtype, copy=True))

    def like(self, values: Values, tensor: Tensor) -> Tensor:
        if not values.size:
            return tensor.new_empty(values.shape)
        return from_numpy(np.asarray(values)).to(tensor.device, tensor.dtype)

    def copy(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        return tensor.detach().to(getattr(torch, dtype) if dtype else tensor.dtype, copy=True)

    def overwrite(self, tensor: Tensor, source: Tensor) -> None:
        is_expanded = any(not step and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
        if not is_expanded:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(source)

    def share_memory(self, one: Tensor, other: Tensor) -> bool:
        return readable(local(one)) and readable(local(other)) and local(one).data_ptr() == local(other).data_ptr()

    @contextlib.contextmanager
    def unseen(self, *, keeps_modes: bool = False) -> Iterator[None]:
        autocast = contextlib.nullcontext() if keeps_modes else without_autocast()
        with internals.without_function_modes(), internals.undisturbed(), autocast:
            yield

    def noise(self, tensor: Tensor, seed: int) -> Tensor:
        dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
        state = rng_state(tensor.device)
        with torch.random.fork_rng([]):
            (torch.default_generator if tensor.is_cpu else getattr(torch, tensor.device.type)).manual_seed(seed)
            drawn = torch.randn_like(tensor, dtype=dtype)
        set_rng_state(state, tensor.device)
        return drawn

    def on_gradient(self, tensor: Tensor, callback: Callable[[Tensor], object]) -> bool:
        def arrived(gradient: Tensor | None) -> None:
            if gradient is not None:
                callback(gradient)

        if tensor.requires_grad and not tensor.is_leaf:
            tensor.register_hook(arrived)
        return tensor.requires_grad and not tensor.is_leaf

    def forward_of(self, model: Module) -> Callable[..., Any]:
        inner = unwrapped(model)
        forward = getattr(type(inner), "forward", None)
        return types.MethodType(forward, inner) if callable(forward) else lambda *args, **kwargs: None

    def modes(self, model: Module) -> Callable[[], AbstractContextManager[object]]:
        weights = (weight for *_, weight in TREE.named_weights(model) if not (weight.is_cpu or weight.is_meta))
        self.device = next((weight.device for weight in weights), self.device)
        modes = modes_now(self.device)

        @contextlib.contextmanager
        def entered() -> Iterator[None]:
            with torch.no_grad(), modes():
                yield

        return entered

    def generators(self, model: Module) -> Callable[[], bool]:
        held = (value for module, _ in TREE.walk(model).values() for value in vars(module).values())
        return generators_now(self.device, [value for value in held if isinstance(value, torch.Generator)])

    def advance_generators(self) -> None:
        with self.unseen():
            for device in {torch.device("cpu"), self.device}:
                torch.rand(1, device=device)

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        disable_dropout(patches := Patches())
        try:
            yield
        finally:
            patches.undo()
            TurnedOff.take()

    def set_training(self, module: Module, is_on: bool) -> None:
        module.training = is_on

    @contextlib.contextmanager
    def observed(self, observer: Observer, *, poisons: bool) -> Iterator[None]:
        def operator_called(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if is_query(func) or (operator := describe(func)).ignored:
                return func(*args, **kwargs)

            def run() -> Any:
                result = func(*args, **kwargs)
                is_poisoned = poisons and operator.allocates and result.is_floating_point() and readable(result)
                if is_poisoned:
                    result.detach().fill_(torch.nan)
                return result

            return observer.operator_called(operator.name, (args, kwargs), run)

        def collective_called(call: Call) -> None:
            self._communicates = True

        def module_called(call: Call, run: Run) -> Any:
            return observer.module_called(call.args[0], (call.args[1:], call.kwargs), run)

        def function_called(call: Call, run: Run) -> Any:
            return observer.operator_called(function_name(call.args[0]), call.args[1:], run)

        with Subscriptions() as subscriptions, FunctionMode(operator_called).placed(True):
            subscriptions.around(internals.MODULE_CALL, module_called)
            subscriptions.around(internals.FUNCTION, function_called)
            for hook in (internals.COLLECTIVE, internals.FUNCTIONAL_COLLECTIVE):
                subscriptions.before(hook, collective_called)
            yield

    def gradients(self, model: Module, forward: Callable[[], list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
        weights = {
            name: own for role, name, own in TREE.named_weights(model) if role is Role.PARAMETER and own.requires_grad
        }
        with torch.enable_grad():
            outputs = [output for output in forward() if output.requires_grad]
        seeds = [self.noise(output, place).to(output.dtype) for place, output in enumerate(outputs)]
        try:
            with without_autocast():
                gradients = torch.autograd.grad(outputs, list(weights.values()), seeds, allow_unused=True)
        except Exception as error:  # as from a reentrant checkpoint, which gives no gradients for chosen weights
            raise Refused(type(error).__name__) from error
        return ((name, own) for name, own in zip(weights, gradients, strict=True) if own is not None)

    @contextlib.contextmanager
    def reloaded(self, holder: Any) -> Iterator[None]:
        try:
            # On the host, where there is room for a copy.
            state = holder.state_dict()
            saved = mapped(state, lambda _, own: own.detach().to("cpu", copy=True) if type(own) is Tensor else own)
            del state
            yield
            # Those who save only some weights load them like this.
            holder.load_state_dict(saved, **({"strict": False} if isinstance(holder, Module) else {}))
        except Exception as error:
            raise Refused(type(error).__name__) from error

    def most(self, number: int) -> int:
        if not (distributed.is_available() and distributed.is_initialized()):
            return int(number)
        on_host = "gloo" in distributed.get_backend() or self.device.type == "cpu"
        vote = torch.tensor([int(number)], dtype=torch.int32, device="cpu" if on_host else self.device)
        distributed.all_reduce(vote, distributed.ReduceOp.MAX)
        return int(vote)

    def is_sharded(self, model: Module) -> bool:
        is_wrapped = any(type(module).__name__.startswith(("FSDP", "FullySharded")) for module in model.modules())
        marks = (hasattr(weight, mark) for weight in model.parameters() for mark in _SHARD_MARKS)
        return self._communicates or is_wrapped or any(marks)
