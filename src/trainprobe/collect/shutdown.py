"""Noticing how the process ends, in time to write that and the step in progress."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from trainprobe.collect.callsite import is_standard
from trainprobe.collect.fatal import fatal_exception
from trainprobe.collect.patches import Patches
from trainprobe.common.redaction import Redactor
from trainprobe.store.run.ending import RankEnd
from trainprobe.version import PACKAGE_FOLDER


class Shutdown:
    """Calls `note(end)` and then `flush(failed)` at exit, and on SIGTERM while `guard_sigterm` is on."""

    def __init__(self, flush: Callable[[bool], None], note: Callable[[RankEnd], None] | None = None) -> None:
        self._flush, self._note = flush, note or (lambda end: None)
        self._pid: int | None = os.getpid()
        self._is_guarding = False
        atexit.register(self._at_exit)
        # A forked multiprocessing worker runs these, and no atexit handlers.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        self._patches = Patches()
        if note is not None:
            self._patches.set(os, "_exit", self._exit_wrapper(os._exit))

    def cancel(self) -> None:
        self._pid = None
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._patches.undo()
        self.guard_sigterm(False)

    def guard_sigterm(self, on: bool) -> None:
        """A script's own handler is left alone: if it exits, the exit handler flushes."""
        if not (on or self._is_guarding) or threading.current_thread() is not threading.main_thread():
            return
        self._is_guarding, current = on, signal.getsignal(signal.SIGTERM)
        if on and current == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        elif not on and current == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end(self, error: BaseException | None) -> None:
        """`error` is what ended the process, or the `with` block."""
        self._end(_end_by(error))

    def _end(self, end: RankEnd) -> None:
        if self._pid == os.getpid():
            try:
                self._note(end)
                self._flush(end.how != "finished")
            finally:
                self.cancel()

    def _at_exit(self) -> None:
        # A prompt goes on after an error, and keeps it.
        self.end(sys.exc_info()[1] or (None if hasattr(sys, "ps1") else fatal_exception()))

    def _exit_wrapper(self, original: Callable[[int], None]) -> Callable[[int], None]:
        def _exit(status: int) -> None:
            """Watchdogs leave a hung process this way, so nothing is flushed: that could wait for the device."""
            try:
                if self._pid == os.getpid():
                    self._note(RankEnd("exit" if status else "finished", time.time(), int(status)))
            finally:
                original(status)

        return _exit

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._on_sigterm:
            return  # a handler installed later is calling its predecessor, and decides what happens
        try:
            self._end(RankEnd("signal", time.time(), int(number)))
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _end_by(error: BaseException | None) -> RankEnd:
    now = time.time()
    if isinstance(error, SystemExit):
        if not error.code:
            return RankEnd("finished", now)
        if error.__context__ is None:
            return RankEnd("exit", now, error.code if isinstance(error.code, int) else 1)
        error = error.__context__  # the script, or `torch.multiprocessing`, has turned it into an exit code
    if error is None or isinstance(error, GeneratorExit):
        return RankEnd("finished", now)
    if isinstance(error, KeyboardInterrupt):
        return RankEnd("signal", now, int(signal.SIGINT))
    # The message is left out, since it may quote the job's data.
    places = [(frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [(file, line) for file, line in places if not (is_standard(file) or file.startswith(PACKAGE_FOLDER))]
    file, line = ([place for place in places if "-packages" not in place[0]] or places or [("", 0)])[-1]
    return RankEnd("exception", now, 0, type(error).__name__, file, line, Redactor().source_line(file, line))
