"""A monitored job's ranks just now."""

from __future__ import annotations

import threading
import time
from typing import Any

from trainprobe.analysis.watch.heartbeats import open_source
from trainprobe.analysis.watch.watcher import Watcher
from trainprobe.store.folder import open_folder
from trainprobe.store.run.ending import read_endings
from trainprobe.store.run.metrics import find_attempts
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_LOOK_SECONDS = 0.8


class _Lookout:
    """The watcher counts looks, so several open pages must not make it look more often."""

    def __init__(self, path: str) -> None:
        self.watcher, self.lock, self.looked = Watcher(open_source([path])), threading.Lock(), 0.0


def state_of(path: str) -> str:
    """How the last attempt has ended, or `running`. A job that has no rank yet counts as running."""
    run = open_folder(path)
    if endings := read_endings(run, find_attempts(run)):
        return endings[max(endings)].how
    return "finished" if find_attempts(run) else "running"  # format version 1 kept no ending


def live(site: Site, side: str = "target") -> dict[str, Any]:
    path = site.path_of(Data.METRICS, side)
    lookout = site.remember("lookout", path, lambda: _Lookout(path))
    with lookout.lock:
        watcher, now = lookout.watcher, time.monotonic()
        if now - lookout.looked >= _LOOK_SECONDS:
            watcher.look(is_only_look=now - lookout.looked > 10 * _LOOK_SECONDS)
            lookout.looked = now
        return {
            "is_over": watcher.is_over,
            "ranks": [watcher.cluster.row(rank) for rank in sorted(watcher.cluster.heartbeats)],
            "findings": [f.to_json() for f in watcher.current() if f.evidence.get("source") != "monitor"],
        }
