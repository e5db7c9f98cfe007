"""Finds one rank's passes of micro-batches: by the ranges that name them, or else between its sends and receives."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Pass
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import PHASES, Kind
from trainprobe.analysis.profile.trace.intervals import Array, Intervals, around
from trainprobe.store.run import profile

_OWN = rf"{profile.PASS}(?P<kind>\w+) (?P<batch>\d{{1,9}}), stage (?P<stage>\d{{1,9}}) of (?P<stages>\d{{1,9}})$"
_PYTORCH = r"PP:(?P<stage>\d{1,9})(?P<kind>[FBIW])(?P<batch>\d{1,9})$"  # of its schedules with several stages a rank
_KINDS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class _Found(NamedTuple):
    """A pass, at the times of the events that show it."""

    step: int
    kind: str
    micro_batch: int
    stage: int | None
    stages: int | None
    start: int
    end: int


def find_passes(costs: Costs) -> list[Pass]:
    if own := _named(costs, _OWN):
        return _timed(costs, own, are_exact=costs.timeline.is_on_host)
    found = _named(costs, _PYTORCH) or _between_transfers(costs)
    return _timed(costs, found, are_exact=not costs.events.is_a(Kind.OPERATOR).any()) if found else []


def _named(costs: Costs, pattern: str) -> list[_Found]:
    events, found = costs.events, []
    rows = costs.timeline.chosen(events.named(pattern, events.rows(Kind.RANGE)))
    for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
        if match := re.match(pattern, events.strings[events.name[row]]):
            kind, stages, start = (
                _KINDS.get(match["kind"], match["kind"]),
                match.groupdict().get("stages"),
                events.start[row],
            )
            place = int(match["batch"]), int(match["stage"]), int(stages) if stages else None
            found.append(_Found(int(events.step[row]), kind, *place, int(start), int(start + events.duration[row])))
    return found


def _between_transfers(costs: Costs) -> list[_Found]:
    """Empty unless every step has as many forward passes as backward passes."""
    events, transfers = costs.events, costs.timeline.chosen(costs.timeline.point_to_point())
    if not len(transfers):
        return []
    find = _autograd_calls if events.is_a(Kind.OPERATOR).any() else _paired_kernels
    forward, backward, moments = find(costs, transfers)
    if not len(forward) or not len(moments):
        return []
    rows = np.append(forward, backward)
    order = np.argsort(events.start[rows], kind="stable")
    rows, directions = rows[order], order >= len(forward)
    keys = np.stack([events.step[rows], np.searchsorted(np.sort(moments), events.start[rows], "right"), directions])
    first, found = _run_starts(keys), []
    counts: collections.Counter[tuple[int, int]] = collections.Counter()
    starts, ends = events.start[rows[first]].tolist(), np.maximum.reduceat(events.end(rows), first).tolist()
    for (step, _, is_backward), start, end in zip(keys[:, first].T.tolist(), starts, ends, strict=True):
        kind = "backward" if is_backward else "forward"
        found.append(_Found(step, kind, counts[step, is_backward], None, None, start, end))
        counts[step, is_backward] += 1
    return found if all(counts[step, 0] == counts[step, 1] for step, _ in counts) else []


def _run_starts(keys: Array) -> Array:
    return np.flatnonzero(np.append(True, np.diff(keys).any(0)))


def _autograd_calls(costs: Costs, transfers: Array) -> tuple[Array, Array, Array]:
    """The calls that made a backward node, those nodes, and when the host asked for a transfer between stages.

    Other calls only handle buffers. A transfer inside the model, as in ring attention, is not between stages.
    """
    events, operators = costs.events, costs.timeline.chosen(costs.events.rows(Kind.OPERATOR))
    is_model = events.is_a(Kind.MODULE) | (events.is_a(Kind.OPERATOR) & (events.number >= 0))
    is_model[events.named(names.COLLECTIVE_CALL, operators)] = False
    asking = events.parent[transfers[around(events.parent, transfers, is_model) < 0]]
    nodes = events.named(names.BACKWARD_NODE, operators)
    makers = np.unique(events.forward[nodes])
    makers = costs.timeline.chosen(makers[(makers >= 0) & (events.phase[makers] == PHASES.index("forward"))])
    return np.where(events.unit[makers] >= 0, events.unit[makers], makers), nodes, events.start[asking[asking >= 0]]


def _paired_kernels(costs: Costs, transfers: Array) -> tuple[Array, Array, Array]:
    """The same for a list of Ascend's kernels, where a type `XGrad` computes the gradients of the type `X`."""
    events, rows = costs.events, costs.timeline.chosen(costs.timeline.kernels)
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    types = events.of_details(lambda detail: detail.op, rows).astype(str)
    known = set(types.tolist())
    paired = [name for name in known if f"{name}Grad" in known]
    is_backward = np.isin(types, [f"{name}Grad" for name in paired])
    is_used = is_backward | np.isin(types, paired)
    rows, is_backward = rows[is_used], is_backward[is_used]
    if not len(rows):
        return rows, rows, rows
    # Recomputation runs forward kernels too, but only a layer's at a time.
    first = _run_starts(
        np.stack([np.searchsorted(np.sort(events.start[transfers]), events.start[rows], "right"), is_backward])
    )
    lengths = np.diff(first, append=len(rows))
    is_long = np.repeat(lengths > lengths[~is_backward[first]].max() / 2, lengths)
    return rows[is_long & ~is_backward], rows[is_backward], events.start[transfers]


def _extents(costs: Costs, on_host: Intervals) -> tuple[Array, Array]:
    """From the first kernel that the host asked for in each interval, to the last."""
    events, rows = costs.events, costs.timeline.kernels
    if costs.timeline.is_on_host:  # a schedule's range may begin with a buffer, and then wait for its content
        asking = rows = rows[events.phase[rows] != PHASES.index("other")]
    else:
        rows = rows[events.parent[rows] >= 0]
        asking = events.parent[rows]
    holder = on_host.holding(events.start[asking])
    rows, holder = rows[holder >= 0], holder[holder >= 0]
    starts, ends = np.full(len(on_host.starts), np.iinfo(np.int64).max), np.zeros(len(on_host.starts), np.int64)
    np.minimum.at(starts, holder, events.start[rows])
    np.maximum.at(ends, holder, events.end(rows))
    return starts, ends


def _timed(costs: Costs, found: list[_Found], *, are_exact: bool) -> list[Pass]:
    """`are_exact` if these times are the device's already, as those of kernels or of our ranges on a CPU."""
    events, timeline = costs.events, costs.timeline
    on_host = Intervals(np.array([one.start for one in found]), np.array([one.end for one in found]))
    starts, ends = (on_host.starts, on_host.ends) if are_exact else _extents(costs, on_host)
    passes: list[Pass] = []
    free = dict(zip(timeline.numbers.tolist(), timeline.starts.tolist(), strict=True))
    for one, start, end in sorted(zip(found, starts.tolist(), ends.tolist(), strict=True), key=lambda row: row[1]):
        if start < end:
            begin = max(start, free[one.step])
            passes.append(Pass(*one[:5], begin, max(end - begin, 0), begin - free[one.step], 0))
            free[one.step] = max(end, begin)
    begins, times, gaps = (np.array([getattr(p, name) for p in passes], np.int64) for name in ("start", "time", "wait"))
    # Only a send or a receive waits for another stage. If the trace shows none, any gap may be such a wait.
    transfers = events.during(timeline.point_to_point())
    waiting = (transfers if len(transfers.starts) else Intervals(begins - gaps, begins)) - timeline.compute
    if timeline.is_on_host and not are_exact:
        waiting -= events.during(events.rows(Kind.MODULE))
    waits, between = (moments.within(begins - gaps, begins).tolist() for moments in (waiting, timeline.compute))
    inside = timeline.compute.within(begins, begins + times).tolist()
    for place, this in enumerate(passes):
        rest, this.wait, this.compute = this.wait - waits[place] - between[place], waits[place], inside[place]
        # What is computed between two passes, such as the loss, ends the earlier one. Idle time delays the later.
        if place and (earlier := passes[place - 1]).step == this.step:
            earlier.time, earlier.compute = earlier.time + between[place], earlier.compute + between[place]
            this.start, this.time = this.start - rest, this.time + rest
    exposed = timeline.communication - timeline.compute
    after = exposed.within(np.array(list(free.values()), np.int64), timeline.ends)
    of_steps = dict(zip(free, after.tolist(), strict=True))
    for step, last in {one.step: one for one in passes}.items():
        last.wait_after = of_steps[step]
    return passes
