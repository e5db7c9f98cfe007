"""The ranks' heartbeats as Prometheus metrics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from trainprobe.analysis.watch.heartbeats import Cluster
from trainprobe.store.run.live import Heartbeat

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_Reading = Callable[[Heartbeat], float | None]


def _paced(name: str) -> _Reading:
    return lambda heartbeat: None if heartbeat.pace is None else getattr(heartbeat.pace, name)


GAUGES: dict[str, tuple[str, _Reading]] = {
    "running": ("1 until the rank ends", lambda heartbeat: heartbeat.state == "running"),
    "failed": ("1 if it ended with an exception", lambda heartbeat: heartbeat.state == "failed"),
    "step": ("The step in progress", lambda heartbeat: heartbeat.step),
    "step_age_seconds": ("How long that step has lasted", lambda heartbeat: heartbeat.step_age),
    "step_seconds": ("The median of the last few steps", _paced("step")),
    "usual_step_seconds": ("The median of the longer past", _paced("usual_step")),
    "data_seconds": ("Of a step, waiting for batches", _paced("data")),
    "communication_seconds": ("Of a step, waiting in collectives", _paced("communication")),
    "own_seconds": ("Of a step, all but the communication", _paced("own")),
    "waiting_seconds": (
        "How long the collective in progress has lasted",
        lambda heartbeat: heartbeat.activity_age * (heartbeat.activity == "communication"),
    ),
    "capturing": (
        "1 while a profile, a recording or a checkpoint slows the rank",
        lambda heartbeat: heartbeat.is_capturing,
    ),
    "loss": (
        "The last step's; NaN if not finite",
        lambda heartbeat: heartbeat.loss if heartbeat.loss_is_finite else math.nan,
    ),
    "device_memory_bytes": ("The allocator's peak", lambda heartbeat: heartbeat.device_bytes),
    "host_memory_bytes": ("The process's resident size", lambda heartbeat: heartbeat.host_bytes),
    "alarms": ("How often the monitor's rules have fired", lambda heartbeat: heartbeat.alarm_count),
}


class _Snapshot:
    def __init__(self, cluster: Cluster, run: str) -> None:
        self._cluster, self._run = cluster, run.encode(errors="replace").decode()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cluster = self._cluster
        silence: tuple[str, _Reading] = (
            "Since the rank's last heartbeat",
            lambda heartbeat: cluster.silence(heartbeat.rank),
        )
        for name, (meaning, read) in (GAUGES | {"silent_seconds": silence}).items():
            family = GaugeMetricFamily(f"trainprobe_{name}", meaning, labels=["run", "rank", "host"])
            for heartbeat in cluster.heartbeats.values():
                if (value := read(heartbeat)) is not None:
                    family.add_metric([self._run, str(heartbeat.rank), heartbeat.host], float(value))
            yield family


def exposition(cluster: Cluster, run: str) -> bytes:
    return generate_latest(_Snapshot(cluster, run))  # type: ignore[arg-type, unused-ignore]
