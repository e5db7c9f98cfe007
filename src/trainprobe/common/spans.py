"""Sets of steps and ranks, written as in 0-2,10."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable

from trainprobe.errors import TrainprobeError

Spans = list[tuple[int, int]]


def parse_spans(selection: str | int | Iterable[int], what: str) -> Spans:
    """Read "0-2,10", "5-" or "all" as inclusive ranges."""
    if not isinstance(selection, str):
        selection = ",".join(map(str, selection)) if isinstance(selection, Iterable) else str(selection)
    spans = []
    for part in selection.lower().split(","):
        match = re.fullmatch(r"\s*(?:(all)|(\d{1,15})\s*(?:(-)\s*(\d{1,15})?)?)\s*", part)
        if match:
            first = int(match[2] or 0)
            last = int(match[4]) if match[4] else sys.maxsize if match[1] or match[3] else first
            spans.append((first, last))
        if part.strip() and (not match or spans[-1][0] > spans[-1][1]):
            spans = []
            break
    if not spans:
        raise TrainprobeError(
            f"cannot read {what} {selection[:60]!r}; write numbers from 0 and rising ranges, as in 0-2,10"
        )
    return spans


def parse_optional_spans(selection: str | int | Iterable[int] | None, what: str) -> Spans | None:
    return None if selection is None else parse_spans(selection, what)


def covers(spans: Spans, number: int) -> bool:
    return any(first <= number <= last for first, last in spans)


def shifted(selection: str, offset: int) -> str:
    """0-2,10 as 200-202,210. None falls below 0."""
    return re.sub(r"\d+", lambda number: str(max(0, int(number[0]) + offset)), selection)


def format_spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 10] as 0-2,10."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
