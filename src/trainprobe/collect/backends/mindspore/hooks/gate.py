"""What every hook passes through: it says whether a call is the job's own, and keeps our errors from the job."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainprobe.collect.backends.mindspore.internals import jit_context, synchronise
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.hooks import Call, Handler, Run
from trainprobe.collect.session import BaseSession


class Gate:
    def __init__(self, session: BaseSession[Recorder]) -> None:
        self._session = session
        self.thread: int | None = None
        self.depth = 0  # of cell calls
        self.jobs_error: Exception | None = None  # an operator's, which a wait of ours was told of
        self.muted = 0  # what an operator, a graph or an optimizer does inside is its own affair
        self.on_inner_operator: Callable[[Call], None] | None = None  # told of those, while it is set

    @property
    def is_recorders_own(self) -> bool:
        return (recorder := self._session.recorder) is not None and recorder.is_working

    def guarded(self, handler: Handler) -> Handler:
        def handle(call: Call, run: Run) -> Any:
            if self.muted or self.thread not in (None, threading.get_ident()) or jit_context() or self.is_recorders_own:
                return run()
            return self._session.around((handler,), call, run)

        return handle

    def synchronise(self) -> None:
        try:
            synchronise()
        except Exception as error:  # an operator of the job has failed, and only this wait is told
            self.jobs_error = error
            raise

    def muting(self, run: Run) -> Run:
        def muted() -> Any:
            with self.mute():
                return run()

        return muted

    @contextlib.contextmanager
    def mute(self) -> Iterator[None]:
        self.muted += 1
        try:
            yield
        finally:
            self.muted -= 1

    def safely(self, method: Callable[..., Any], *args: Any) -> Any:
        with self.mute():
            return self._session.safely(method, *args)
