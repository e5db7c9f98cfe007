"""Writing the step in progress when the process ends."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType


class Shutdown:
    """Calls `flush(failed)` at exit, and on SIGTERM while `guard_sigterm` is on."""

    def __init__(self, flush: Callable[[bool], None]) -> None:
        self._flush = flush
        atexit.register(self._at_exit)
        # A forked multiprocessing worker runs these, and no atexit handlers.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def cancel(self) -> None:
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self.guard_sigterm(False)

    def guard_sigterm(self, on: bool) -> None:
        """A script's own handler is left alone: if it exits, the exit handler flushes."""
        if threading.current_thread() is not threading.main_thread():
            return
        current = signal.getsignal(signal.SIGTERM)
        if on and current == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        elif not on and current == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _at_exit(self) -> None:
        self._flush(getattr(sys, "last_value", None) is not None or sys.exc_info()[1] is not None)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._on_sigterm:
            return  # a handler installed later is calling its predecessor, and decides what happens
        try:
            self._flush(True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
