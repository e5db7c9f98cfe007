"""Collecting inside a `with` block."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator

from trainprobe.collect import attach
from trainprobe.collect.preparing import PreparedRun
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
    with contextlib.closing(PreparedRun(settings, None, overwrite=overwrite)) as prepared:
        if not prepared.is_written:
            yield False
            return
        attach.start(settings)
        try:
            yield True
        except BaseException as error:
            attach.stop(error)
            raise
        attach.stop(None)
