"""A monitored job's ranks just now."""

from __future__ import annotations

import threading
import time
from typing import Any

from trainprobe.analysis.watch.heartbeats import open_source
from trainprobe.analysis.watch.watcher import Watcher
from trainprobe.store.folder import open_folder
from trainprobe.store.run.ending import Ending, read_endings
from trainprobe.store.run.metrics import find_attempts
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_LOOK_SECONDS = 0.8


class _Lookout:
    """The watcher counts looks, so several open pages must not make it look more often."""

    def __init__(self, path: str) -> None:
        self.watcher, self.lock, self.looked = Watcher(open_source([path])), threading.Lock(), 0.0


def _ending_of(path: str) -> Ending | None:
    run = open_folder(path)
    return endings[max(endings)] if (endings := read_endings(run, find_attempts(run))) else None


def state(site: Site, side: str = "target") -> str:
    """How the last attempt has ended, or `running`. A job that has no rank yet counts as running."""
    if ending := _ending_of(path := site.path_of(Data.METRICS, side)):
        return ending.how
    return "finished" if find_attempts(open_folder(path)) else "running"  # format version 1 kept no ending


def live(site: Site, side: str = "target") -> dict[str, Any]:
    path = site.path_of(Data.METRICS, side)
    lookout = site.remember("lookout", path, lambda: _Lookout(path))
    with lookout.lock:
        watcher, now = lookout.watcher, time.monotonic()
        if now - lookout.looked >= _LOOK_SECONDS:
            watcher.look(is_only_look=now - lookout.looked > 10 * _LOOK_SECONDS)
            lookout.looked = now
        findings = [finding for finding in watcher.current() if finding.evidence.get("source") != "monitor"]
        rows = [watcher.cluster.row(rank) for rank in sorted(watcher.cluster.heartbeats)]
        is_over = watcher.is_over
    # Heartbeats cannot tell why all ranks are silent.
    if findings and findings[0].code == "job-silent" and (ending := _ending_of(path)) and ending.how != "running":
        findings = [ending.finding("error" if ending.how == "failed" else "warning", "the job", "See its log.")]
        is_over = True
    # Nor which silent rank was lost, and which the launcher then stopped.
    codes = [finding.code for finding in findings]
    if codes.count("stalled-rank") > 1 and "rank-failed" in codes and (ending := _ending_of(path)):
        findings.sort(key=lambda finding: (finding.code, finding.rank) != ("stalled-rank", ending.rank))
    return {"is_over": is_over, "ranks": rows, "findings": [finding.to_json() for finding in findings]}
