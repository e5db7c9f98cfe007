"""The function mode through which API calls are seen, and its place on PyTorch's stack of modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainprobe.collect.pytorch.operators import describe
from trainprobe.collect.pytorch.recorder import Recorder

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


class RecordingMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.recorder: Recorder | None = None
        self.in_optimizer = False
        self.in_call = False  # what an operator does inside is its own affair

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or (recorder := self.recorder) is None:
            return func(*args, **kwargs)
        try:
            operator = describe(func)
        except Exception:  # an object of another library's that cannot be described goes unseen
            operator = None
        if operator is None or operator.ignored:
            return func(*args, **kwargs)
        if self.in_optimizer:
            result = func(*args, **kwargs)
            if type(result) is torch.Tensor:
                recorder.updates.dtypes.add(result.dtype)
            return result
        pending = recorder.guarded(recorder.api.before, operator, args, kwargs)
        self.in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_call = False
        if pending is not None:
            recorder.guarded(recorder.api.after, pending, result)
        return result

    def place(self, on: bool) -> None:
        """Put the mode on this thread's stack, or take it off.

        Recording starts and stops inside the script's own `with` blocks, which pop whatever is on top.
        So the mode goes underneath, but above that of set_default_device, which insists on the bottom.
        """
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        stack = [mode for mode in reversed(stack) if mode is not self]
        if on:
            stack.insert(int(bool(stack) and hasattr(stack[0], "old_device")), self)
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)

    def is_placed(self) -> bool:
        return any(mode is self for mode in torch.overrides._get_current_function_mode_stack())
