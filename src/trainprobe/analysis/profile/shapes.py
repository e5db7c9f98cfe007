"""Time by operator and input shapes."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import numpy as np

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.summarising import groups
from trainprobe.analysis.profile.tables import Row
from trainprobe.analysis.profile.timeline import Timeline
from trainprobe.analysis.profile.trace.facts import Total
from trainprobe.common.units import milliseconds


def shape_rows(sources: Iterable[Source]) -> list[Row]:
    """A step's means. Where the operators have no shapes, as in Ascend's kernel tables, the kernels' are used."""
    totals: dict[tuple[str, str, str], Total] = collections.defaultdict(Total)
    steps = 0
    for source in sources:
        events = cache.load_events(source)
        if not events.facts.steps:
            continue
        steps += len(events.facts.steps)
        costs = Costs(Timeline(events, events.facts.steps))
        has_shapes = np.array([bool(detail.shapes) for detail in events.details])
        rows, times = costs.rows, costs.time
        if not has_shapes[events.detail[rows]].any():
            rows = costs.timeline.chosen(costs.timeline.work)
            times = events.duration[rows]
        members, group = groups(events.name[rows], events.detail[rows])
        sums = (np.bincount(group, amounts).astype(np.int64).tolist() for amounts in (None, times))
        for row, calls, time in zip(rows[members].tolist(), *sums, strict=True):
            if (detail := events.details[events.detail[row]]).shapes:
                totals[costs.operator_name(row), detail.shapes, detail.dtypes].add(Total(calls, time))
    return [
        dict(zip(("operator", "shapes", "dtypes"), key, strict=True))
        | {"calls": round(total.calls / steps, 2), "time_ms": milliseconds(total.time / steps)}
        | {"mean_us": round(total.time / total.calls / 1e3, 3)}
        for key, total in sorted(totals.items(), key=lambda item: -item[1].time)
    ]
