"""Where each step begins and ends on the host, and the step of each event."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, Events, Kind
from trainprobe.analysis.profile.trace.facts import StepRange
from trainprobe.analysis.profile.trace.intervals import Array
from trainprobe.analysis.profile.trace.nesting import lookup
from trainprobe.store.run import profile

_PAUSE = 5_000_000  # a shorter gap between two steps is the profiler's turn, and part of the first


def assign_steps(events: Events) -> None:
    work = events.rows(Kind.OPERATOR, *DEVICE_WORK)
    if not len(work):
        return
    if len(listed := work[events.step[work] >= 0]):
        by_step = {step: listed[events.step[listed] == step] for step in np.unique(events.step[listed]).tolist()}
        events.facts.steps = [_around(events, rows, step) for step, rows in by_step.items()]
        return
    asked = _when_asked_for(events)
    began = int(asked[work][asked[work] >= 0].min())
    if not (steps := _marked(events) or _between_updates(events, began)):
        steps = [StepRange(0, min(began, int(events.start[work].min())), int(events.end(work).max()) + 1)]
        asked[work] = steps[0].start
    starts, ends = np.array([step.start for step in steps]), np.array([step.end for step in steps])
    ends[:-1] = np.where(starts[1:] - ends[:-1] < _PAUSE, starts[1:], ends[:-1])
    place = np.searchsorted(starts, asked, "right") - 1
    place[asked >= ends[place]] = -1
    events.step = lookup(np.array([step.step for step in steps], np.int32), place, -1)
    counts = np.bincount(place[work] + 1, minlength=len(steps) + 1)[1:]
    for step, end in zip(steps, ends.tolist(), strict=True):
        step.end = end
    events.facts.steps = _finished(events, steps, counts)
    events.step[~np.isin(events.step, [step.step for step in events.facts.steps])] = -1


def _when_asked_for(events: Events) -> Array:
    """A device runs behind its host, so its work counts from its launch. -1 for what was launched before the trace."""
    asked, work = events.start.copy(), events.rows(*DEVICE_WORK)
    is_launched = events.parent[work] >= 0
    asked[work[is_launched]] = events.start[events.parent[work[is_launched]]]
    if is_launched.all() or events.facts.device == "cpu":
        return asked
    for stream in np.unique(events.track[work[is_launched]]).tolist():
        rows = work[events.track[work] == stream]
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        # Work whose launch is not recorded goes with the work before it.
        before = np.maximum.accumulate(np.where(events.parent[rows] >= 0, np.arange(len(rows)), -1))
        asked[rows] = lookup(asked[rows], before, -1)
    return asked


def _around(events: Events, rows: Array, step: int) -> StepRange:
    return StepRange(step, int(events.start[rows].min()), int(events.end(rows).max()) + 1)


def _marked(events: Events) -> list[StepRange]:
    steps: dict[int, StepRange] = {}
    rows = events.rows(Kind.STEP)
    # MindSpore's profiler and our notes may both mark a step.
    for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
        number = int(events.strings[events.name[row]].removeprefix(profile.STEP))
        steps.setdefault(
            number, StepRange(number, int(events.start[row]), int(events.start[row] + events.duration[row]))
        )
    return list(steps.values())


def _between_updates(events: Events, began: int) -> list[StepRange]:
    updates = events.named(names.OPTIMIZER_STEP, events.rows(Kind.RANGE))
    if not len(updates):
        return []
    last = updates[events.end(updates).argmax()]
    ends = events.during(updates[events.name[updates] == events.name[last]]).ends.tolist()
    starts = [began, *ends]
    return [StepRange(number, starts[number], end) for number, end in enumerate(ends) if starts[number] < end]


def _finished(events: Events, steps: list[StepRange], counts: Array) -> list[StepRange]:
    """A profiler that is stopped has mostly just begun another step."""
    if (finished := events.facts.finished_steps) is not None:
        return [step for step, count in zip(steps, counts, strict=True) if count and step.step in finished]
    if len(steps) > 1 and counts[-1] < counts[:-1].min() / 2:
        steps = steps[:-1]
    return [step for step, count in zip(steps, counts, strict=False) if count]
