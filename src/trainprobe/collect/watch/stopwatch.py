"""The time that a step spends waiting for data, and for other ranks."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Activity = Literal["compute", "data", "communication"]
_MAX_EVENTS = 20_000  # pairs in a step, which may never end


class Stopwatch:
    """On an accelerator the host does not wait for a collective, so events on the stream time it."""

    def __init__(self) -> None:
        self.now: tuple[Activity, float] = "compute", time.monotonic()
        self.thread: int | None = None  # a thread that prefetches holds nothing up
        self.in_backward = False  # which has threads of its own
        self.device: Any = None  # torch.cuda, or its like
        self.wait_has_failed = False  # the last one for other ranks, as when one of them is gone
        self._seconds = {"data": 0.0, "communication": 0.0}
        self._events: list[tuple[Any, Any]] = []

    def begin(self, activity: Activity) -> Callable[[], None]:
        """Returns what ends it. Never raises."""
        if self.now[0] != "compute" or not (self.in_backward or self.thread == threading.get_ident()):
            return lambda: None
        began, handled = time.monotonic(), sys.exc_info()[1]
        self.now = activity, began
        first = self._event() if activity == "communication" else None

        def end() -> None:
            self.now = "compute", time.monotonic()
            if activity == "communication" and handled is None:
                self.wait_has_failed = isinstance(sys.exc_info()[1], RuntimeError)
            if first is None:
                self._seconds[activity] += self.now[1] - began
            elif (last := self._event()) is not None:
                self._events.append((first, last))

        return end

    def time(self, activity: Activity, run: Callable[[], T]) -> T:
        end = self.begin(activity)
        try:
            return run()
        finally:
            end()

    def _event(self) -> Any:
        if self.device is None or len(self._events) >= _MAX_EVENTS:
            return None
        with contextlib.suppress(Exception):
            if not self.device.is_current_stream_capturing():
                event = self.device.Event(enable_timing=True)
                event.record()
                return event
        return None

    @contextlib.contextmanager
    def behind_the_device(self) -> Iterator[None]:
        """The host catches up with its device here, and so is here while a collective waits for another rank."""
        before = self.now
        if self._events:
            self.now = "communication", time.monotonic()
        try:
            yield
        finally:
            self.now = before

    def take(self, activity: Activity) -> float:
        seconds, self._seconds[activity] = self._seconds[activity], 0.0
        if activity == "communication":
            events, self._events = self._events, []
            seconds += sum(first.elapsed_time(last) for first, last in events if last.query()) / 1000
        return seconds
