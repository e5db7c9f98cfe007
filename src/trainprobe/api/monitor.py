"""trainprobe.monitor and trainprobe.load_batch"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainprobe.api.block import Location, Selection, collecting
from trainprobe.collect.settings import MonitorOptions, Settings
from trainprobe.common.spans import parse_spans
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import open_folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json, read_manifest

if TYPE_CHECKING:
    from trainprobe.collect.monitor.batches import Pass


def monitor_settings(
    run: Location,
    ranks: Selection = "all",
    interval: int = 10,
    recordings: int = 3,
    *,
    save_batch: bool = False,
    light: bool = False,
) -> Settings:
    options = MonitorOptions("trainprobe.analysis.monitor.live:Observer", interval, recordings, save_batch, light)
    return Settings(os.fspath(run), [], parse_spans(ranks, "ranks"), monitor=options)


@contextlib.contextmanager
def monitor(
    run: Location,
    *,
    interval: int = 10,
    ranks: Selection = "all",
    recordings: int = 3,
    save_batch: bool = False,
    light: bool = False,
    overwrite: bool = False,
) -> Iterator[None]:
    """Monitor the training inside the `with` block, as `trainprobe monitor -o` would."""
    settings = monitor_settings(run, ranks, interval, recordings, save_batch=save_batch, light=light)
    with collecting("monitor", settings, overwrite=overwrite):
        yield


def load_batch(run: Location, step: int, *, rank: int = 0) -> Iterator[Pass]:
    """The forward passes of a step that `--save-batch` kept, each as `args`, `kwargs` and `targets`.

    As each is given, the random generators are set to what they were before it.
    """
    from trainprobe.collect.monitor.batches import replay_passes

    folder = open_folder(run)
    read_manifest(folder)
    worker = folder.child(f"rank{rank}")
    if not worker.exists():
        raise TrainprobeError(f"{folder.path} has no rank {rank}; name one that was monitored")
    framework = "mindspore" if read_json(worker, schema.WORKER).get("framework") == "mindspore" else "pytorch"
    try:
        copier = importlib.import_module(f"trainprobe.collect.backends.{framework}.monitor.batches").Copier()
    except ImportError as error:
        raise TrainprobeError(f"the batch is {framework}'s; install that framework to load it") from error
    return replay_passes(worker, step, copier)
