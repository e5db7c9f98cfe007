"""What the device did at each moment of the chosen steps, and why it did nothing.

In a job without an accelerator the operators themselves are the device's work.
"""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.profile.summary import Step
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, PHASES, Events, Kind
from trainprobe.analysis.profile.trace.facts import StepRange
from trainprobe.analysis.profile.trace.intervals import Array, Intervals, lookup

STALL = 1_000_000  # the host is this long outside any operator only if it does something else
_DEAREST_EVENT = 10_000
_NEVER = 2**62


class Timeline:
    def __init__(self, events: Events, steps: list[StepRange]) -> None:
        self.events = events
        self.is_on_host = events.facts.device == "cpu"
        self.numbers = np.array([step.step for step in steps])
        places = np.argsort(self.numbers).astype(np.int32)
        found = np.searchsorted(self.numbers[places], events.step).clip(max=len(steps) - 1)
        self.place = np.where(self.numbers[places][found] == events.step, places[found], np.int32(-1))
        """For each event, which of the chosen steps it belongs to; or -1."""
        del found
        self.kernels = self._kernels()
        self.collectives = events.rows(Kind.COLLECTIVE)
        self.work = np.concatenate([self.kernels, self.collectives, events.rows(Kind.COPY)])
        self.work = self.work[np.argsort(events.start[self.work], kind="stable")]
        self.starts, self.ends = self._windows(steps)
        self._traced = self.sum_per_step(events.rows(Kind.OPERATOR, Kind.MODULE, Kind.RANGE))
        self.event_cost = self._event_cost()
        self.pauses = events.during(events.rows(Kind.GC))
        self.compute = events.during(self.kernels)
        if self.is_on_host:
            self.compute = self.compute - self.pauses - self.in_phase("compile")
        self.communication = events.during(self.collectives)
        self.exposed = self.communication - self.compute
        self.copies = events.during(events.rows(Kind.COPY)) - self.compute - self.exposed
        self.idle = Intervals.covering(self.starts, self.ends) - self.compute - self.exposed - self.copies
        self.causes = self._idle_causes()
        self.syncs = self._syncs()
        self.lost_to_sync = self._lost_to_sync()

    def chosen(self, rows: Array) -> Array:
        return np.asarray(rows[self.place[rows] >= 0])

    def per_step(self, moments: Intervals) -> Array:
        return moments.within(self.starts, self.ends)

    def sum_per_step(self, rows: Array, amounts: Array | None = None) -> Array:
        return np.bincount(self.place[rows] + 1, amounts, len(self.numbers) + 1)[1:]

    def in_phase(self, name: str) -> Intervals:
        events = self.events
        return events.during(np.flatnonzero((events.phase == PHASES.index(name)) & ~events.is_a(*DEVICE_WORK)))

    def _kernels(self) -> Array:
        events = self.events
        if not self.is_on_host:
            return events.rows(Kind.KERNEL)
        rows = events.rows(Kind.OPERATOR)
        rows = rows[
            (events.unit[rows] == rows) & ~np.isin(events.phase[rows], [*map(PHASES.index, ("data", "compile"))])
        ]
        return np.setdiff1d(rows, events.named(names.COLLECTIVE_CALL, rows), assume_unique=True)

    def _extent(self, rows: Array) -> tuple[Array, Array]:
        """Of the rows in each step: the first start and the last end."""
        rows = self.chosen(rows)
        first, last = np.full(len(self.numbers), _NEVER), np.zeros(len(self.numbers), np.int64)
        np.minimum.at(first, self.place[rows], self.events.start[rows])
        np.maximum.at(last, self.place[rows], self.events.end(rows))
        return first, last

    def _windows(self, steps: list[StepRange]) -> tuple[Array, Array]:
        """A step lasts until the device has finished it too, and the next one begins there."""
        starts, ends = np.array([step.start for step in steps]), np.array([step.end for step in steps])
        if self.is_on_host:
            return starts, ends
        ends = np.maximum.accumulate(np.maximum(ends, self._extent(self.work)[1]))
        for place in np.flatnonzero(np.append(True, self.numbers[1:] != self.numbers[:-1] + 1)).tolist():
            starts[place] = self._device_free_at(place, starts[place])
        is_next = self.numbers[1:] == self.numbers[:-1] + 1
        starts[1:] = np.where(is_next, ends[:-1], np.maximum(starts[1:], ends[:-1]))
        return np.minimum(starts, ends), ends

    def _device_free_at(self, place: int, host_start: int) -> int:
        """The device may still be busy with a step that was not chosen, or not traced."""
        events = self.events
        own = self.kernels[self.place[self.kernels] == place]
        if not len(own):
            return host_start
        others = self.work[(self.place[self.work] < 0) & (events.start[self.work] < events.start[own].max())]
        if len(earlier := others[lookup(events.start, events.parent[others], 0) < host_start]):
            return int(max(host_start, events.end(earlier).max()))
        first = own[events.start[own].argmin()]
        lag = events.start[first] - events.start[events.launch[first]] - events.duration[events.launch[first]]
        is_first = events.start[first] == events.start[self.work[0]]
        return int(host_start + lag) if events.launch[first] >= 0 and lag > STALL and is_first else host_start

    def _event_cost(self) -> float:
        """Amid real work an event costs more than in the profiler's trial. The steps before tell how much more."""
        facts = self.events.facts
        if not facts.plain_step:
            return facts.event_cost
        added = (np.median(self.ends - self.starts) - facts.plain_step) / max(np.median(self._traced), 1)
        return float(np.clip(added, facts.event_cost, max(facts.event_cost * 4, _DEAREST_EVENT)))

    @property
    def typical_overhead(self) -> float:
        return float(np.median(self._traced)) * self.event_cost

    def gaps_before(self, rows: Array) -> tuple[Array, Array]:
        """For work in the order of its start: since when the device had been free, and that start."""
        starts = self.events.start[rows]
        reach = np.maximum.accumulate(np.append(self.starts[0], self.events.end(rows)))[:-1]
        return np.minimum(reach, starts), starts

    def _idle_causes(self) -> dict[str, Intervals]:
        events = self.events
        calls = events.rows(Kind.OPERATOR, Kind.RUNTIME, Kind.SYNC)
        if not len(calls):
            return {"unknown": self.idle}
        outside = Intervals.covering(self.starts, self.ends) - events.during(calls)
        suspects = {
            "queued": self._queued(),
            "gc": self.pauses,
            "compile": self.in_phase("compile"),
            "data": self.in_phase("data"),
            # With only the runtime's calls, any operator would look like a stall.
            "python": outside.where((outside.lengths >= STALL) & events.is_a(Kind.OPERATOR).any()),
        }
        causes, rest = {}, self.idle
        for name, moments in suspects.items():
            causes[name], rest = rest & moments, rest - moments
        return causes | {"launch": rest}

    def _queued(self) -> Intervals:
        """The host had launched the next work already."""
        events, rows = self.events, self.work[: 0 if self.is_on_host else None]
        free_since, starts = self.gaps_before(rows)
        launch = events.launch[rows]
        if (launch < 0).all():
            launch = events.parent[rows]
        launched = lookup(events.start, launch, _NEVER if (launch < 0).all() else 0) + lookup(
            events.duration, launch, 0
        )
        is_queued = (launched < free_since) | (starts - launched > STALL)
        return Intervals.covering(np.maximum(free_since, launched)[is_queued], starts[is_queued])

    def _syncs(self) -> Array:
        events = self.events
        to_host = events.launch[events.named(r".*DtoH.*Pageable", events.rows(Kind.COPY))]
        rows = self.chosen(np.union1d(events.rows(Kind.SYNC), to_host[to_host >= 0]))
        return np.asarray(rows[np.argsort(events.end(rows))])

    def _lost_to_sync(self) -> Array:
        """Had the host not waited, it would have been that far ahead with the launches that came late."""
        lost = np.zeros(len(self.numbers), np.int64)
        if not len(self.syncs) or "launch" not in self.causes:
            return lost
        events = self.events
        waits = (self.compute | self.exposed).within(events.start[self.syncs], events.end(self.syncs))
        moments = np.concatenate([events.end(self.syncs), self.starts]).clip(self.starts[0], self.ends[-1])
        order = np.argsort(moments, kind="stable")
        moments, waits = moments[order], np.append(waits, np.zeros_like(self.starts))[order]
        late = self.causes["launch"].within(moments, np.append(moments[1:], self.ends[-1]))
        lead = 0
        for place, wait, gap in zip(
            np.searchsorted(self.starts, moments, "right") - 1, waits.tolist(), late.tolist(), strict=True
        ):
            hidden = min(lead + wait, gap)
            lead += wait - hidden
            lost[place] += hidden
        return lost

    def point_to_point(self) -> Array:
        is_direct = self.events.of_details(lambda detail: detail.op in names.POINT_TO_POINT, self.collectives)
        return np.asarray(self.collectives[is_direct])

    def steps(self) -> list[Step]:
        events = self.events
        idle = {name: self.per_step(moments) for name, moments in self.causes.items()}
        if "launch" in idle:
            idle["sync"], idle["launch"] = self.lost_to_sync, idle["launch"] - self.lost_to_sync
        first_kernel, last_kernel = self._extent(np.append(self.kernels, self.collectives))
        columns = {
            "step": self.numbers,
            "duration": self.ends - self.starts,
            "compute": self.per_step(self.compute),
            "overlapped": self.per_step(self.communication & self.compute),
            "exposed": self.per_step(self.exposed),
            "copies": self.per_step(self.copies),
            "bubble": self.per_step(self.exposed & events.during(self.point_to_point())),
            "span": (last_kernel - first_kernel).clip(min=0),
            "lead": lookup(self.idle.ends, self.idle.holding(self.starts), 0).clip(self.starts, self.ends)
            - self.starts,
            "tail": self.ends
            - lookup(self.idle.starts, self.idle.holding(self.ends - 1), _NEVER).clip(self.starts, self.ends),
            "overhead": self._traced * self.event_cost,
        }
        return [
            Step(
                idle={name: int(times[place]) for name, times in idle.items() if times[place]},
                **{name: int(values[place]) for name, values in columns.items()},
            )
            for place in range(len(self.numbers))
        ]
