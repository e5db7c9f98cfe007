"""Signals that ask a training to stop. They are held back until it has saved."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType

from trainprobe.errors import notify
from trainprobe.train.progress import Step

# A scheduler warns of the time limit with SIGUSR1 or SIGUSR2. They count only where they would kill the process.
_ALWAYS, _UNLESS_HANDLED = ("SIGTERM", "SIGINT", "SIGHUP"), ("SIGUSR1", "SIGUSR2")
_SAME_PRESS_SECONDS = 0.05  # a terminal and a wrapper may both pass one Ctrl-C on
_UNWIND_SECONDS = 1.0
_LEAST_PATIENCE = 60.0


class Stopped(BaseException):
    """The training has saved, and the signal may now take its course."""

    def __init__(self, number: int, steps: list[Step]) -> None:
        super().__init__(number)
        self.number, self.steps = number, steps

    def deliver(self) -> None:
        """Returns only if the program's own handler does. An exit, unlike the signal, lets collectors write."""
        if signal.getsignal(self.number) in (signal.SIG_DFL, signal.SIG_IGN):
            raise SystemExit(128 + self.number)
        signal.raise_signal(self.number)


class StopRequest:
    def __init__(self, is_shown: bool) -> None:
        self.number = 0
        self._is_shown = is_shown
        self._first_interrupt: float | None = None
        self._held: set[int] = set()
        self.expect(0)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() > self._first_interrupt + _SAME_PRESS_SECONDS:
                raise KeyboardInterrupt
        if not self.number and self._is_shown:
            again = "; press Ctrl-C again to quit without saving" * (number == signal.SIGINT)
            notify(f"{signal.Signals(number).name}: saving at the end of this step{again}")
        self.number = self.number or number

    @contextlib.contextmanager
    def tolerating_lost_output(self) -> Iterator[None]:
        """The signal may have ended the terminal too, or the `tee` that read the output."""
        try:
            yield
        except (OSError, SystemExit):  # rich exits on a closed pipe
            if not self.number:
                raise

    @contextlib.contextmanager
    def listening(self, *, has_peers: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for name in (name for name in (*_ALWAYS, *_UNLESS_HANDLED) if hasattr(signal, name)):
                    handler = signal.getsignal(number := getattr(signal, name))
                    if handler == signal.SIG_DFL or (name in _ALWAYS and callable(handler)):
                        stack.callback(signal.signal, number, signal.signal(number, self._note))
                        self._held.add(number)
                if has_peers:
                    stack.enter_context(self._watching_from_a_thread())
            yield

    def expect(self, seconds: float) -> None:
        """The next stretch of work, which is known to take about so long."""
        self._since, self._patience = time.monotonic(), max(_LEAST_PATIENCE, 5 * seconds)

    @contextlib.contextmanager
    def _watching_from_a_thread(self) -> Iterator[None]:
        """Python runs no handler while it waits for another rank, and that rank may be dead."""
        reader, writer = socket.socketpair()
        reader.settimeout(1)
        writer.setblocking(False)
        has_left = threading.Event()
        threading.Thread(target=self._watch, args=(reader, has_left), name="trainprobe-signals", daemon=True).start()
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            has_left.set()
            signal.set_wakeup_fd(previous)
            writer.close()

    def _watch(self, reader: socket.socket, has_left: threading.Event) -> None:
        heard: dict[int, float] = {}
        with reader:
            while not has_left.is_set():
                with contextlib.suppress(TimeoutError):
                    for number in filter(self._held.__contains__, reader.recv(64)):
                        is_again = time.monotonic() > heard.setdefault(number, time.monotonic()) + _SAME_PRESS_SECONDS
                        if number == signal.SIGINT and is_again and not has_left.wait(_UNWIND_SECONDS):
                            os._exit(128 + number)
                for number, when in heard.items():
                    if time.monotonic() > max(when, self._since) + self._patience:
                        notify(f"the other ranks have not answered for {self._patience:.0f} s; quitting without saving")
                        os._exit(128 + number)
