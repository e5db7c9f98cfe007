"""Collecting inside a `with` block."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator

from trainprobe.collect import attach
from trainprobe.collect.job import prepare_run
from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError, notify

Location = str | os.PathLike[str]
Selection = str | int | Iterable[int]


@contextlib.contextmanager
def collecting(name: str, settings: Settings, *, overwrite: bool) -> Iterator[bool]:
    """Yields whether the run is being written. `name` is the public function's."""
    if not any(framework in sys.modules or importlib.util.find_spec(framework) for framework in attach.FRAMEWORKS):
        raise TrainprobeError("recording needs PyTorch or MindSpore; install one in this environment")
    if attach.recording is not None:
        notify(f"this process is being recorded already; the inner trainprobe.{name}() does nothing")
        yield False
        return
    if not prepare_run(settings, None, overwrite=overwrite, rank=rank_in_job()):
        yield False
        return
    attach.start(settings)
    try:
        yield True
    except BaseException as error:
        attach.stop(error)
        raise
    attach.stop(None)


def rank_in_job() -> int | None:
    """Each process of a job prepares the same run, and must leave the others' folders alone."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    communication = sys.modules.get("mindspore.communication")
    if communication is not None and communication.GlobalComm.INITED:
        return int(communication.get_rank())
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return -1  # msrun's scheduler runs the script too, and owns no folder
    return int(node) if (node := os.environ.get("MS_NODE_ID", "")).isdecimal() else None
