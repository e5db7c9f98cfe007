"""A profile's tables: operators, shapes and ranks, and an inference service's requests and batches."""

from __future__ import annotations

import collections
from typing import Any

from trainprobe.analysis.profile.analysis import Analysis, analyze_profile
from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.pipeline.schedule import find_pipeline
from trainprobe.analysis.profile.service.analysis import read_service
from trainprobe.analysis.profile.service.model import Service
from trainprobe.analysis.profile.summary import Call
from trainprobe.analysis.profile.tables import Row
from trainprobe.common.pools import forking_pool
from trainprobe.common.units import milliseconds
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site, one_of

_OF_RANKS = ("ranks", "collectives", "links", "stages")
_OF_WORK = ("operators", "modules", "kernels", "families", "phases", "cores")
_MOMENTS = ("name", "arrived", "prefill_start", "first_token", "finished", "input_tokens", "output_tokens")


def analysis(site: Site, side: str = "target") -> Analysis:
    """The target's is against the benchmark's, if there is one."""
    path, bench = site.path_of(Data.PROFILE, side), site.path_of(Data.PROFILE, "bench")
    against = None if path == bench else bench
    return site.remember("analysis", path, lambda: analyze_profile(path, against, None, forking_pool))


def findings(site: Site) -> list[Finding]:
    return analysis(site).findings


def origin_of(job: Job) -> int:
    """The moment from which the page counts."""
    return min((step.start for steps in job.step_ranges for step in steps), default=0)


def _with_longest(job: Job, rows: list[Row], calls: list[tuple[Call, str] | None]) -> list[Row]:
    """`longest` is where the timeline has that call: its rank, start and duration."""
    origin, ranks = origin_of(job), {source.path: rank for rank, source in job.sources}

    def columns(call: Call, path: str) -> Row:
        return {"longest_ns": call.time, "longest": [ranks[path], call.start - origin, call.duration]}

    return [row | columns(*call) if call else row for row, call in zip(rows, calls, strict=True)]


def operators(site: Site, side: str = "target") -> dict[str, Any]:
    found = analysis(site, side)
    tables = {name: rows for name, rows in found.tables.items() if name in _OF_WORK or name.startswith("changed_")}
    for name, sort in (("operators", "operator"), ("changed_operators", "operator"), ("kernels", "kernel")):
        rows = tables.get(name, [])
        tables[name] = _with_longest(found.job, rows, [found.job.longest.get((sort, row[sort])) for row in rows])
    return {"device": found.device, "step": found.step, "ranks": list(found.job.ranks), "tables": tables}


def shapes(site: Site, rank: int, side: str = "target") -> list[Row]:
    from trainprobe.analysis.profile.summarising import shape_rows

    job = analysis(site, side).job
    one_of(rank, list(job.ranks), "rank")
    rows = shape_rows(source for number, source in job.sources if number == rank)
    return _with_longest(job, rows, [row.pop("longest") for row in rows])


def cluster(site: Site, side: str = "target") -> dict[str, Any]:
    """`waits` is each rank's time in each kind of collective: the rank that the others wait for spends least."""
    found = analysis(site, side)
    waits: dict[str, dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for number, rank in found.job.ranks.items():
        times = [(row.op, row.time) for row in rank.traffic] or [(row.op, row.elapsed) for row in rank.transits]
        for op, time in times:
            waits[op or "collective"][number] += milliseconds(time / len(rank.steps))
    steps = {name: [row[name] for row in found.tables["steps"]] for name in found.tables["steps"][0]}
    of_rows = zip(steps["rank"], steps["step"], strict=True)
    steps["own_ms"] = [milliseconds(found.job.ranks[rank].steps[step].own) for rank, step in of_rows]
    pipeline = find_pipeline(found.job)
    return {name: found.tables[name] for name in _OF_RANKS} | {
        "waits": waits,
        "steps": steps,
        "pipeline": pipeline and pipeline.summary() | {"steps": sorted(pipeline.turns)},
    }


def schedule(site: Site, step: int, side: str = "target") -> list[Row]:
    """A pipeline's passes. Their `start` is the timeline's."""
    job = analysis(site, side).job
    if (pipeline := find_pipeline(job)) is None:
        raise TrainprobeError("this profile holds no pipeline; go back to the findings")
    rows, origin = pipeline.schedule_rows(one_of(step, list(pipeline.turns), "step")), origin_of(job)
    return [row | {"passes": [one | {"start": one["start"] - origin} for one in row["passes"]]} for row in rows]


def _read_service(site: Site, side: str = "target") -> Service | None:
    path = site.path_of(Data.SERVICE if site.having(Data.SERVICE) else Data.PROFILE, side)
    return site.remember("service", path, lambda: read_service(path))


def may_be_served(site: Site) -> bool:
    """A profile with a backward pass is one of training, and is not searched."""
    try:
        is_inference = all(row["phase"] != "backward" for row in analysis(site).tables["phases"])
        return is_inference and _read_service(site) is not None
    except TrainprobeError:
        return False


def service_findings(site: Site) -> list[Finding]:
    found = _read_service(site) if site.having(Data.SERVICE) or may_be_served(site) else None
    return found.findings if found else []


def service(site: Site, side: str = "target") -> dict[str, Any] | None:
    if (found := _read_service(site, side)) is None:
        return None
    return {
        "source": found.source,
        "requests": {name: [getattr(request, name) for request in found.requests] for name in _MOMENTS},
        "batches": {name: [getattr(own, name) for own in found.batches] for name in ("start", "end", "kind", "size")},
        "latencies": found.latencies,
    }
