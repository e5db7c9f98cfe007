"""Noticing the forward pass of a script that calls no module: it begins where a bare weight is first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.backends.pytorch.internals import PARAMETERS, can_observe, in_backward, without_function_modes
from trainprobe.collect.backends.pytorch.operators import describe
from trainprobe.collect.module_tree import instances_of

_SEARCHES = 3  # a job that goes on making modules' weights is not a script without modules


class FirstUse:
    def __init__(self, session: PassSession, is_in_script: Callable[[], bool]) -> None:
        self._session, self._is_in_script = session, is_in_script
        self._in_modules: set[int] = set()
        self._searches = 0

    def operator_called(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        is_due = session.awaits_forward_pass and self._is_in_script() and torch.is_grad_enabled()
        if is_due and session.safely(self._uses_weight, func, args):
            session.safely(session.bare_weight_used)
        return func(*args, **kwargs)

    def _uses_weight(self, func: Any, args: tuple[Any, ...]) -> bool:
        with without_function_modes():
            weights = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad and arg.is_leaf]
            weights = [weight for weight in weights if not weight.is_meta]
        if not weights or not can_observe() or in_backward():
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
            modules = instances_of(Module)
            self._in_modules = {id(own) for module in modules for own in vars(module).get(PARAMETERS, {}).values()}
        return id(weight) in self._in_modules
