"""A run's metrics as CSV and for TensorBoard."""

from __future__ import annotations

import csv
import os
import time
from typing import Any

from trainprobe.analysis.monitor.replicas import Frames
from trainprobe.report.tables import csv_text
from trainprobe.store.run.metrics import Frame

_NOT_PLOTTED = ("sampled", "unfinished", "losses", "weight.size", "point.checksum", "point.generator", "point.rms")


class CsvExport:
    """Every rank's values."""

    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        self._file = open(path, "w", newline="", encoding="utf-8-sig")  # noqa: SIM115
        self._rows = csv.writer(self._file)
        self._rows.writerow(["attempt", "step", "rank", "metric", "name", "value"])

    def __call__(self, attempt: int, frames: Frames, whole: Frame) -> None:
        for rank, frame in frames.items():
            for metric in frame.metrics:
                first = attempt, frame.step, rank, csv_text(metric)
                self._rows.writerows((*first, csv_text(name), f"{v:.10g}") for name, v in frame.named(metric).items())
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class BoardExport:
    """The whole job's values, with each weight's gradient in sampled steps only."""

    def __init__(self, folder: str) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._events: Any = event_pb2
        os.makedirs(folder, exist_ok=True)
        self._writer: Any = EventFileWriter(folder, flush_secs=5)
        self._attempt = -1

    def __call__(self, attempt: int, frames: Frames, whole: Frame) -> None:
        if attempt != self._attempt:  # it hides the steps that an earlier attempt or export logged
            self._attempt, restart = attempt, self._events.SessionLog(status=self._events.SessionLog.START)
            self._writer.add_event(self._events.Event(wall_time=time.time(), step=whole.step, session_log=restart))
        event = self._events.Event(wall_time=time.time(), step=whole.step)
        for metric in whole.metrics:
            if metric not in _NOT_PLOTTED and (whole.is_sample or not metric.startswith("gradient.")):
                for name, value in whole.named(metric).items():
                    event.summary.value.add(tag=f"{metric}/{name}" if name else metric, simple_value=value)
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
