"""A progress bar for long work, on a command's terminal only. It has no thread, so the work may fork."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.1
_WIDTH = 30
_free_for = 0  # the process that may draw a bar now; of nested ones, the outermost is shown


def show_bars() -> None:
    global _free_for
    _free_for = os.getpid() if sys.stderr.isatty() else 0


@contextlib.contextmanager
def bar(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields the function that is told how much is done."""
    global _free_for
    if _free_for != os.getpid() or total < 2:
        yield lambda done: None
        return
    due, is_drawn = time.monotonic() + _QUIET_SECONDS, False

    def draw(done: int) -> None:
        nonlocal due, is_drawn
        if time.monotonic() > due:
            due, is_drawn = time.monotonic() + _REDRAW_SECONDS, True
            sys.stderr.write(f"\r[{'#' * (_WIDTH * done // total):<{_WIDTH}}] {done:,} of {total:,} {unit}\x1b[K")
            sys.stderr.flush()

    _free_for = 0
    try:
        yield draw
    finally:
        _free_for = os.getpid()
        if is_drawn:
            sys.stderr.write("\r\x1b[K")


def tracked(items: Collection[T], unit: str) -> Iterable[T]:
    def counting() -> Iterator[T]:
        with bar(len(items), unit) as draw:
            for done, item in enumerate(items):
                draw(done)
                yield item

    return counting() if _free_for else items
