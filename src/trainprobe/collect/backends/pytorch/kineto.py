"""PyTorch's profiler library, which both the profiler and the memory tracker start."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def starting_quietly() -> Iterator[None]:
    """It reads its log level once, at its first start, and would print two lines at each start and stop."""
    is_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not is_set:
            del os.environ["KINETO_LOG_LEVEL"]
