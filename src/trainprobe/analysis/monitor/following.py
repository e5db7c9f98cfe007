"""Following a running job from the process that wraps it: the rules that compare ranks, and the exports."""

from __future__ import annotations

import contextlib
import platform
import threading
from collections.abc import Iterator, Sequence

from trainprobe.analysis.monitor.analysis import Analysis, Listener
from trainprobe.analysis.monitor.live import tell
from trainprobe.errors import notify
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.metrics import find_attempts

_POLL_SECONDS = 5


def _has_work(run: Folder, listeners: Sequence[Listener]) -> bool:
    """Of the nodes that share a run, the first rank's follows it."""
    workers = find_attempts(run).get(0, {})
    if not workers or schema.WORKER not in (first := workers[min(workers)]).names():
        return False
    worker = read_json(first, schema.WORKER)
    return worker.get("host") == platform.node() and (bool(listeners) or worker.get("world_size") != 1)


@contextlib.contextmanager
def following(run: Folder, listeners: Sequence[Listener]) -> Iterator[None]:
    analysis, has_ended = Analysis(run, listeners, is_live=True), threading.Event()

    def follow() -> None:
        try:
            is_over = False
            while not is_over:
                is_over = has_ended.wait(_POLL_SECONDS)
                for finding in analysis.advance(is_over=is_over) if _has_work(run, listeners) else ():
                    tell(finding)
        except Exception as error:
            notify(
                f"the ranks are no longer compared and the metrics are no longer exported ({error}); training goes on"
            )

    thread = threading.Thread(target=follow, name="trainprobe", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
