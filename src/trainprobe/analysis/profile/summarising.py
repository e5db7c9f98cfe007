"""From one source's events to its summary: totals by operator, kernel and shape, and what each detector finds."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.advice import ascend, communication, fusion, host
from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.flops.counting import Counts
from trainprobe.analysis.profile.pipeline.passes import find_passes
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.summary import (
    Call,
    ExpertWork,
    Flops,
    Launches,
    Opportunity,
    Step,
    Summary,
    Traffic,
    Work,
    keep_longest,
)
from trainprobe.analysis.profile.timeline import Timeline
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import PHASES, Events, Kind
from trainprobe.analysis.profile.trace.facts import Facts, Total
from trainprobe.analysis.profile.trace.intervals import Array, largest_of_each, lookup
from trainprobe.common.module_paths import owner_of
from trainprobe.common.spans import Spans, covers
from trainprobe.common.units import milliseconds
from trainprobe.store.run import profile

Key = TypeVar("Key")


def summarise(events: Events, wanted: Spans | None) -> Summary:
    facts = events.facts
    steps = [step for step in facts.steps if wanted is None or covers(wanted, step.step)]
    summary = _as_reported(facts, wanted)
    if steps:
        timeline = Timeline(events, steps)
        costs = Costs(timeline)
        counts = Counts(costs)
        summary = Summary(facts, timeline.steps(), _work(costs, counts), traffic=_traffic(timeline))
        summary.flops, summary.uncounted = counts.by_step(), counts.uncounted()
        summary.passes, summary.expert_work = find_passes(costs), _expert_work(costs, counts)
        _add_kernels(summary, costs)
        summary.longest["operator"] = _longest(events, costs.rows, costs.time, costs.operator_name)
        summary.launches = _launches(timeline)
        summary.opportunities = find_opportunities(costs)
    facts.routing = [load for load in facts.routing if load.step in summary.flops]
    # HCCL's files are not always numbered like the steps.
    if wanted is not None:
        facts.transits = [row for row in facts.transits if row.step is None or covers(wanted, row.step)]
        facts.links = [row for row in facts.links if row.step is None or covers(wanted, row.step)]
    return summary


def _as_reported(facts: Facts, wanted: Spans | None) -> Summary:
    """For a folder that holds only the profiler's own totals."""
    summary = Summary(facts, kernels=facts.reported_kernels)
    for row in facts.reported_steps:
        if wanted is None or covers(wanted, row.step):
            span = row.compute + row.exposed + row.free
            # Its own Bubble counts receives only, and misses batched ones.
            direct = [t.elapsed for t in facts.transits if t.op in names.POINT_TO_POINT and t.step == row.step]
            bubble = min(max(row.bubble, sum(direct)), row.exposed)
            times = (span, row.compute, row.overlapped, row.exposed, 0, {"unknown": row.free}, bubble, span)
            summary.steps.append(Step(row.step, *times))
    for name, total in summary.kernels.items():
        summary.families.setdefault(names.family(name), Total()).add(total)
    return summary


def _groups(keys: Sequence[Array]) -> Array:
    """Numbers from 0, the same for entries that agree in all `keys`."""
    group = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        group = np.unique(group * (int(key.max(initial=0)) + 1) + key, return_inverse=True)[1]
    return group


def _sums_by(group: Array, rows: Array, *amounts: Array) -> Iterator[tuple[int, ...]]:
    """For each group of `rows`: one of them, their number, and their sum of each amount."""
    sums = (np.bincount(group, each).astype(np.int64).tolist() for each in (None, *amounts))
    return zip(rows[np.unique(group, return_index=True)[1]].tolist(), *sums, strict=True)


def _longest(events: Events, rows: Array, times: Array, name_of: Callable[[int], Key]) -> dict[Key, Call]:
    """The longest call under each name, which may depend on the event's name and detail."""
    places = largest_of_each(_groups((events.name[rows], events.detail[rows])), times)
    places = places[np.argsort(times[places], kind="stable")]
    return {
        name_of(row): Call(round(time), int(events.start[row]), int(events.duration[row]))
        for row, time in zip(rows[places].tolist(), times[places].tolist(), strict=True)
    }


def _work(costs: Costs, counts: Counts) -> list[Work]:
    events, rows = costs.events, costs.rows
    group = _groups((events.module[rows], costs.phase, events.name[rows]))
    flops = counts.grouped(*(lookup(group, costs.index_of(own), -1) for own in (counts.rows, counts.missed)))
    on_host = events.duration[rows] * (events.kind[rows] == Kind.OPERATOR)
    merged: dict[tuple[str, str, str], Work] = {}
    for number, (row, calls, time, host_time) in enumerate(_sums_by(group, rows, costs.time, on_host)):
        key = (events.strings[events.module[row]], PHASES[events.phase[row]], costs.operator_name(row))
        work = merged.setdefault(key, Work(*key, events.strings[events.site[row]], 0, 0, 0))
        work.calls, work.time, work.host = work.calls + calls, work.time + time, work.host + host_time
        if number in flops:
            work.flops = Flops.sum((work.flops, flops[number]))
    return list(merged.values())


def _expert_work(costs: Costs, counts: Counts) -> list[ExpertWork]:
    """A mixture's routed experts are its children with `expert` in their name, but for the shared ones."""
    events, timeline = costs.events, costs.timeline
    mixtures = sorted({owner_of(load.router) for load in events.facts.routing})
    if not mixtures:
        return []
    places = {module: place for place, module in enumerate(mixtures)}
    inside, expert_of = np.full((2, len(events.strings)), -1)
    for module in np.unique(events.module).tolist():
        owner, child = events.strings[module].removeprefix(profile.MODEL), ""
        while owner and owner not in places:
            owner, _, child = owner.rpartition(".")
        inside[module] = places.get(owner, -1)
        expert_of[module] = inside[module] if re.match("(?!.*shared).*expert", child) else -1
    collectives = timeline.chosen(timeline.collectives)
    exchanges = collectives[events.of_details(lambda detail: detail.op == "all_to_all", collectives).astype(bool)]
    exchanging, steps = set(inside[events.module[exchanges]].tolist()), timeline.numbers.tolist()

    def totals(rows: Array, amounts: Array) -> list[float]:
        mixture = expert_of[events.module[rows]]
        keys = np.where(mixture >= 0, mixture * len(steps) + timeline.place[rows] + 1, 0)
        return list(np.bincount(keys, amounts, len(mixtures) * len(steps) + 1)[1:].tolist())

    sums = (
        totals(counts.rows, counts.hardware),
        totals(costs.rows, costs.time),
        totals(counts.missed, counts.missed_time),
    )
    return [
        ExpertWork(module, step, flops, round(time), round(missed), places[module] in exchanging)
        for (module, step), flops, time, missed in zip(itertools.product(mixtures, steps), *sums, strict=True)
    ]


def _add_kernels(summary: Summary, costs: Costs) -> None:
    events, rows = costs.events, costs.timeline.chosen(costs.timeline.work)
    is_ascend = events.facts.device == "npu"  # where each instance has a name of its own

    def name_of(row: int) -> str:
        sort = events.details[events.detail[row]].op if is_ascend else ""
        return names.operator_name(sort or events.strings[events.name[row]])

    summary.longest["kernel"] = _longest(events, rows, events.duration[rows], name_of)
    keys = events.name[rows], events.detail[rows] * is_ascend
    for row, calls, time in _sums_by(_groups(keys), rows, events.duration[rows]):
        kind, name = events.kind[row], name_of(row)
        summary.kernels.setdefault(name, Total()).add(Total(calls, time))
        if kind != Kind.COLLECTIVE:
            family = "copy" if kind == Kind.COPY else names.family(name)
            summary.families.setdefault(family, Total()).add(Total(calls, time))


def _traffic(timeline: Timeline) -> list[Traffic]:
    events, rows = timeline.events, timeline.chosen(timeline.collectives)
    totals: dict[tuple[str, str, int], list[int]] = collections.defaultdict(lambda: [0, 0, 0])
    for number, duration in zip(events.detail[rows].tolist(), events.duration[rows].tolist(), strict=True):
        detail = events.details[number]
        total = totals[detail.op, detail.group, detail.group_size]
        total[:] = total[0] + 1, total[1] + detail.size, total[2] + duration
    return [Traffic(*key, *total) for key, total in totals.items()]


def _launches(timeline: Timeline) -> Launches | None:
    events, rows = timeline.events, timeline.chosen(timeline.work)
    rows = rows[events.launch[rows] >= 0]
    if not len(rows):
        return None
    calls = events.duration[events.launch[rows]]
    latency = np.sort((events.start[rows] - events.end(events.launch[rows])).clip(min=0))
    return Launches(
        count=len(rows),
        call=round(calls.mean()),
        latency=round(latency.mean()),
        median_latency=int(latency[len(rows) // 2]),
        slow_latency=int(latency[len(rows) * 95 // 100]),
        shorter_than_call=int((events.duration[rows] < calls).sum()),
    )


def find_opportunities(costs: Costs) -> list[Opportunity]:
    opportunities = [
        *host.starved_loader(costs),
        *host.collector_pauses(costs),
        *host.recompilation(costs),
        *host.python_stall(costs),
        *host.needless_syncs(costs),
        *host.pageable_copies(costs),
        *fusion.unfused_optimizer(costs),
        *fusion.unfused_sequences(costs),
        *host.slow_host_calls(costs),
        *host.late_launches(costs),
        *communication.waits(costs),
    ]
    if costs.events.facts.device == "npu":
        opportunities += [*ascend.cpu_fallbacks(costs), *ascend.format_conversions(costs), *ascend.idle_cube(costs)]
    return [found for found in opportunities if any(found.savings.values()) or found.ceiling == "info"]


def _shaped_name(costs: Costs, row: int) -> tuple[str, str, str]:
    detail = costs.events.details[costs.events.detail[row]]
    return costs.operator_name(row), detail.shapes, detail.dtypes


def shape_rows(sources: Iterable[Source]) -> list[dict[str, Any]]:
    """A step's means, and the `longest` call with its source's path.

    Where the operators have no shapes, as in Ascend's kernel tables, the kernels' are used.
    """
    totals: dict[tuple[str, str, str], Total] = collections.defaultdict(Total)
    longest: dict[tuple[str, str, str], tuple[Call, str]] = {}
    steps = 0
    for source in sources:
        events = cache.load_events(source)
        if not events.facts.steps:
            continue
        steps += len(events.facts.steps)
        costs = Costs(Timeline(events, events.facts.steps))
        has_shapes = np.array([bool(detail.shapes) for detail in events.details])
        rows, times, name_of = costs.rows, costs.time, functools.partial(_shaped_name, costs)
        if not has_shapes[events.detail[rows]].any():
            rows = costs.timeline.chosen(costs.timeline.work)
            times = events.duration[rows]
        for row, calls, time in _sums_by(_groups((events.name[rows], events.detail[rows])), rows, times):
            if has_shapes[events.detail[row]]:
                totals[name_of(row)].add(Total(calls, time))
        for key, call in _longest(events, rows, times, name_of).items():
            keep_longest(longest, key, call, source.path)
    return [
        dict(zip(("operator", "shapes", "dtypes"), key, strict=True))
        | {"calls": round(total.calls / steps, 2), "time_ms": milliseconds(total.time / steps)}
        | {"mean_us": round(total.time / total.calls / 1e3, 3), "longest": longest[key]}
        for key, total in sorted(totals.items(), key=lambda item: -item[1].time)
    ]
