"""The answers that a report holds about profiles, services and memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainprobe.viewer.answers.timeline import MAX_COLUMNS

Ask = Callable[..., Any]  # asks for an answer, and keeps it in the report
_MAX_TRACES, _MAX_SLICES = 8, 200_000


def add_profiles(ask: Ask, sides: Mapping[str, Sequence[str]], findings: list[dict[str, Any]]) -> None:
    """`sides` names the runs that have data for each view. The `findings` are the overview's."""
    for side in sides["timeline"]:
        _add_profile(ask, side)
    for view in ("service", "memory"):
        for side in sides[view]:
            ask(view, side=side)


def _add_profile(ask: Ask, side: str) -> None:
    ask("cluster", side=side)
    if operators := ask("operators", side=side):
        ask("shapes", side=side, rank=operators["ranks"][0])
    groups = (ask("timeline", side=side) or {}).get("groups", [])[:_MAX_TRACES]
    opened = {g["source"]: found for g in groups if (found := ask("tracks", side=side, source=g["source"]))}
    lanes = [
        f"{source}.{number}.{depth}"
        for source, found in opened.items()
        for number, track in enumerate(found["tracks"])
        for depth in range(track["depth"])
    ]
    if lanes:
        events = sum(track["events"] for found in opened.values() for track in found["tracks"])
        moments = [moment for found in opened.values() for moment in found["extent"]]
        columns = MAX_COLUMNS if events <= _MAX_SLICES else max(1000, _MAX_SLICES // len(lanes))
        window = {"start": min(moments), "end": max(moments) + 1, "columns": columns}
        ask("slices", {"side": side}, side=side, lanes=",".join(lanes), **window)
