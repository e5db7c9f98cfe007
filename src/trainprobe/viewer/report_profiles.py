"""The answers that a report holds about profiles, services and memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trainprobe.viewer.answers.timeline import MAX_COLUMNS

T = TypeVar("T")
Place = tuple[int | None, int | None]  # a rank and a step
Ask = Callable[..., Any]  # asks for an answer, and keeps it in the report
# What it holds beyond the ranks and steps of its findings.
_MAX_TRACES, _MAX_SLICES, _MAX_RANKS, _MAX_STEPS = 8, 200_000, 8, 6


def add_profiles(ask: Ask, sides: Mapping[str, Sequence[str]], findings: list[dict[str, Any]]) -> None:
    """`sides` names the runs that have data for each view. The `findings` are the overview's."""

    def places(*views: str) -> list[Place]:
        return list(dict.fromkeys((own["rank"], own["step"]) for own in findings if own["view"] in views))

    for side in sides["timeline"]:
        _add_tables(ask, side, places("cluster"))
        _add_timeline(ask, side, places("timeline", "cluster"))
    for side in sides["service"]:
        ask("service", side=side)
    for side in sides["memory"]:
        _add_memory(ask, side, places("memory"))


def _needed_first(needed: Sequence[T], choices: Sequence[T], most: int) -> list[T]:
    """All the needed choices, and others as far as there is room."""
    found = [choice for choice in dict.fromkeys(needed) if choice in choices]
    return found + [choice for choice in choices if choice not in found][: max(most - len(found), 0)]


def _add_memory(ask: Ask, side: str, places: list[Place]) -> None:
    if not (first := ask("memory", side=side)):
        return
    needed = [first["peak"]["rank"], *(rank for rank, _ in places)]
    for rank in _needed_first(needed, [row["rank"] for row in first["tables"]["ranks"]], _MAX_RANKS):
        if (found := ask("memory", side=side, rank=rank)) and rank in needed:
            for step in _needed_first([found["peak"]["step"]], found["kept"][::-1], _MAX_STEPS):
                ask("memory", side=side, rank=rank, step=step)
    for rank, step in places:
        ask("memory", side=side, **{name: own for name, own in (("rank", rank), ("step", step)) if own is not None})


def _add_tables(ask: Ask, side: str, places: list[Place]) -> None:
    if pipeline := (ask("cluster", side=side) or {}).get("pipeline"):
        for step in _needed_first([step for _, step in places], pipeline["steps"], _MAX_STEPS):
            ask("schedule", side=side, step=step)
    if operators := ask("operators", side=side):
        ask("shapes", side=side, rank=operators["ranks"][0])


def _add_timeline(ask: Ask, side: str, places: list[Place]) -> None:
    groups = (ask("timeline", side=side) or {}).get("groups", [])
    needed = [
        group["source"]
        for rank, step in places
        for group in groups
        if group["rank"] == rank and step in (None, *(own[0] for own in group["steps"]))
    ]
    sources = _needed_first(needed, [group["source"] for group in groups], _MAX_TRACES)
    opened = {source: found for source in sources if (found := ask("tracks", side=side, source=source))}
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
