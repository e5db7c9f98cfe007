"""MindSpore's side of the pre-check."""

from __future__ import annotations

import importlib.resources
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mindspore

from trainprobe import devices
from trainprobe.common.workspaces import RESULTS
from trainprobe.replay.calls import Array, Call, Results, Unchecked
from trainprobe.replay.mindspore import formulas, fused, kernels
from trainprobe.replay.mindspore.allowed import LISTED

_CASTS = tuple(f"mindspore.Tensor.{name}" for name in ("float", "half", "bfloat16"))
_NO_KERNEL = re.compile(r"(?i)unsupported op|unregistered|not support|kernel select failed|only support")


class Backend:
    def __init__(self, references: Mapping[str, Callable[..., Any]], *, on_device: bool) -> None:
        self._users = dict(references)
        self._own = formulas.FORMULAS | fused.REFERENCES
        self._on_device = on_device
        self._device: str | None = None

    def has_device(self, device: str) -> bool:
        match = re.fullmatch(r"([a-z]+)(:\d{1,4})?", device)
        if not match or match[1] == "cpu":
            return device == "cpu"
        try:
            context = getattr(mindspore.device_context, devices.by_type(match[1]).mindspore_target.lower())
            return bool(context.is_available()) and int((match[2] or ":0")[1:]) < context.device_count()
        except (AttributeError, RuntimeError, ValueError):
            return False

    def refusal(self, op: str) -> str:
        if op in self._users or op in self._own or kernels.find(op, LISTED):
            return ""
        return "it is not a listed operator, and has no reference; register one with trainprobe.reference"

    def reproducer(self) -> bytes:
        files = importlib.resources.files(__package__)
        calling = files.joinpath("kernels.py").read_text().partition("\n")[2].strip()
        listed = textwrap.fill(" ".join(sorted(LISTED)), 120)
        script = files.joinpath("reproduce.py.txt").read_text()
        return script.replace("# KERNELS", calling).replace("# LISTED", listed).encode()

    def run(self, call: Call, inputs: Sequence[Array], gradients: Mapping[int, Array], device: str | None) -> Results:
        if self._device is None:
            kernels.start(device or "cpu")
            self._device = device or "cpu"
        if self._device != (device or "cpu"):
            raise Unchecked("MindSpore uses one device in a process; choose it with --device")
        # A float64 kernel may be missing, or a gradient's. The result is still worth judging without its gradient.
        widths = ("float64", "float32") if device is None else (None,)
        tries = [(width, seeds) for seeds in (gradients, {})[: 1 + (device is None)] for width in widths]
        failure: Exception = Unchecked(self.refusal(call.op))
        for function in self._functions(call.op, is_exact=device is None):
            for width, seeds in tries[: len(tries) if gradients else len(widths)]:
                try:
                    return _evaluate(function, call, inputs, seeds, width)
                except (RuntimeError, TypeError, ValueError, IndexError) as error:
                    failure = error
                    kernels.settle()
        if _NO_KERNEL.search(str(failure)) and not self._on_device:
            raise Unchecked("MindSpore has no kernel for it there; register one with trainprobe.reference") from failure
        raise failure

    def _functions(self, op: str, *, is_exact: bool) -> list[Callable[..., Any]]:
        """Those that may stand for the operator, the best first."""
        kernel, own = kernels.find(op, LISTED), self._own.get(op)
        if self._on_device:
            if kernel is None:
                raise Unchecked("its kernel cannot be called from a run; check the job online")
            return [kernel]
        if op in self._users:
            return [self._users[op]]
        if is_exact and op in _CASTS:
            return [lambda tensor: tensor.astype(mindspore.float64)]
        return [function for function in ([own or kernel] if is_exact else [kernel, own]) if function is not None]


def _evaluate(
    function: Callable[..., Any], call: Call, inputs: Sequence[Array], seeds: Mapping[int, Array], width: str | None
) -> Results:
    """With a `width`, every float has that type."""

    def widened(dtype: str) -> str:
        return width if width and dtype in kernels.FLOATS else dtype

    def make_call(tensors: list[Any]) -> Any:
        args, kwargs = call.rebuild(tensors, lambda name: kernels.dtype_of(widened(name)), None)
        returned, count = function(*args, **kwargs), RESULTS.get(call.op.removeprefix("mindspore.ops."))
        if count is None or not isinstance(returned, tuple):
            return returned
        return [*returned[:count], *[NotImplemented] * (len(returned) - count)]

    tensors = [kernels.to_tensor(values, widened(dtype)) for values, dtype in zip(inputs, call.dtypes, strict=True)]
    # MindSpore gives an integer input a gradient of zeros.
    wanted = [slot for slot in call.differentiated if call.dtypes[slot] in kernels.FLOATS]
    return Results(*kernels.evaluate(make_call, tensors, call.written, wanted, seeds, call.autocast))
