"""A progress bar for long work, on a terminal only. It has no thread, so the work may fork."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0
_WIDTH = 30


@contextlib.contextmanager
def progress_line(unit: str) -> Iterator[Callable[[int, int], None]]:
    began, is_shown = time.monotonic(), False

    def show(done: int, total: int) -> None:
        nonlocal is_shown
        if sys.stderr.isatty() and time.monotonic() - began > _QUIET_SECONDS:
            is_shown = True
            sys.stderr.write(f"\r[{'#' * (_WIDTH * done // max(total, 1)):<{_WIDTH}}] {done:,} of {total:,} {unit}")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if is_shown:
            sys.stderr.write("\r\x1b[K")
