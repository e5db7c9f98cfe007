"""A rank's side of a watcher's order. The heartbeat's thread reads it, and the training thread carries it out."""

from __future__ import annotations

import json
from collections.abc import Callable

from trainprobe.common.spans import covers
from trainprobe.store.folder import Folder
from trainprobe.store.run import live
from trainprobe.store.run.live import Answer, Order, Stack

_DEEPEST = 100


class Orders:
    def __init__(self, run: Folder, worker: Folder, rank: int, stack: Callable[[], Stack]) -> None:
        self.answer: Answer | None = None
        self._run, self._worker, self._rank, self._stack = run, worker, rank, stack
        self._last_read = self._read()  # an earlier attempt's
        self._seen: set[str] = set()
        self._waiting: Order | None = None
        self._running: Order | None = None

    def _read(self) -> bytes:
        try:
            return self._run.child(live.FOLDER).read(live.ORDER)
        except OSError:
            return b""

    def poll(self, step: int) -> None:
        if (data := self._read()) == self._last_read:
            return
        self._last_read = data
        order = live.verify(data, live.read_token(self._run))
        if order is None or order.id in self._seen or not covers(order.ranks, self._rank):
            return
        self._seen.add(order.id)
        if order.action == "stacks":
            stack = self._stack()[-_DEEPEST:]
            self._worker.write(f"stack{step}.json", json.dumps({"version": live.VERSION, "stack": stack}).encode())
            self.answer = Answer(order.id, "done", stack=stack)
        elif self._running is not None or self._waiting is not None:
            self.answer = Answer(order.id, "refused", "it is busy with an earlier request")
        else:
            self.answer, self._waiting = Answer(order.id, "accepted"), order

    def due(self, step: int, *, is_busy: bool) -> Order | None:
        """As a step begins. A profiler needs the step before its first to warm up, and is made one before that."""
        if (running := self._running) is not None and not is_busy and step >= running.first_step + running.steps:
            self.answer, self._running = Answer(running.id, "done"), None
        if (order := self._waiting) is None or step < order.first_step - 2:
            return None
        if step > order.first_step:
            self.answer = Answer(order.id, "refused", f"it was in step {step} already")
        else:
            self._running = order
        self._waiting = None
        return self._running
