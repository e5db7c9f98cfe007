"""What `trainprobe profile` adds to the vendor's trace. docs/profile.md describes it."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import zlib

import msgspec

from trainprobe.errors import TrainprobeError
from trainprobe.store import checksums
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import RANK_FOLDER, damaged, read_json

VERSION = 1
WINDOW_FOLDER = r"profile(\d+)"
MARKER = "profile.json"
TRACE = "trace.json"
NOTES = "notes.json"

# A range is named by one of these and its subject, so that it reads well in any viewer.
MODULE = "module: "
PHASE = "phase: "
MARK = "mark: "
SPAN = "range: "
STEP = "ProfilerStep#"
SITE = " @ "  # between a subject and its file:line
MODEL = "(model)"  # the outermost module, whose path is empty

# The categories of the notes.
RANGE, SAMPLE, GC = "trainprobe_range", "trainprobe_sample", "GC"


@dataclasses.dataclass
class Window:
    """Consecutive steps of one rank."""

    version: int = VERSION
    steps: list[int] = dataclasses.field(default_factory=list)  # those that ran to their end
    event_cost_ns: float = 0.0  # what the profiler adds to the host's time for each event, at least
    plain_step_ns: int = 0  # what a step took just before the profiler was on; 0 if none was timed
    crc32: dict[str, int] = dataclasses.field(default_factory=dict)  # of the trace and the notes


def checksums_in(folder: str) -> dict[str, int]:
    found = {}
    for name in {TRACE, NOTES}.intersection(os.listdir(folder)):
        with open(os.path.join(folder, name), "rb") as file:
            blocks = iter(functools.partial(file.read, 1 << 20), b"")
            found[name] = functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
    return found


def check_files(folder: Folder, window: Window) -> None:
    """Of a local folder. A trace that the user has compressed has gzip's checksum."""
    for name, crc in checksums_in(folder.path).items() if window.crc32 else ():
        if crc != window.crc32.get(name, crc):
            raise damaged(folder, name, checksums.WRONG)


def read_window(folder: Folder) -> Window:
    try:
        window: Window = msgspec.convert(read_json(folder, MARKER), Window)
    except (ValueError, TypeError) as error:
        raise damaged(folder, MARKER, error) from error
    if not 0 <= window.event_cost_ns < 1e9:
        raise damaged(folder, MARKER, "event_cost_ns is no time")
    if window.version > VERSION:
        raise TrainprobeError(
            f"{folder.path} has format version {window.version}, and this trainprobe reads up to {VERSION}; "
            "upgrade trainprobe"
        )
    return window


def profiled_steps(run: Folder) -> dict[int, list[int]]:
    """Of each rank that has a folder."""
    steps: dict[int, list[int]] = {}
    for name in run.names():
        if match := re.fullmatch(RANK_FOLDER, name):
            rank = run.child(name)
            windows = [rank.child(name) for name in rank.names() if re.fullmatch(WINDOW_FOLDER, name)]
            finished = [read_window(window) for window in windows if MARKER in window.names()]
            steps.setdefault(int(match[1]), []).extend(step for window in finished for step in window.steps)
    return steps
