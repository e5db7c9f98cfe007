"""What `trainprobe memory` stores. docs/memory-format.md describes it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.store import parquet
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import STEP_FOLDER, check_version, damaged, read_object
from trainprobe.store.run.writer import write_json

VERSION = 1
FOLDER = "memory"
NOTES = "memory.json"
MARKER = "step.json"
MAX_ROWS = 20_000_000
KINDS = ("parameter", "gradient", "optimizer_state", "activation", "temporary", "communication", "other", "unknown")
Integers = NDArray[np.int64]


class Origin(NamedTuple):
    """Where blocks are allocated."""

    file: str
    line: int
    op: str

    def as_name(self) -> str:
        return f"{self.file}:{self.line}\t{self.op}"

    @classmethod
    def from_name(cls, name: str) -> Origin:
        match = re.fullmatch(r"(.*):(\d{1,9})\t([^\t]*)", name, re.DOTALL)
        return cls(match[1], int(match[2]), match[3]) if match else cls("", 0, name)


@dataclasses.dataclass(slots=True)
class Block:
    """One allocation. Its moments are ticks: rows of the timeline's events. It is live for born <= tick < died."""

    address: int
    bytes: int
    kind: str = "unknown"
    module: str | None = None
    phase: str = ""
    op: str = ""
    file: str = ""
    line: int = 0
    step: int = -1  # in which it was allocated
    born: int = 0  # 0 if it was there before
    died: int = -1  # the number of events, if it is there still
    freed_by: str = ""  # "backward" or "collector", if one of them
    first_use: int = -1
    last_use: int = -1
    last_forward_use: int = -1
    idle_from: int = 0  # the longest time between two uses
    idle_until: int = 0

    @property
    def origin(self) -> Origin:
        return Origin(self.file, self.line, self.op)


@dataclasses.dataclass(slots=True)
class ModuleCall:
    module: str
    begin: int
    end: int
    inputs: list[int]  # rows of the blocks


@dataclasses.dataclass
class Failure:
    """An out-of-memory error."""

    message: str = ""
    module: str | None = None
    phase: str = ""
    op: str = ""
    file: str = ""
    line: int = 0


@dataclasses.dataclass
class Facts:
    device: str = "cpu"
    step: int | None = None
    sees_uses: bool = False  # compiled code hides them
    failure: Failure | None = None
    stranded: int | None = None  # at the end: free, but in segments that are partly in use
    retries: int = 0  # how often the allocator has had to empty its cache


@dataclasses.dataclass
class Timeline:
    """One step of one device. Event 0 is the state before it; each other one allocates or frees."""

    facts: Facts
    time_ns: Integers
    allocated: Integers
    reserved: Integers  # zeros without a caching allocator
    phases: list[str]
    blocks: list[Block]  # in the order of their birth
    calls: list[ModuleCall] = dataclasses.field(default_factory=list)

    @property
    def peak_tick(self) -> int:
        tick = int(self.allocated.argmax())
        return tick or int(len(self.allocated) > 1 and self.allocated[1] == self.allocated[0])

    @property
    def peak(self) -> int:
        return int(self.allocated.max())

    def live_at(self, tick: int) -> list[Block]:
        return [block for block in self.blocks if block.born <= tick < block.died]

    def kinds_at(self, tick: int) -> dict[str, int]:
        sizes = dict.fromkeys(KINDS, 0)
        for block in self.live_at(tick):
            sizes[block.kind] += block.bytes
        sizes["unknown"] += max(0, int(self.allocated[tick]) - sum(sizes.values()))
        return sizes


@dataclasses.dataclass
class Holder:
    """What keeps the blocks of some origins alive."""

    path: str  # as in `history[...]`
    root: str  # where that path starts; empty if nothing that the program can reach holds them
    origins: list[str]  # the first is the tensor at the path's end, and the others are in its graph
    module: str | None = None
    has_graph: bool = False


@dataclasses.dataclass
class Notes:
    version: int = VERSION
    holders: list[Holder] = dataclasses.field(default_factory=list)
    state_is_sharded: bool = False


def total_of(spans: Sequence[tuple[int, int, int]], ticks: int) -> Integers:
    """At each tick, the bytes of the (first tick, tick after the last, bytes) that cover it."""
    changes = np.zeros(ticks + 1, np.int64)
    starts, stops, sizes = np.array(spans, np.int64).reshape(-1, 3).T
    stops = np.maximum(starts, stops)
    np.add.at(changes, starts, sizes)
    np.add.at(changes, stops, -sizes)
    return changes[:-1].cumsum()


def _schema(row: type) -> Any:
    types = {"int": pa.int64(), "str": pa.string(), "str | None": pa.string(), "list[int]": pa.list_(pa.int64())}
    return pa.schema({field.name: types[str(field.type)] for field in dataclasses.fields(row)})


_SCHEMAS = {
    "events": pa.schema({"time_ns": pa.int64(), "allocated": pa.int64(), "reserved": pa.int64(), "phase": pa.string()}),
    "blocks": _schema(Block),
    "calls": _schema(ModuleCall),
}


def write_timeline(memory: Folder, timeline: Timeline) -> None:
    folder = memory.child(f"step{timeline.facts.step}")
    columns: dict[str, list[Any]] = {
        "events": [timeline.time_ns, timeline.allocated, timeline.reserved, timeline.phases]
    }
    for name, rows in (("blocks", timeline.blocks), ("calls", timeline.calls)):
        columns[name] = [[getattr(row, column) for row in rows] for column in _SCHEMAS[name].names]
    for name, schema in _SCHEMAS.items():
        table = pa.Table.from_arrays(list(map(parquet.column, columns[name], schema.types)), schema=schema)
        parquet.write_table(folder, f"{name}.parquet", table, write_statistics=False)
    write_json(folder, MARKER, dataclasses.asdict(timeline.facts))


def _read_table(folder: Folder, name: str) -> Any:
    try:
        table = (
            parquet.read_table(folder, f"{name}.parquet", MAX_ROWS).select(_SCHEMAS[name].names).cast(_SCHEMAS[name])
        )
        table.validate(full=True)
        if any(table[column].null_count for column in table.column_names if (name, column) != ("blocks", "module")):
            raise ValueError("empty cells")
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise damaged(folder, f"{name}.parquet", error) from error
    return table


def read_facts(memory: Folder, step: int) -> Facts:
    return read_object(Facts, memory.child(f"step{step}"), MARKER)


def read_timeline(memory: Folder, step: int) -> Timeline:
    folder = memory.child(f"step{step}")
    events, blocks, calls = (_read_table(folder, name) for name in _SCHEMAS)
    timeline = Timeline(
        read_facts(memory, step),
        events["time_ns"].to_numpy(),
        events["allocated"].to_numpy(),
        events["reserved"].to_numpy(),
        events["phase"].to_pylist(),
        list(map(Block, *blocks.to_pydict().values())),
        list(map(ModuleCall, *calls.to_pydict().values())),
    )
    ticks, rows = len(events), range(len(blocks))
    if not (
        ticks
        and all(
            b.kind in KINDS and 0 <= b.born <= b.died <= ticks > max(b.first_use, b.last_use, b.idle_until)
            for b in timeline.blocks
        )
        and all(0 <= c.begin <= c.end < ticks and all(row in rows for row in c.inputs) for c in timeline.calls)
    ):
        raise damaged(folder, "blocks.parquet", "it does not fit the events")
    return timeline


def read_notes(memory: Folder) -> Notes:
    notes = read_object(Notes, memory, NOTES)
    check_version(memory.path, notes.version, VERSION)
    return notes


def kept_steps(memory: Folder) -> list[int]:
    matches = (re.fullmatch(STEP_FOLDER, name) for name in memory.names())
    return sorted(int(match[1]) for match in matches if match and MARKER in memory.child(match[0]).names())
