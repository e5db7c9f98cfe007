"""Noticing the forward pass of a script that calls no module: it begins where a bare weight is first used."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.modes import PlacedMode, is_compiling
from trainprobe.collect.backends.pytorch.operators import describe
from trainprobe.collect.backends.pytorch.record.api_calls import can_observe

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.session import Session

_SEARCHES = 3  # a job that goes on making modules' weights is not a script without modules


class FirstUseMode(PlacedMode):
    is_outer = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._in_modules: set[int] = set()
        self._searches = 0
        self._is_called = False

    def place(self, on: bool) -> None:
        if not self._is_called:  # PyTorch has taken it off for the call, and will put it back
            super().place(on)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        session = self._session
        if is_compiling():
            return func(*args, **(kwargs or {}))
        was_called, self._is_called = self._is_called, True
        try:
            if (
                session.awaits_forward_pass
                and torch.is_grad_enabled()
                and session.safely(self._uses_weight, func, args)
            ):
                session.safely(session.bare_weight_used)
            return func(*args, **(kwargs or {}))
        finally:
            self._is_called = was_called

    def _uses_weight(self, func: Any, args: tuple[Any, ...]) -> bool:
        with torch._C.DisableTorchFunction():
            weights = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad and arg.is_leaf]
            weights = [weight for weight in weights if not weight.is_meta]
        if not weights or not can_observe() or torch._C._current_graph_task_id() >= 0:
            return False
        try:
            operator = describe(func)
        except Exception:  # an object of another library's that cannot be described
            return False
        is_set_up = operator.in_place or operator.detaches or operator.allocates or operator.only_converts
        if operator.ignored or operator.escapes or is_set_up or operator.name.endswith("_like"):
            return False
        return self._session.thread is not None or not any(map(self._is_in_a_module, weights))

    def _is_in_a_module(self, weight: torch.Tensor) -> bool:
        if id(weight) not in self._in_modules and isinstance(weight, torch.nn.Parameter):
            if self._searches == _SEARCHES:
                return True
            self._searches += 1
            modules = (found for found in gc.get_objects() if issubclass(type(found), Module))
            self._in_modules = {id(own) for module in modules for own in vars(module).get("_parameters", {}).values()}
        return id(weight) in self._in_modules
