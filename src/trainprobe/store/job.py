"""What a launched job leaves beside its logs. docs/launch-format.md describes every field."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, TypeVar

import msgspec

from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.checksums import sealed_json
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import read_json

VERSION = 1
T = TypeVar("T")


@dataclasses.dataclass
class Frame:
    file: str
    line: int
    function: str = ""


@dataclasses.dataclass
class Clue:
    """A sign of failure in a log."""

    code: str
    text: str
    log: str = ""
    offset: int = 0
    log_line: int | None = None
    time: float | None = None
    rank: int | None = None
    was_caught: bool = False  # the script logged it itself
    stack: list[Frame] = dataclasses.field(default_factory=list)  # outermost first, as everywhere
    ended_script: bool = False  # PyTorch's hook for uncaught exceptions printed it


@dataclasses.dataclass
class Collective:
    group: str
    members: str  # as in 0-3,8
    number: int  # within the group, from 1
    op: str
    shape: list[int] | None = None
    dtype: str = ""
    step: int | None = None
    file: str = ""
    line: int = 0


@dataclasses.dataclass
class RankState:
    """All that is known of one process when the job has ended, or stands still."""

    rank: int | None
    attempt: str = ""
    host: str = ""
    log: str = ""
    log_bytes: int | None = None
    exit_code: int | None = None  # negative for a signal; None if it still ran when the job was stopped
    ended: float | None = None
    raised: float | None = None
    watched: bool = False  # whether a launcher saw how it ended
    frozen: str = ""  # "stopped", or "disk-sleep"
    oom_killed: bool = False
    clue: Clue | None = None
    handling: Clue | None = None  # an exception that is still on its way up
    step: int | None = None
    stack: list[Frame] = dataclasses.field(default_factory=list)
    last_operator: str = ""
    collectives: list[Collective] | None = None  # those called from Python
    flight: list[Collective] | None = None  # those that the framework's recorder saw
    first_bad_loss: int | None = None
    bad_loss_time: float | None = None
    memory: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # first and last reading, in bytes


@dataclasses.dataclass
class Ending:
    reason: str  # "succeeded", "failed", "stalled", "lost" or "interrupted"
    nodes: list[int] = dataclasses.field(default_factory=list)  # the lost ones
    ranks: str = ""  # and their ranks
    seconds: float = 0  # without progress
    signal: int = 0


@dataclasses.dataclass
class Node:
    node: int
    attempt: str  # its start on node 0's clock, and the same on every node
    world_size: int
    ranks: list[int]
    host: str = ""
    pid: int = 0
    command: list[str] = dataclasses.field(default_factory=list)
    engine: str = ""
    mode: str = ""
    ending: Ending | None = None
    others: list[RankState] = dataclasses.field(default_factory=list)  # a scheduler or engine that failed
    findings: list[Finding] | None = None  # these may rest on ranks whose logs are on other machines
    unfilled: dict[str, str] = dataclasses.field(default_factory=dict)  # a folder, and why it is empty


def save(path: str, content: dict[str, Any]) -> None:
    plain = json.loads(json.dumps({"version": VERSION, **content}, default=vars))
    Folder(os.path.dirname(path)).write(os.path.basename(path), sealed_json(plain), is_private=True)


def load(path: str, kind: type[T]) -> T:
    remedy = "delete it to diagnose from the logs alone"
    try:
        content = read_json(Folder(os.path.dirname(path)), os.path.basename(path))
        if (version := content.get("version")) == VERSION:
            loaded: T = msgspec.convert(content, kind)
            return loaded
        if not isinstance(version, int):
            raise ValueError("no version")
    except (TrainprobeError, ValueError, TypeError, RecursionError) as error:
        raise TrainprobeError(f"{path} is damaged; {remedy}") from error
    raise TrainprobeError(f"{path} has format version {version}; upgrade trainprobe, or {remedy}")
