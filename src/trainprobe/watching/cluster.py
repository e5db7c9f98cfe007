"""The latest pulse of each rank, and how long ago it came. Nothing older is kept."""

from __future__ import annotations

import platform
import time
from collections.abc import Iterable
from typing import Any

from trainprobe.store.live import Pulse

_SKEW_SECONDS = 60


class Cluster:
    def __init__(self) -> None:
        self.pulses: dict[int, Pulse] = {}
        self.now = 0.0
        self._heard: dict[int, float] = {}
        self._host = platform.node()

    def update(self, pulses: Iterable[Pulse], now: float | None = None) -> None:
        """Silence is timed by the watcher's clock. Another node's is trusted only for a pulse's first sight."""
        wall, self.now = time.time(), time.monotonic() if now is None else now
        for pulse in pulses:
            if (earlier := self.pulses.get(pulse.rank)) is None:
                age = wall - pulse.time
                self._heard[pulse.rank] = self.now - max(
                    0, age if pulse.host == self._host or age > _SKEW_SECONDS else 0
                )
            elif earlier.time != pulse.time:
                self._heard[pulse.rank] = self.now
            self.pulses[pulse.rank] = pulse

    def silence(self, rank: int) -> float:
        return self.now - self._heard[rank]

    def running(self) -> list[Pulse]:
        return [pulse for pulse in self.pulses.values() if pulse.state == "running"]

    def row(self, rank: int) -> dict[str, Any]:
        pulse, pace = self.pulses[rank], self.pulses[rank].pace
        return {
            "rank": rank,
            "host": pulse.host,
            "state": pulse.state,
            "activity": pulse.activity,
            "step": pulse.step,
            "step_seconds": pace and pace.step,
            "data_seconds": pace and pace.data,
            "compute_seconds": pace and max(0, pace.own - pace.data),
            "communication_seconds": pace and pace.communication,
            "device_bytes": pulse.device_bytes,
            "host_bytes": pulse.host_bytes,
            "loss": pulse.loss,
            "alarms": pulse.alarm_count,
            "silent_seconds": round(self.silence(rank), 1),
        }
