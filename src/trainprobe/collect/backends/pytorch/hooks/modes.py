"""A function mode's place on PyTorch's stack of modes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import torch
from torch.overrides import TorchFunctionMode

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def compiler_is_off() -> bool:
    """`torch.compile` still wraps what it is given then, but runs it as it is."""
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return True
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    is_disabled = getattr(sys.modules.get("torch._dynamo.config"), "disable", False)
    return bool(is_disabled) or getattr(stance, "stance", "") == "force_eager"


class PlacedMode(TorchFunctionMode):
    is_outer = False  # sees each call before our other modes do, and so may place them

    def place(self, on: bool) -> None:
        """Put the mode on this thread's stack, or take it off.

        Recording starts and stops inside the script's own `with` blocks, which pop whatever is on top.
        So the mode goes underneath, but above that of set_default_device, which insists on the bottom.
        """
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        stack = [mode for mode in reversed(stack) if mode is not self]
        if on:
            own = [place + 1 for place, mode in enumerate(stack) if self.is_outer and isinstance(mode, PlacedMode)]
            stack.insert(max([int(bool(stack) and hasattr(stack[0], "old_device")), *own]), self)
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)

    def is_placed(self) -> bool:
        return any(mode is self for mode in torch.overrides._get_current_function_mode_stack())
