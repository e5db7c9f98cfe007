"""Memory over one step by kind, and what is alive at its peak."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from trainprobe.analysis.memory.analysis import MemoryReport, explain
from trainprobe.findings import Finding
from trainprobe.store.run.memory import KINDS, Timeline, total_of
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_POINTS = 1500
_MAX_HOLDERS, _MAX_ROWS = 20_000, 2000


def _report(site: Site, side: str, rank: int | None, step: int | None) -> MemoryReport:
    path, bench = site.path_of(Data.MEMORY, side), site.path_of(Data.MEMORY, "bench")
    against = None if path == bench else bench
    return site.remember("memory", (path, rank, step), lambda: explain(path, rank, step, against))


def findings(site: Site) -> list[Finding]:
    return _report(site, "target", None, None).findings


def memory(site: Site, side: str = "target", rank: int | None = None, step: int | None = None) -> dict[str, Any]:
    report = _report(site, side, rank, step)
    steps = report.tables["steps"]
    tables = {name: rows[:_MAX_ROWS] for name, rows in report.tables.items()}
    tables |= {"steps": steps[:: -(-len(steps) // _POINTS) or 1], "ranks": report.tables["ranks"]}
    return {
        "peak": report.peak,
        "against": report.against,
        "kept": report.kept_steps,
        "tables": tables,
        "course": _course(report.timeline),
        "holders": _holders(report.timeline),
    }


def _course(timeline: Timeline) -> dict[str, Any]:
    """Of each stretch of events, the lowest and the highest are kept, so the peak is the true one."""
    allocated, count = timeline.allocated, len(timeline.allocated)
    stretches = np.array_split(np.arange(count), min(count, _POINTS))
    extremes = (int(own[pick(allocated[own])]) for own in stretches for pick in (np.argmin, np.argmax))
    ticks = sorted({0, count - 1, timeline.peak_tick, *extremes})
    spans = collections.defaultdict(list)
    for block in timeline.blocks:
        spans[block.kind].append((block.born, block.died, block.bytes))
    kinds = {kind: total_of(spans[kind], count)[ticks] for kind in KINDS}
    kinds["unknown"] += (allocated[ticks] - sum(kinds.values())).clip(min=0)
    # The first event is the state before the others, and may have no time of its own.
    times = np.maximum.accumulate((timeline.time_ns - timeline.time_ns[min(1, count - 1)]).clip(min=0))
    return {
        "has_times": bool(times[-1]),
        "at": times[ticks].tolist() if times[-1] else ticks,
        "peak": ticks.index(timeline.peak_tick),
        "phases": [timeline.phases[tick] for tick in ticks],
        "kinds": {kind: sizes.tolist() for kind, sizes in kinds.items() if sizes.any()},
        "reserved": timeline.reserved[ticks].tolist() if timeline.reserved.any() else None,
    }


def _holders(timeline: Timeline) -> list[dict[str, Any]]:
    """They add up to the peak."""
    sizes: collections.Counter[tuple[str, str | None, str, str]] = collections.Counter()
    for block in timeline.live_at(timeline.peak_tick):
        sizes[block.kind, block.module, block.op, block.file and f"{block.file}:{block.line}"] += block.bytes
    largest = collections.Counter(dict(sizes.most_common(_MAX_HOLDERS)))
    largest["unknown", None, "", ""] += max(0, timeline.peak - largest.total())
    names = ("kind", "module", "op", "site", "bytes")
    return [dict(zip(names, (*key, size), strict=True)) for key, size in largest.items() if size]
