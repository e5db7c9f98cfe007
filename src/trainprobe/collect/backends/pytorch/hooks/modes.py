"""The function mode, through which PyTorch shows the calls of its API."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch.overrides import TorchFunctionMode

from trainprobe.collect.backends.pytorch.hooks.replacements import as_called
from trainprobe.collect.backends.pytorch.internals import function_modes, is_compiling, set_function_modes

OperatorHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # makes the call, and returns its result


class FunctionMode(TorchFunctionMode):
    """PyTorch's stack of modes is the list of subscribers, since it follows a call onto the backward threads.

    An outer mode sees each call before our other modes do, and so may place them.
    """

    def __init__(self, handler: OperatorHandler, *, is_outer: bool = False) -> None:
        super().__init__()
        self._handler, self._is_outer = handler, is_outer
        self._is_called = False  # PyTorch has taken it off for a call, and will put it back

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        was_called, self._is_called = self._is_called, True
        try:
            return self._handler(as_called(func) if type(func) is FunctionType else func, args, kwargs or {})
        finally:
            self._is_called = was_called

    def place(self, on: bool) -> None:
        """Put the mode on this thread's stack, or take it off.

        Recording starts and stops inside the script's own `with` blocks, which pop whatever is on top.
        So the mode goes underneath, but above that of set_default_device, which insists on the bottom.
        """
        if self._is_called or on == self.is_placed():
            return
        stack = [mode for mode in function_modes() if mode is not self]
        if on:
            own = [place + 1 for place, mode in enumerate(stack) if self._is_outer and isinstance(mode, FunctionMode)]
            stack.insert(max([int(bool(stack) and hasattr(stack[0], "old_device")), *own]), self)
        set_function_modes(stack)

    def is_placed(self) -> bool:
        return any(mode is self for mode in function_modes())

    @contextlib.contextmanager
    def placed(self, on: bool) -> Iterator[None]:
        """For one stretch, which may be inside a call that PyTorch has taken the mode off for."""
        was_placed, was_called, self._is_called = self.is_placed(), self._is_called, False
        self.place(on)
        try:
            yield
        finally:
            self._is_called = False
            self.place(was_placed)
            self._is_called = was_called
