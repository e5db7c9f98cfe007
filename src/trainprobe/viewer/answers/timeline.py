"""The timeline, window by window. Times are nanoseconds from the first step's start, which a double holds exactly."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np

from trainprobe.analysis.profile.exports.lanes import Lanes, load_lanes
from trainprobe.analysis.profile.readers.discovery import Source, find_sources
from trainprobe.analysis.profile.trace.events import PHASES, Kind
from trainprobe.analysis.profile.trace.intervals import Array
from trainprobe.errors import TrainprobeError
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site, one_of

Moment = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]
MAX_COLUMNS = 100_000
_OPEN_SOURCES = 32
_MAX_ARROWS, _NAMED_KERNELS = 150, 3


def _sources(site: Site, side: str) -> list[Source]:
    path = site.path_of(Data.PROFILE, side)
    return site.remember("sources", path, lambda: find_sources(path))


def timeline(site: Site, side: str = "target") -> dict[str, Any]:
    from trainprobe.viewer.answers.profiles import analysis, origin_of

    job, numbers = analysis(site, side).job, {source.path: n for n, source in enumerate(_sources(site, side))}
    origin = origin_of(job)
    groups = [
        {"source": numbers[source.path], "rank": rank}
        | {"steps": [[step.step, step.start - origin, step.end - origin] for step in steps]}
        for (rank, source), steps in zip(job.sources, job.step_ranges, strict=True)
        if steps
    ]
    return {"origin": str(origin), "groups": sorted(groups, key=lambda group: (group["rank"], group["steps"]))}


def _open(site: Site, side: str, source: int) -> tuple[Lanes, int]:
    """With the moment from which the page counts."""
    about = site.remember("timeline", side, lambda: site.ask("timeline", side=side))
    one_of(source, [group["source"] for group in about["groups"]], "trace")
    found = _sources(site, side)[source]
    return site.remember("lanes", found.path, lambda: load_lanes(found), most=_OPEN_SOURCES), int(about["origin"])


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(\D\d{1,9})*", text, re.ASCII):
        raise TrainprobeError("this URL is not valid; go back to the findings")
    return list(map(int, re.split(r"\D", text)))


def tracks(site: Site, source: int, side: str = "target") -> dict[str, Any]:
    lanes, origin = _open(site, side, source)
    return {
        "extent": [moment - origin for moment in lanes.extent()],
        "tracks": [
            {"title": own.title, "is_device": own.is_device, "depth": len(own.bounds) - 1}
            | {"events": own.bounds[-1] - own.bounds[0]}
            for own in lanes.legend.tracks
        ],
    }


def slices(site: Site, lanes: str, start: Moment, end: Moment, columns: int, side: str = "target") -> dict[str, Any]:
    """`lanes` lists a source, a track and a depth for each. A lane gets at most two slices for each of the columns."""
    numbers = _numbers(lanes)
    offsets = np.linspace(start, max(end, start + 1), min(max(columns, 1), MAX_COLUMNS) + 1).astype(np.int64)
    drawn, arrows = {}, []
    names: dict[int, dict[int, str]] = {}
    for source, track, depth in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=False):
        found, origin = _open(site, side, source)
        own = found.legend.tracks[one_of(track, range(len(found.legend.tracks)), "track")]
        rows, counts = found.slices(track, one_of(depth, range(len(own.bounds) - 1), "depth"), offsets + origin)
        last, starts, labels = rows + counts - 1, found.start[rows], found.name[rows + counts // 2]
        drawn[f"{source}.{track}.{depth}"] = {
            "row": rows.tolist(),
            "count": counts.tolist(),
            "start": (starts - origin).tolist(),
            "duration": (found.start[last] + found.duration[last] - starts).tolist(),
            "name": labels.tolist(),
            "kind": found.columns["kind"][rows + counts // 2].tolist(),
        }
        names.setdefault(source, {}).update({name: found.legend.strings[name] for name in set(labels.tolist())})
        if own.is_device:
            alone = rows[counts == 1]
            arrows += _arrows(found, origin, source, alone[found.columns["caller"][alone] >= 0][: _MAX_ARROWS + 1])
    return {"lanes": drawn, "names": names, "arrows": arrows if len(arrows) <= _MAX_ARROWS else []}


def _arrows(lanes: Lanes, origin: int, source: int, rows: Array) -> list[Any]:
    """For each of these kernels: the lane and the time of its caller, then its own."""

    def ends(own: Array) -> Iterable[tuple[str, int]]:
        names = (f"{source}.{track}.{depth}" for track, depth in lanes.places(own).T.tolist())
        return zip(names, (lanes.start[own] - origin).tolist(), strict=True)

    return list(zip(ends(lanes.columns["caller"][rows]), ends(rows), strict=True))


def event(site: Site, source: int, row: int, side: str = "target") -> dict[str, Any]:
    lanes, origin = _open(site, side, source)
    one_of(row, range(len(lanes.start)), "event")
    cells = {name: int(column[row]) for name, column in lanes.columns.items()}
    strings, detail, rows = lanes.legend.strings, lanes.legend.details[cells["detail"]], np.array([row])
    track, depth = lanes.places(rows)[:, 0].tolist()
    kernels = lanes.launched(row)
    kernels = kernels[np.argsort(-lanes.duration[kernels], kind="stable")]

    def named(own: Iterable[int]) -> list[dict[str, Any]]:
        return [{"row": other, "name": strings[lanes.name[other]]} for other in own]

    return {
        **{name: strings[cells[name]] for name in ("name", "module", "site")},
        **{name: getattr(detail, name) for name in ("shapes", "dtypes", "formats", "core", "group", "size")},
        "source": source,
        "row": row,
        "lane": f"{source}.{track}.{depth}",
        "is_device": lanes.legend.tracks[track].is_device,
        "kind": Kind(cells["kind"]).name.lower(),
        "phase": PHASES[cells["phase"]],
        "step": None if cells["step"] < 0 else cells["step"],
        "start": cells["start"] - origin,
        "duration": cells["duration"],
        "callers": named(lanes.callers(row)),
        "kernels": {"count": len(kernels), "time": int(lanes.duration[kernels].sum())}
        | {"longest": named(kernels[:_NAMED_KERNELS].tolist())},
        "arrows": _arrows(lanes, origin, source, rows if cells["caller"] >= 0 else kernels[:_NAMED_KERNELS]),
    }


def event_at(site: Site, source: int, start: Moment, duration: Moment, side: str = "target") -> dict[str, Any]:
    lanes, origin = _open(site, side, source)
    if (row := lanes.find(start + origin, duration)) is None:
        raise TrainprobeError("there is no such event; choose another")
    return event(site, source, row, side)


def totals(site: Site, sources: str, start: Moment, end: Moment, side: str = "target") -> list[dict[str, Any]]:
    """Every name in the window. `longest` is the source and the row of its longest call."""
    rows: dict[tuple[str, str], dict[str, Any]] = collections.defaultdict(
        lambda: dict.fromkeys(("calls", "time_ns", "self_ns", "longest_ns"), 0)
    )
    for source, on in itertools.product(_numbers(sources), ("host", "device")):
        lanes, origin = _open(site, side, source)
        for name, part in lanes.totals(start + origin, max(end, start) + origin, is_device=on == "device").items():
            row = rows[name, on]
            row["calls"] += part.calls
            row["time_ns"] += part.time
            row["self_ns"] += part.own
            if (duration := int(lanes.duration[part.longest])) >= row["longest_ns"]:
                row |= {"longest_ns": duration, "longest": [source, part.longest]}
    by_time = sorted(rows.items(), key=lambda item: -item[1]["self_ns"])
    return [{"name": name, "on": on} | row for (name, on), row in by_time]


def search(site: Site, sources: str, text: str, after: Moment, skip: int, side: str = "target") -> dict[str, Any]:
    """Of the matches in order of time, the one that is `skip` past the first at or after a moment. It wraps around."""

    def find() -> Array:
        parts = []
        for source in _numbers(sources):
            lanes, origin = _open(site, side, source)
            rows = lanes.search(text)
            parts.append([lanes.start[rows] - origin, np.full(len(rows), source), rows])
        matches = np.concatenate(parts, axis=1)
        return matches[:, np.argsort(matches[0], kind="stable")]

    starts, found_in, rows = site.remember("matches", (side, sources, text), find, most=1)
    if not len(rows):
        return {"count": 0}
    place = (int(np.searchsorted(starts, after)) + skip) % len(rows)
    return {"count": len(rows), "place": place, "event": event(site, int(found_in[place]), int(rows[place]), side)}
