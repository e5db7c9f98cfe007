"""What a compiled function holds. Nothing inside a graph can be watched, so its cells are found from outside."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from mindspore import Parameter, amp, nn

from trainprobe.collect.backends.mindspore.names import OPTIMIZERS, children, is_wrapper, models_in, named_weights

SCALERS = (amp.DynamicLossScaler, amp.StaticLossScaler)
_MAX_DEPTH = 6


@dataclasses.dataclass
class Contents:
    models: list[nn.Cell] = dataclasses.field(default_factory=list)
    optimizers: list[Any] = dataclasses.field(default_factory=list)
    differentiated: list[Parameter] = dataclasses.field(default_factory=list)  # if it is a gradient function
    scales: list[Parameter] = dataclasses.field(default_factory=list)  # of the loss scalers
    takes_sens: bool = False

    @property
    def trains(self) -> bool:
        return bool(self.optimizers or self.differentiated)

    def weights(self) -> list[tuple[str, Any]]:
        return [(name, tensor) for model in self.models for _, name, tensor in named_weights(model)]


@dataclasses.dataclass
class GraphCall:
    name: str
    contents: Contents
    model: nn.Cell | None  # if this is a forward pass
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sens: Any


def contents_of(function: Any, owner: Any = None) -> Contents:
    """Through closures and the globals that the code names. `owner` is the object of a method."""
    contents, seen = Contents(), set[int]()

    def visit(value: Any, depth: int) -> None:
        if id(value) in seen or depth > _MAX_DEPTH:
            return
        seen.add(id(value))
        if isinstance(value, nn.TrainOneStepWithLossScaleCell):
            contents.scales.append(value.scale_sense)
        if isinstance(value, SCALERS):
            contents.scales.append(value.scale_value)
        elif isinstance(value, OPTIMIZERS):
            contents.optimizers.append(value)
        elif isinstance(value, nn.Cell) and not is_wrapper(value):
            contents.models += models_in(value)
        else:
            for inner in _reached(value):
                visit(inner, depth + 1)

    visit(owner, 0)
    visit(function, 0)
    if getattr(function, "__name__", "") == "after_grad":
        weights = _closure(function).get("weights")
        contents.differentiated = [weights] if isinstance(weights, Parameter) else list(weights or ())
        contents.takes_sens = bool(getattr(_closure(function).get("grad_"), "sens_param", False))
    return contents


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return found


def _reached(value: Any) -> list[Any]:
    if isinstance(value, nn.Cell):
        return [*(child for _, child in children(value)), *(v for v in vars(value).values() if isinstance(v, SCALERS))]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        is_own = not value.__code__.co_filename.startswith(nn.__path__[0].removesuffix("nn"))
        named = [value.__globals__.get(name) for name in value.__code__.co_names] if is_own else []
        return [*_closure(value).values(), *named]
    if getattr(type(value), "__ms_class__", False):  # marked with jit_class
        return list(vars(value).values())
    return []
