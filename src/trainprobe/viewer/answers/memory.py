"""Memory over one step by kind, and what is alive at its peak."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from trainprobe.analysis.memory.analysis import MemoryReport, RankMemory, choose_rank, explain_ranks, read_ranks
from trainprobe.findings import Finding
from trainprobe.store.run.memory import KINDS, Timeline, total_of
from trainprobe.viewer.columns import extremes
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def _ranks(site: Site, side: str) -> list[RankMemory]:
    path = site.path_of(Data.MEMORY, side)
    return site.remember("memory ranks", path, lambda: read_ranks(path))


def _report(site: Site, side: str, rank: int | None, step: int | None) -> MemoryReport:
    ranks, bench = _ranks(site, side), _ranks(site, "bench")
    others = [] if ranks is bench else bench
    return site.remember("memory", (side, rank, step), lambda: explain_ranks(ranks, rank, step, others, None))


def findings(site: Site) -> list[Finding]:
    return _report(site, "target", None, None).findings


def memory(site: Site, side: str = "target", rank: int | None = None, step: int | None = None) -> dict[str, Any]:
    """A finding, or the other run, may name a step that was not kept. The nearest one that was is shown for it."""
    ranks = _ranks(site, side)
    rank = rank if any(own.usage.rank == rank for own in ranks) else None
    if (wanted := step) is not None:
        step = min(choose_rank(ranks, rank).usage.kept_steps, key=lambda kept: abs(kept - wanted), default=None)
    report = _report(site, side, rank, step)
    steps = report.tables["steps"]
    shown = extremes(*(np.array([row[name] for row in steps]) for name in ("peak_bytes", "allocated_bytes")))
    tables = {name: report.tables.get(name, []) for name in ("ranks", "lines", "changed_lines")}
    return {
        "peak": report.peak,
        "against": report.against,
        "kept": report.kept_steps,
        "tables": tables | {"steps": [steps[place] for place in shown]},
        "course": _course(report.timeline),
        "holders": _holders(report.timeline),
    }


def _course(timeline: Timeline) -> dict[str, Any]:
    allocated, count = timeline.allocated, len(timeline.allocated)
    ticks = sorted({timeline.peak_tick, *extremes(allocated)})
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
    sizes["unknown", None, "", ""] += max(0, timeline.peak - sizes.total())
    names = ("kind", "module", "op", "site", "bytes")
    return [dict(zip(names, (*key, size), strict=True)) for key, size in sizes.items() if size]
