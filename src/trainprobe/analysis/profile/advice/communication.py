"""Communication that nothing hides. Whether a rank waits for a slower one is decided over all ranks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity
from trainprobe.analysis.profile.trace.events import PHASES
from trainprobe.analysis.profile.trace.intervals import Array
from trainprobe.common.units import duration_text, size_text

_SMALL = 1 << 20  # below it, a collective's time is mostly latency
_MANY = 16
_WELL_HIDDEN = 0.7  # the last bucket of gradients can never be
_BETWEEN_CALLS = 500_000


def waits(costs: Costs) -> Iterator[Opportunity]:
    events, timeline = costs.events, costs.timeline
    direct = timeline.chosen(timeline.point_to_point())
    rows = np.setdiff1d(timeline.chosen(timeline.collectives), direct)
    sizes = events.of_details(lambda detail: detail.size, rows)
    is_small = (sizes > 0) & (sizes < _SMALL)
    if costs.each_step(is_small.sum()) >= _MANY:
        yield _small_collectives(costs, rows[is_small], sizes[is_small])
        rows = rows[~is_small]
    if len(rows):
        yield _poor_overlap(costs, rows)
    if len(direct):
        yield _bubble(costs, direct)


def _commonest(costs: Costs, rows: Array) -> str:
    events = costs.events
    return events.details[int(np.bincount(events.detail[rows], events.duration[rows] + 1).argmax())].op


def _small_collectives(costs: Costs, rows: Array, sizes: Array) -> Opportunity:
    events, timeline = costs.events, costs.timeline
    count = costs.each_step(len(rows))
    bursts = events.during(rows, bridge=_BETWEEN_CALLS) - timeline.compute
    calls = events.parent[rows]
    profiling = 4 * timeline.event_cost * count  # the call, its record, the work, and the wait
    is_in_forward = (events.phase[rows] == PHASES.index("forward")).mean() > 0.3
    advice = "Put the tensors into one buffer and reduce that once; under DDP, raise bucket_cap_mb."
    if is_in_forward:  # each waits for the layer before it
        advice = "Merge those that do not depend on each other, raise the micro-batch, or shard over fewer ranks."
    place = costs.place_of(calls[calls >= 0], events.duration[rows[calls >= 0]])
    place.op, place.site = _commonest(costs, rows), costs.line_during(bursts)[0] or place.site
    return costs.opportunity(
        "small-collectives",
        f"{count:,} collectives per step carry only {size_text(np.median(sizes))} each",
        advice,
        timeline.per_step(bursts) * (1 - 2 / count) - profiling,
        place,
        ceiling="warning" if is_in_forward else "error",
        is_waiting=True,
        calls_per_step=count,
        median_bytes=int(np.median(sizes)),
    )


def _poor_overlap(costs: Costs, rows: Array) -> Opportunity:
    events, timeline = costs.events, costs.timeline
    running = events.during(rows)
    exposed, hidden = timeline.per_step(running & timeline.exposed), timeline.per_step(running & timeline.compute)
    room = timeline.per_step(timeline.compute) * 2 / 3 - hidden  # about what the backward pass can still hide
    place = costs.place_of(rows, timeline.exposed.within(events.start[rows], events.end(rows)))
    place.op = _commonest(costs, rows)
    advice = "Reduce the gradients in buckets during the backward pass: DDP with a smaller bucket_cap_mb, or "
    advice += "Megatron's --overlap-grad-reduce. Use no_sync() while gradients accumulate."
    if place.op == "all_to_all":
        advice = "Let another micro-batch or the shared experts compute meanwhile, or keep the group inside a node."
    elif place.op != "all_reduce":
        advice = "Start it earlier and wait later (async_op=True): FSDP's prefetching, or Megatron's "
        advice += "--overlap-param-gather and --tp-comm-overlap."
    share = hidden.sum() / max(hidden.sum() + exposed.sum(), 1)
    return costs.opportunity(
        "poor-overlap",
        f"computation overlaps only {share:.0%} of the communication, most of which is {place.op}",
        advice,
        np.minimum(exposed, room) * (share < _WELL_HIDDEN),
        place,
        ceiling="warning" if timeline.is_on_host else "error",  # there, both need the same cores
        is_waiting=True,
        hidden_share=round(float(share), 4),
    )


def _bubble(costs: Costs, rows: Array) -> Opportunity:
    events, timeline = costs.events, costs.timeline
    waiting = events.during(rows) & timeline.exposed
    bubble = timeline.per_step(waiting)
    place = costs.place_of(rows, events.duration[rows])
    place.op, place.site = _commonest(costs, rows), costs.line_during(waiting)[0] or place.site
    return costs.opportunity(
        "pipeline-bubble",
        f"every pipeline stage waits at least {duration_text(bubble.mean())} per step in sends and receives",
        "Split the batch into four times as many micro-batches, or interleave the stages.",
        bubble * 0.75,
        place,
        is_waiting=True,
    )
