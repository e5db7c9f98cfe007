"""What a check reports: rows, each with a level."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, Literal

Level = Literal["pass", "warning", "error"]
LEVELS: tuple[Level, ...] = ("error", "warning", "pass")


@dataclasses.dataclass
class Row:
    level: Level
    code: str
    message: str
    why: str = ""
    cells: dict[str, Any] = dataclasses.field(default_factory=dict)  # the item's own columns
    ranks: list[int] = dataclasses.field(default_factory=list)
    step: int | None = None
    file: str | None = None
    line: int | None = None


def worst(levels: Iterable[Level]) -> Level:
    return min(levels, key=LEVELS.index, default="pass")


def shown(value: Any, absent: str = "not set") -> str:
    text = (
        absent if value is None else value or '""' if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
    return text if len(text) <= 120 else f"{text[:117]}..."


def differs(name: str, bench: Any, cmp: Any, absent: str = "not set") -> str:
    return f"{name}: {shown(bench, absent)} in bench, {shown(cmp, absent)} in cmp"
