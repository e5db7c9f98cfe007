"""All ranks on one timeline, in Perfetto's own format, which opens far larger traces than JSON does."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.exports.lanes import DRAWN, track_title
from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, PHASES, Events, Kind
from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.store.folder import RemoteFolder, open_folder

Location = str | os.PathLike[str]
_BEGIN, _END = 1, 2  # TrackEvent.Type
_NEW_STATE, _NEEDS_STATE = 1, 2  # TracePacket.SequenceFlags
_PACKETS_AT_ONCE = 20_000


def write_timeline(job: Job, location: Location) -> None:
    path = os.fspath(location)
    above, name = os.path.split(path if "://" in path else os.path.abspath(os.path.expanduser(path)))
    if name.lower().endswith((".json", ".gz", ".csv", ".db")):
        raise TrainprobeError(f"{path} could be a profile's own file; name one that ends in .pftrace")
    folder = open_folder(above)
    with os_errors(f"cannot write {path}", "choose another file"):
        if isinstance(folder, RemoteFolder):
            with tempfile.TemporaryFile() as file:
                write_perfetto(job, file)
                size = file.tell()
                file.seek(0)
                folder.upload(name, file, size, lambda: None)
        else:
            os.makedirs(above, exist_ok=True)
            with open(os.path.join(above, name), "wb") as file:
                write_perfetto(job, file)


def trace_message() -> Any:
    try:
        from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
    except Exception as error:  # protobuf has an error of its own for a release that is too old
        raise TrainprobeError('--perfetto needs its library; run `pip install "trainprobe[perfetto]"`') from error
    return Trace()


def write_perfetto(job: Job, file: BinaryIO) -> None:
    """Traces that follow each other in a file are one trace, so it is written in pieces."""
    writer = _Writer(file)
    for rank, source in job.sources:
        writer.add(cache.load_events(source), rank, list(job.ranks[rank].steps))
    writer.flush()


def _boundaries(events: Events, rows: Any) -> Iterator[tuple[int, int, int]]:
    """The time, the lane and the row of each beginning, or -1 for an end. Slices that do not nest get another lane."""
    lanes: list[list[int]] = []
    rows = rows[np.lexsort((-events.duration[rows], events.start[rows]))]
    for row, start, end in zip(rows.tolist(), events.start[rows].tolist(), events.end(rows).tolist(), strict=True):
        for lane in itertools.count():
            if lane == len(lanes):
                lanes.append([])
            ends = lanes[lane]
            while ends and ends[-1] <= start:
                yield ends.pop(), lane, -1
            if not ends or end <= ends[-1]:
                break
        ends.append(end)
        yield start, lane, row
    yield from ((end, lane, -1) for lane, ends in enumerate(lanes) for end in reversed(ends))


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._trace = file, trace_message()
        self._tracks: dict[tuple[object, ...], int] = {}
        self._sequence = self._rows_before = 0

    def flush(self) -> None:
        self._file.write(self._trace.SerializeToString())
        self._trace = trace_message()

    def _track(self, rank: int, name: str = "", lane: int = 0) -> int:
        if (rank, name, lane) not in self._tracks:
            process = self._track(rank) if name else 0
            uuid = self._tracks[rank, name, lane] = len(self._tracks) + 1
            descriptor = self._trace.packet.add(trusted_packet_sequence_id=self._sequence).track_descriptor
            descriptor.uuid = uuid
            if name:
                descriptor.name, descriptor.parent_uuid = name, process
            else:
                descriptor.process.pid, descriptor.process.process_name = rank + 1, f"rank {rank}"
        return self._tracks[rank, name, lane]

    def add(self, events: Events, rank: int, steps: list[int]) -> None:
        self._sequence += 1
        interned = self._trace.packet.add(trusted_packet_sequence_id=self._sequence, sequence_flags=_NEW_STATE)
        rows = events.rows(*DRAWN)
        rows = rows[np.isin(events.step[rows], steps)]
        for name in np.unique(events.name[rows]).tolist():
            interned.interned_data.event_names.add(iid=name + 1, name=events.strings[name])
        launched = np.zeros(len(events.kind), bool)
        launched[events.launch[events.launch >= 0]] = True
        is_work = events.is_a(*DEVICE_WORK)
        for track in np.unique(events.track[rows]).tolist():
            own = rows[events.track[rows] == track]
            title = track_title(events, track, is_device=bool(is_work[own].all()))
            for time, lane, row in _boundaries(events, own):
                uuid = self._track(rank, title, lane)
                packet = self._trace.packet.add(
                    timestamp=time, trusted_packet_sequence_id=self._sequence, sequence_flags=_NEEDS_STATE
                )
                event = packet.track_event
                event.track_uuid, event.type = uuid, _END if row < 0 else _BEGIN
                if row >= 0:
                    self._describe(event, events, row, row if launched[row] else int(events.launch[row]))
                if len(self._trace.packet) >= _PACKETS_AT_ONCE:
                    self.flush()
        self._rows_before += len(events.kind)

    def _describe(self, event: Any, events: Events, row: int, launch: int) -> None:
        event.name_iid = int(events.name[row]) + 1
        event.categories.append(Kind(events.kind[row]).name.lower())
        if launch >= 0:
            event.flow_ids.append(self._rows_before + launch + 1)
        if events.unit[row] == row or launch >= 0:
            notes = {
                "module": events.strings[events.module[row]],
                "source": events.strings[events.site[row]],
                "phase": PHASES[events.phase[row]],
                "shapes": events.details[events.detail[row]].shapes,
            }
            for name, text in notes.items():
                if text:
                    event.debug_annotations.add(name=name, string_value=text)
