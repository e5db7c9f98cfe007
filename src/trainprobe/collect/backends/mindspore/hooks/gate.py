"""What every hook passes through: it says whether a call is the job's own, and keeps our errors from the job."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from trainprobe.collect.backends.mindspore.releases import jit_context

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session

_RAISED = object()
Run = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Gate:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.thread: int | None = None
        self.depth = 0  # of cell calls
        self.jobs_error: Exception | None = None  # an operator's, which a wait of ours was told of
        self.muted = 0  # what an operator, a graph or an optimizer does inside is its own affair

    def hooked(self, hook: Callable[[Run, Args, Kwargs], Any], original: Run) -> Run:
        """An error of the hook's own ends the recording, and the job's call goes ahead."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.muted or self.thread not in (None, threading.get_ident()) or jit_context():
                return original(*args, **kwargs)
            if (recorder := self._session.recorder) is not None and recorder.is_working:
                return original(*args, **kwargs)
            outcome: list[Any] = []

            def run(*args: Any, **kwargs: Any) -> Any:
                outcome.append(_RAISED)
                outcome[0] = original(*args, **kwargs)
                return outcome[0]

            try:
                return hook(run, args, kwargs)
            except Exception as error:
                is_jobs = error is self.jobs_error or (recorder is not None and error is recorder.jobs_error)
                if is_jobs or (outcome and outcome[0] is _RAISED):
                    raise
                self._session.fail(error)
            return outcome[0] if outcome else original(*args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def mute(self) -> Iterator[None]:
        self.muted += 1
        try:
            yield
        finally:
            self.muted -= 1

    def safely(self, method: Run, *args: Any) -> Any:
        with self.mute():
            return self._session.safely(method, *args)
