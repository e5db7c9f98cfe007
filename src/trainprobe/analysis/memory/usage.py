"""One rank's memory, whatever recorded it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from trainprobe.findings import Finding
from trainprobe.store.run.memory import Notes, Timeline
from trainprobe.store.run.metrics import Frame


@dataclasses.dataclass
class Usage:
    rank: int
    timelines: dict[int | None, Callable[[], Timeline]]  # by step; another tool's file is one timeline of no step
    frames: Callable[[], Iterable[Frame]] = tuple
    notes: Notes = dataclasses.field(default_factory=Notes)
    world_size: int = 1
    failed_steps: list[int | None] = dataclasses.field(default_factory=list)
    figures: dict[str, int] = dataclasses.field(default_factory=dict)  # that only this kind of file has
    findings: list[Finding] = dataclasses.field(default_factory=list)  # about the files

    @property
    def kept_steps(self) -> list[int]:
        return [step for step in self.timelines if step is not None]
