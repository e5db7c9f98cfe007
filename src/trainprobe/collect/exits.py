"""When each process of a job ends. A launcher stops all ranks once one is gone, and only the order tells which."""

from __future__ import annotations

import contextlib
import os
import selectors
import threading
import time

_LOOK_SECONDS = 1.0
_KEPT = 1000  # loaders start and end their workers in every epoch


class Exits:
    """It needs Linux 5.3. Elsewhere `times` stays empty."""

    def __init__(self, job: int) -> None:
        self._times: dict[str, float] = {}
        self._has_ended = False
        threading.Thread(target=self._watch, args=(job,), name="trainprobe-exits", daemon=True).start()

    def times(self) -> dict[str, float]:
        """By process id, once the job has ended."""
        self._has_ended = True
        return dict(self._times)

    def _watch(self, job: int) -> None:
        import psutil  # here, so that the job starts no later

        with selectors.DefaultSelector() as waiting, contextlib.suppress(psutil.Error, OSError, AttributeError):
            looked = 0.0
            while not self._has_ended:
                if time.monotonic() - looked >= _LOOK_SECONDS:
                    looked, known = time.monotonic(), {key.data for key in waiting.get_map().values()}
                    for pid in {child.pid for child in psutil.Process(job).children(recursive=True)} - known:
                        with contextlib.suppress(ProcessLookupError):
                            waiting.register(os.pidfd_open(pid), selectors.EVENT_READ, pid)
                ended, now = waiting.select(_LOOK_SECONDS), time.time()
                for key, _ in ended:
                    os.close(waiting.unregister(key.fd).fd)
                    self._times.setdefault(str(key.data), now)
                while len(self._times) > _KEPT:
                    del self._times[next(iter(self._times))]
