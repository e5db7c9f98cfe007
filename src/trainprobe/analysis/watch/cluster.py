"""The latest heartbeat of each rank, and how long ago it came. Nothing older is kept."""

from __future__ import annotations

import platform
import time
from collections.abc import Iterable
from typing import Any

from trainprobe.store.run.live import Heartbeat

_SKEW_SECONDS = 60


class Cluster:
    def __init__(self) -> None:
        self.heartbeats: dict[int, Heartbeat] = {}
        self.now = 0.0
        self._heard: dict[int, float] = {}
        self._host = platform.node()

    def update(self, heartbeats: Iterable[Heartbeat], now: float | None = None) -> None:
        """Silence is timed by the watcher's clock. Another node's is trusted only for a heartbeat's first sight."""
        wall, self.now = time.time(), time.monotonic() if now is None else now
        for heartbeat in heartbeats:
            if (earlier := self.heartbeats.get(heartbeat.rank)) is None:
                age = wall - heartbeat.time
                self._heard[heartbeat.rank] = self.now - max(
                    0, age if heartbeat.host == self._host or age > _SKEW_SECONDS else 0
                )
            elif earlier.time != heartbeat.time:
                self._heard[heartbeat.rank] = self.now
            self.heartbeats[heartbeat.rank] = heartbeat

    def silence(self, rank: int) -> float:
        return self.now - self._heard[rank]

    def running(self) -> list[Heartbeat]:
        return [heartbeat for heartbeat in self.heartbeats.values() if heartbeat.state == "running"]

    def row(self, rank: int) -> dict[str, Any]:
        heartbeat, pace = self.heartbeats[rank], self.heartbeats[rank].pace
        return {
            "rank": rank,
            "host": heartbeat.host,
            "state": heartbeat.state,
            "activity": heartbeat.activity,
            "step": heartbeat.step,
            "step_seconds": pace and pace.step,
            "data_seconds": pace and pace.data,
            "compute_seconds": pace and max(0, pace.own - pace.data),
            "communication_seconds": pace and pace.communication,
            "device_bytes": heartbeat.device_bytes,
            "host_bytes": heartbeat.host_bytes,
            "loss": heartbeat.loss,
            "alarms": heartbeat.alarm_count,
            "silent_seconds": round(self.silence(rank), 1),
        }
