"""An uncaught exception, with the shapes and numbers that its frames held."""

from __future__ import annotations

import itertools
import os
import traceback
from typing import Any

from trainprobe.common.redaction import Redactor

_FRAMES = 40
_VARIABLES = 60
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.jit", "torch.fx")


def describe_exception(error: BaseException) -> dict[str, Any]:
    redactor = Redactor()
    frames = []
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-_FRAMES:]:
        described = ((str(name), _describe(value)) for name, value in list(frame.f_locals.items()))
        known = ((name, redactor.value(name, value)) for name, value in described if value is not None)
        file = frame.f_code.co_filename
        frames.append(
            {
                "file": os.path.abspath(file) if os.path.exists(file) else file,
                "line": line or 0,
                "function": frame.f_code.co_name,
                "source": redactor.source_line(file, line or 0),
                "variables": dict(itertools.islice(known, _VARIABLES)),
            }
        )
    message = "".join(traceback.format_exception_only(type(error), error))
    return {"message": redactor.text(message[:8192]).strip(), "frames": frames}


def compile_failure(error: BaseException) -> str:
    """PyTorch writes no file when it cannot build a graph; its account of that is in the exception."""
    if not any(kind.__module__.startswith(_COMPILERS) for kind in type(error).__mro__):
        return ""
    return Redactor().text("".join(traceback.format_exception(error)))


def _describe(value: Any) -> str | None:
    """No text, which may be data or a secret, and no tensor's values: its device may be the thing that failed."""
    kind = type(value)
    try:
        if kind in (bool, int, float):
            return repr(value)[:40]
        if kind.__module__.startswith(("torch", "mindspore", "numpy")) and hasattr(kind, "shape"):
            device = f" on {value.device}" if kind.__module__.startswith("torch") else ""
            return f"{kind.__name__} {list(value.shape)} {value.dtype}{device}"
    except Exception:
        return kind.__name__
    return None
