"""Telling what `compare` was given: recorded runs, monitored runs, msprobe's dumps or checkpoints."""

from __future__ import annotations

import enum
import os

from trainprobe.analysis.monitor.analysis import is_monitored
from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.detection import is_checkpoint
from trainprobe.formats.msprobe_dump import is_dump
from trainprobe.store.folder import Folder, open_folder
from trainprobe.store.run.schema import MANIFEST

Location = str | os.PathLike[str]


class Subject(enum.Enum):
    RUN = "a trainprobe run"
    DUMP = "an msprobe dump"
    CHECKPOINT = "a checkpoint"


def subject_of(bench: Location, target: Location | None) -> Subject:
    """What is none of them counts as the other's kind, whose reader then says what is wrong."""
    ours, theirs = recognise(bench), None if target is None else recognise(target)
    if ours and theirs and ours is not theirs:
        raise TrainprobeError(f"{bench} is {ours.value}, and {target} is {theirs.value}; name two of one kind")
    subject = ours or theirs or Subject.RUN
    for location in (bench, target):
        if subject is not Subject.RUN and "://" in os.fspath(location or ""):
            raise TrainprobeError(f"{subject.value} cannot be read from a URL; download {location}")
    return subject


def recognise(location: Location) -> Subject | None:
    path = os.path.expanduser(location)
    if "://" in path:
        return None
    if os.path.isfile(os.path.join(path, MANIFEST)):
        return Subject.RUN
    if is_dump(path):
        return Subject.DUMP
    return Subject.CHECKPOINT if is_checkpoint(path) else None


def monitored_pair(bench: Location, target: Location | None, *, has_mapping: bool) -> tuple[Folder, Folder] | None:
    """A monitored run's few recorded steps can still be compared with a recording, or with each other."""
    if target is None or subject_of(bench, target) is not Subject.RUN:
        return None
    runs = open_folder(bench), open_folder(target)
    if not all(map(is_monitored, runs)):
        return None
    if has_mapping:
        raise TrainprobeError("monitored runs are paired by their layers' names; leave the mapping out")
    return runs
