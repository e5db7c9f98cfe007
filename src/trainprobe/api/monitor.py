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
    """Monitor the training inside the `with` block, as `trainprobe monitor -o` would.

    Args:
        run: A new folder or URL to write the run to.
        interval: The number of steps between two measurements of the layers.
        ranks: The ranks to monitor.
        recordings: After each of the first so many alarms, the next step is recorded in full.
        save_batch: Save the batch and the random generators' states of a step that raises an alarm.
        light: Collect only the loss and the step times, which is enough for `trainprobe watch`.
        overwrite: Replace `run` if it exists.
    """
    settings = monitor_settings(run, ranks, interval, recordings, save_batch=save_batch, light=light)
    with collecting("monitor", settings, overwrite=overwrite):
        yield


def load_batch(run: Location, step: int, *, rank: int = 0) -> Iterator[Pass]:
    """The forward passes of a step that `--save-batch` kept, each as `args`, `kwargs` and `targets`.

    Before each pass is yielded, the random generators are set to the states that they had before it.

    Args:
        run: The monitored run.
        step: The step that raised an alarm.
        rank: The rank whose batch to load.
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
        raise TrainprobeError(f"the batch was saved by {framework}; install that framework to load it") from error
    return replay_passes(worker, step, copier)
