"""Asking running ranks for a profile, a recording or their stacks."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable
from typing import Literal

from trainprobe.analysis.watch.heartbeats import Cluster, Source
from trainprobe.common.spans import Spans, covers, format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.run import live
from trainprobe.store.run.live import Answer, Heartbeat, Order

_POLL_SECONDS = 0.25
_HEARTBEATS_TO_ARRIVE = 3  # the newest heartbeat is one old, and the order takes another to be read
_HEARTBEATS_TO_ANSWER = 6
_HEARTBEATS_OF_SILENCE = 300  # writing a large trace stops the heartbeat


class Request:
    def __init__(
        self, source: Source, action: Literal["profile", "record", "stacks"], steps: int, ranks: Spans
    ) -> None:
        if not 1 <= steps <= live.MAX_STEPS:
            raise TrainprobeError(f"--{action} {steps} is out of range; ask for 1 to {live.MAX_STEPS:,} steps")
        if (token := source.token) is None:
            raise TrainprobeError(f"the job's token cannot be read; ask as its owner, or set {live.TOKEN_VARIABLE}")
        self._source, self._cluster = source, Cluster()
        self._cluster.update(source.heartbeats())
        running = self._cluster.running()
        chosen = [heartbeat for heartbeat in running if covers(ranks, heartbeat.rank)]
        if not chosen:
            remedy = f"choose from rank {format_spans(p.rank for p in running)}" if running else "ask while it trains"
            raise TrainprobeError(f"{'none of these ranks' if running else 'no rank of the job'} is running; {remedy}")
        self.ranks = sorted(heartbeat.rank for heartbeat in chosen)
        self.order = Order(secrets.token_hex(8), action, ranks, max(map(_reachable_step, chosen)), steps)
        self.answers: dict[int, Answer] = {}
        source.send(live.sign(self.order, token))

    def wait(self, on_progress: Callable[[int], None]) -> list[Finding]:
        """Until each rank has done it, refused, ended or kept silent."""
        began, open_ranks, cluster = time.monotonic(), set(self.ranks), self._cluster
        failures: dict[str, list[int]] = {}
        while open_ranks:
            time.sleep(_POLL_SECONDS)
            cluster.update(self._source.heartbeats())
            for rank in sorted(open_ranks):
                heartbeat = cluster.heartbeats[rank]
                if heartbeat.answer is not None and heartbeat.answer.order == self.order.id:
                    self.answers[rank] = heartbeat.answer
                if (reason := self._outcome(heartbeat, cluster.now - began)) is not None:
                    open_ranks.remove(rank)
                    failures.setdefault(reason, []).append(rank)
            on_progress(min(cluster.heartbeats[rank].step for rank in self.ranks))
        self.done = failures.pop("", [])
        return [
            Finding("error", "request-failed", f"rank {format_spans(ranks)} {reason}", rank=min(ranks))
            for reason, ranks in failures.items()
        ]

    def _outcome(self, heartbeat: Heartbeat, waited: float) -> str | None:
        """Why it failed; empty if it is done, and None if it may yet be."""
        answer, order = self.answers.get(heartbeat.rank), self.order
        if answer is not None and answer.status != "accepted":
            return f"refuses: {answer.reason}" if answer.status == "refused" else ""
        if heartbeat.state != "running":
            is_done = answer is not None and heartbeat.step >= order.first_step + order.steps
            return "" if is_done else "ended before those steps were over"
        if answer is None and waited > _HEARTBEATS_TO_ANSWER * heartbeat.interval:
            if self._cluster.silence(heartbeat.rank) > _HEARTBEATS_TO_ARRIVE * heartbeat.interval:
                return "does not answer: its process is stopped or dead"
            return f"ignores the request: its token differs from {live.TOKEN_VARIABLE} or RUN/live/token"
        is_silent = self._cluster.silence(heartbeat.rank) > _HEARTBEATS_OF_SILENCE * heartbeat.interval
        return "has stopped sending heartbeats" if is_silent else None


def _reachable_step(heartbeat: Heartbeat) -> int:
    """One that the rank has not begun when the order reaches it, even if it speeds up by half."""
    seconds = heartbeat.pace.step if heartbeat.pace is not None else max(heartbeat.step_age, 0.1)
    return heartbeat.step + 2 + math.ceil(_HEARTBEATS_TO_ARRIVE * heartbeat.interval / max(seconds, 1e-4))
