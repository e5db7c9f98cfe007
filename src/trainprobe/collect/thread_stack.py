"""Where a thread stands, asked from another one."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any


def thread_stack(thread: int) -> dict[str, Any]:
    """The thread's stack, and the exception that it is handling: a `finally` may wait for ever in a barrier."""
    # Before Python 3.11.9, a collection inside these calls can deadlock the process.
    pauses = sys.version_info < (3, 11, 9) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        top = sys._current_frames().get(thread)
        error: Any = sys._current_exceptions().get(thread)
    finally:
        if pauses:
            gc.enable()
    error = error[1] if isinstance(error, tuple) else error
    handling = None
    if isinstance(error, Exception):
        words = next((word for word in error.args if isinstance(word, str)), "")  # str() could run the user's code
        text = f"{type(error).__name__}: {words[:400]}"
        handling = {"text": text, "stack": _frames(traceback.walk_tb(error.__traceback__))}
    return {"stack": _frames(traceback.walk_stack(top))[::-1] if top else [], "handling": handling}


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[list[object]]:
    return [[frame.f_code.co_filename, line or 0, frame.f_code.co_name] for frame, line in walk]
