"""Opening a run for the processes that will read its ranks."""

from __future__ import annotations

import os

from trainprobe.common.pools import OpenPool, local_pool
from trainprobe.store.folder import Folder
from trainprobe.store.run.reader import Run, find_workers, open_run


def open_for_pool(path: str | os.PathLike[str], executor: OpenPool | None) -> Run:
    """A cluster's workers have another working folder."""
    run = open_run(path)
    if executor not in (None, local_pool) and "://" not in run.folder.path:
        run.workers = find_workers(Folder(os.path.abspath(run.folder.path)))
    return run
