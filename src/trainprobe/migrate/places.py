"""A place in a file that matters to the move, and the edits that would fix it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

from trainprobe.findings import Severity
from trainprobe.migrate.support import Release

Target = Literal["npu", "any"]


class Goal(NamedTuple):
    to: Target
    release: Release
    own_classes: frozenset[str] = frozenset()  # those of the project that define a `cuda` method
    device_names: frozenset[str] = frozenset()  # functions and constants that another file uses as a device


class Edit(NamedTuple):
    start: int
    end: int
    order: int  # among insertions at one offset
    text: str

    def shifted(self, by: int) -> Edit:
        return self._replace(start=self.start + by, end=self.end + by)


@dataclasses.dataclass
class Place:
    offset: int
    severity: Severity
    code: str
    message: str
    advice: str = ""
    op: str | None = None
    edits: list[Edit] = dataclasses.field(default_factory=list)
    asks: bool = False  # whether the device is CUDA
    needs_cuda: bool = False  # it fails on any other device, and has no edit

    def withhold(self, severity: Severity, code: str, why: str, advice: str) -> None:
        self.edits, self.severity, self.code, self.advice = [], severity, code, advice
        self.message = f"`{self.op}` {why}"


def apply(text: str, edits: Iterable[Edit]) -> str:
    pieces: list[str] = []
    done = 0
    for edit in sorted(set(edits)):
        if edit.start < done:
            raise ValueError("two edits overlap")
        pieces += text[done : edit.start], edit.text
        done = edit.end
    return "".join([*pieces, text[done:]])
