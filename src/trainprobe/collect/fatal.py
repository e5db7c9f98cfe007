"""Telling the exception that ended a script from one that was only printed."""

from __future__ import annotations

import sys


def fatal_exception() -> BaseException | None:
    """Scripts and extensions also print errors that they survive. Those never reach the outermost frame."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error.__traceback__.tb_frame if error is not None and error.__traceback__ else None
    if outermost is None or outermost.f_back is not None:
        return None
    return error if outermost.f_code.co_name in ("<module>", "_run_module_as_main") else None
