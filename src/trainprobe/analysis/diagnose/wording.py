"""Ranks, collectives and places, as findings give them."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Sequence
from typing import Any

from trainprobe.analysis.diagnose.stacks import place_in, shown
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.store.job import Collective, Frame, RankState

_STACK_GROUPS = 20


def spans_of(ranks: Iterable[int | None]) -> str:
    return format_spans({rank for rank in ranks if rank is not None})


def name_ranks(ranks: Iterable[int | None], noun: str = "rank") -> str:
    spans = spans_of(ranks)
    if len(spans) > 60:
        spans = spans[:60].rpartition(",")[0] + ",..."
    return "a process" if not spans else f"{noun} {spans}" if spans.isdecimal() else f"{noun}s {spans}"


def name_collective(call: Collective) -> str:
    size = f" of {call.dtype}{call.shape}" if call.dtype and call.shape is not None else ""
    return f"{call.op}{size}" + (f" at {os.path.basename(call.file)}:{call.line}" if call.file else "")


def about(state: RankState, code: str, message: str, advice: str, stack: Sequence[Frame], **evidence: Any) -> Finding:
    place = place_in(stack)
    known = {"host": state.host, "log": state.log, "last_operator": state.last_operator, **evidence}
    return Finding(
        "error",
        code,
        message,
        advice,
        rank=state.rank,
        step=state.step,
        file=place.file if place else None,
        line=place.line if place else None,
        evidence={name: value for name, value in known.items() if value not in ("", None, [])},
    )


def stack_groups(states: Sequence[RankState]) -> list[list[RankState]]:
    """The smallest first."""
    groups = collections.defaultdict(list)
    for state in states:
        if state.stack:
            groups[tuple((os.path.basename(frame.file), frame.line) for frame in shown(state.stack))].append(state)
    return sorted(groups.values(), key=len)


def describe_stacks(states: Sequence[RankState]) -> list[dict[str, Any]]:
    def describe(group: list[RankState]) -> dict[str, Any]:
        stack = shown(group[0].stack)
        place = place_in(stack)
        return {
            "ranks": spans_of(state.rank for state in group),
            "at": f"{place.file}:{place.line}" if place else "",
            "in": stack[-1].function if stack else "",
            "stack": [f"{frame.file}:{frame.line} in {frame.function}" for frame in stack],
        }

    return [describe(group) for group in stack_groups(states)[:_STACK_GROUPS]]
