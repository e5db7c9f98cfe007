"""What each operator of the chosen steps costs, and where in the script it is."""

from __future__ import annotations

import collections
import functools
from typing import Any

import numpy as np

from trainprobe.analysis.profile.summary import Opportunity, Place
from trainprobe.analysis.profile.timeline import STALL, Timeline
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import PHASES, Kind
from trainprobe.analysis.profile.trace.intervals import Array, Intervals, lookup
from trainprobe.common.module_paths import in_any_layer
from trainprobe.findings import Severity

_DISPATCH = 2_000  # what an operator on the CPU takes with nothing to compute
_PROFILERS_SHARE = 0.5  # the most of an operator's time that is put down to the profiler, beyond its trial's cost


class Costs:
    """Arrays with one entry for each operator that the script called, in the order of `rows`."""

    def __init__(self, timeline: Timeline) -> None:
        events = self.events = timeline.events
        self.timeline = timeline
        rows = events.rows(Kind.OPERATOR)
        work = timeline.chosen(timeline.work)
        work = work[(events.kind[work] != Kind.COLLECTIVE) & (events.unit[work] >= 0)]
        is_unit = np.zeros(len(events.kind), bool)
        is_unit[rows[events.unit[rows] == rows]] = is_unit[events.unit[work]] = True
        rows = timeline.chosen(np.flatnonzero(is_unit))
        self.rows = rows[np.argsort(events.start[rows], kind="stable")]
        self._index = np.full(len(events.kind), -1, np.int32)
        self._index[self.rows] = np.arange(len(self.rows))
        self.phase = events.phase[self.rows]
        self.time = self._summed(work, events.duration[work])
        """On the device."""
        self.launches = self._summed(work, np.ones(len(work)))
        late = timeline.causes.get("launch", timeline.idle.where(slice(0)))  # type: ignore[arg-type]
        held = late.within(events.start[self.rows], events.end(self.rows)) * (not timeline.is_on_host)
        self.blocking = held * (held > STALL * self.launches.clip(min=1))
        """How long the device waited while this one call kept the host."""
        late -= events.during(self.rows[self.blocking > 0])
        self.delay = self._summed(timeline.work, late.within(*timeline.gaps_before(timeline.work)))
        """How long the device waited for the host to issue it, without the profiler's part."""
        self.work = self.time
        calls = timeline.chosen(events.rows(Kind.OPERATOR))
        count = self._summed(calls, np.ones(len(calls)))
        profiling = count * timeline.event_cost
        if timeline.is_on_host:
            # A busy host inflates the mean cost, though its pauses fall on few operators and leave the others alone.
            most = np.maximum(count * events.facts.event_cost, (self.time + self.delay) * _PROFILERS_SHARE)
            profiling = np.minimum(profiling, most)
            dispatch = np.minimum(self.time, count * _DISPATCH + profiling)
            self.work, self.delay = (self.time - dispatch) * self._share_without_profiler(), self.delay + dispatch
        self.delay = (self.delay - profiling).clip(min=0)

    def _share_without_profiler(self) -> float:
        """On a CPU the profiler shares the operators' heap and caches, and can slow them beyond its events' cost."""
        timeline, plain = self.timeline, self.events.facts.plain_step
        duration = float(np.median(timeline.ends - timeline.starts))
        excess = duration - plain - timeline.typical_overhead
        if not plain or excess < duration / 10:
            return 1.0
        return max(1 - excess / max(float(np.median(self.per_step(self.time))), 1), 0.25)

    def index_of(self, rows: Array) -> Array:
        """Of the operator that each event is part of; or -1."""
        return lookup(self._index, lookup(self.events.unit, rows, -1), -1)

    def _summed(self, rows: Array, amounts: Array) -> Array:
        return np.bincount(self.index_of(rows) + 1, amounts, len(self.rows) + 1)[1:]

    def in_phase(self, *phases: str) -> Array:
        return np.isin(self.phase, [PHASES.index(phase) for phase in phases])

    def with_backward(self, is_chosen: Array) -> Array:
        """These operators, and the nodes that differentiate them."""
        return np.asarray(is_chosen | lookup(is_chosen, self.index_of(self.events.forward[self.rows]), False))

    def per_step(self, amounts: Array) -> Array:
        return self.timeline.sum_per_step(self.rows, amounts)

    def operator_name(self, row: int) -> str:
        events = self.events
        return events.details[events.detail[row]].op or names.operator_name(events.strings[events.name[row]])

    def place_of(self, rows: Array, weights: Array) -> Place:
        """The module that weighs most, with all its layers as one, and its heaviest operator and line."""
        events = self.events
        if not len(rows):
            return Place()
        by_module = np.bincount(events.module[rows], weights + 1e-9)
        layers = collections.defaultdict(list)
        for module in np.flatnonzero(by_module).tolist():
            layers[in_any_layer(events.strings[module])].append(module)
        pattern, modules = max(layers.items(), key=lambda item: by_module[item[1]].sum())
        is_there = np.isin(events.module[rows], modules)
        rows, weights = rows[is_there], weights[is_there] + 1e-9
        rows = np.where(events.forward[rows] >= 0, lookup(events.unit, events.forward[rows], 0), rows)
        rows = np.where(events.unit[rows] >= 0, events.unit[rows], rows)
        heaviest = rows[events.name[rows] == np.bincount(events.name[rows], weights).argmax()][0]
        site = self.line_during(events.during(rows, bridge=100_000))[0]
        site = site or events.strings[int(np.bincount(events.site[rows], weights).argmax())]
        return Place(pattern if len(modules) > 1 else events.strings[modules[0]], self.operator_name(heaviest), site)

    @functools.cached_property
    def _samples(self) -> Array:
        return self.events.rows(Kind.SAMPLE)

    def line_during(self, moments: Intervals) -> tuple[str, str, Intervals]:
        """The line that the job was mostly at, the function that it had called, and the intervals spent there."""
        events = self.events
        # Code that holds the interpreter's lock is sampled only as it lets go.
        holder = moments.holding(events.start[self._samples])
        holder = np.where(holder >= 0, holder, moments.holding(events.start[self._samples] - 200_000))
        samples, holder = self._samples[holder >= 0], holder[holder >= 0]
        if not len(samples):
            return "", "", moments
        weights = moments.lengths[holder] / np.bincount(holder)[holder]
        site = int(np.bincount(events.site[samples], weights).argmax())
        is_there = events.site[samples] == site
        callee = events.strings[int(np.bincount(events.name[samples[is_there]]).argmax())]
        return events.strings[site], callee, moments.where(np.unique(holder[is_there]))

    def each_step(self, count: float) -> int:
        return round(count / len(self.timeline.numbers))

    def opportunity(
        self,
        code: str,
        message: str,
        advice: str,
        savings: Array,
        place: Place,
        *,
        ceiling: Severity = "error",
        is_waiting: bool = False,
        usual_share: float = 0.01,
        **evidence: Any,
    ) -> Opportunity:
        """`savings` has an entry for each chosen step."""
        by_step = dict(zip(self.timeline.numbers.tolist(), map(round, savings.clip(min=0).tolist()), strict=True))
        return Opportunity(code, message, advice, by_step, place, evidence, ceiling, is_waiting, usual_share)
