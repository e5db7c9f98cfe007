"""Operators that a library has replaced in PyTorch's namespaces, as MindSpeed does."""

from __future__ import annotations

import functools
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.internals import BUILT_IN_FUNCTIONS, BUILT_IN_LAYERS, TENSOR_MODULE
from trainprobe.version import PACKAGE_FOLDER

_OWN_CODE = (
    os.path.dirname(torch.__file__) + os.sep,
    PACKAGE_FOLDER,
)


class Replacements:
    """A model may have bound such a function already, so it is diverted from within: its code is exchanged."""

    def __init__(self) -> None:
        self._diverted: list[tuple[types.FunctionType, types.FunctionType]] = []

    def divert(self, wrapper_of: Callable[[str, Callable[..., Any]], Callable[..., Any]]) -> None:
        """`wrapper_of` gets each one's full name, and a copy to call."""
        for name, function in _replaced_operators():
            code, closure = function.__code__, function.__closure__
            copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
            copy.__kwdefaults__ = function.__kwdefaults__
            function.__kwdefaults__ = {"_trainprobe": wrapper_of(name, copy)}
            function.__code__ = _forwarding_code(len(code.co_freevars))
            self._diverted.append((function, copy))

    def undo(self) -> None:
        while self._diverted:
            function, copy = self._diverted.pop()
            function.__code__, function.__kwdefaults__ = copy.__code__, copy.__kwdefaults__


def as_called(func: types.FunctionType) -> Any:
    """For a mode's handler. A method of tensors, or a function of `torch.nn.functional`, is looked up by its name for
    a mode. So once it is replaced, the mode is handed the replacement, and would run that a second time."""
    if (func.__globals__.get("__name__") or "").startswith(("torch.", "trainprobe.")):
        return func
    caller = sys._getframe(2)  # above the handler
    if caller.f_globals is not vars(torch.overrides):
        return _built_in_method(func) or func
    asker = caller.f_back
    if asker is None or asker.f_globals.get("__name__") not in ("torch.nn.functional", TENSOR_MODULE):
        return func
    return _function_of(asker.f_code) or func


@functools.lru_cache(maxsize=1024)
def _built_in_method(replacement: types.FunctionType) -> Any:
    names = (name for name, value in vars(torch.Tensor).items() if value is replacement)
    return next(filter(None, (getattr(torch.Tensor.__base__, name, None) for name in names)), None)


@functools.cache
def _function_of(code: types.CodeType) -> types.FunctionType | None:
    is_frozen = bool(gc.get_freeze_count())  # a job's gc.freeze() hides everything that it has imported
    gc.unfreeze()
    try:
        return next((found for found in gc.get_referrers(code) if type(found) is types.FunctionType), None)
    finally:
        if is_frozen:
            gc.freeze()


def _replaced_operators() -> Iterator[tuple[str, types.FunctionType]]:
    namespaces = (
        (torch.nn.functional, "torch.nn.functional", BUILT_IN_LAYERS),
        (torch, "torch", BUILT_IN_FUNCTIONS),
        (torch.Tensor, "torch.Tensor", torch.Tensor.__base__),
    )
    for owner, prefix, built_in in namespaces:
        for name, value in list(vars(owner).items()):
            if type(value) is not types.FunctionType or value.__code__.co_filename.startswith(_OWN_CODE):
                continue
            is_layer = owner is torch.nn.functional and (name == "cross_entropy" or hasattr(torch.ops.aten, name))
            if is_layer or hasattr(built_in, name):
                yield f"{prefix}.{name}", value


@functools.cache
def _forwarding_code(cells: int) -> types.CodeType:
    """Python wants new code to use as many cells as the function's closure has."""
    names = "".join(f"cell{number}," for number in range(cells))
    source = f"lambda {names}: lambda *args, _trainprobe, **kwargs: _trainprobe(*args, **kwargs) if True else ({names})"
    code: types.CodeType = eval(compile(source, __file__, "eval"))(*range(cells)).__code__
    return code
