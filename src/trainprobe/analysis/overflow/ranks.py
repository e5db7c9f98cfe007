"""Tracing one rank, step by step, and then joining the ranks at their collectives."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable

from trainprobe.analysis.overflow.flow import Flow
from trainprobe.analysis.overflow.harms import Harms, first_saturation
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Arrival, Birth, RankTrace, Taint
from trainprobe.common.progress import tracked
from trainprobe.store.run.reader import Run, Worker


def trace_rank(rank: int, worker: Worker, is_alone: bool) -> RankTrace:
    """Up to the first step in which harm is done: what follows only inherits it."""
    trace = RankTrace(rank)
    earlier: dict[Hashable, Taint] = {}
    for number, folder in tracked(worker.steps.items(), "steps"):
        flow = Flow(Reading(rank, number, folder), earlier if number - 1 in worker.steps else {})
        harms = Harms(flow, is_alone=is_alone)
        trace.steps.append(number)
        trace.calls += flow.reading.calls.count
        trace.sent |= flow.sent
        trace.attempts += harms.attempts
        trace.notes.update(flow.reading.step.notes)
        trace.saturation = trace.saturation or first_saturation(flow.reading)
        if harms.found:
            # One for each source: the first, since a single NaN harms every weight.
            trace.harms = list({harm.taint.source: harm for harm in reversed(harms.found)}.values())[::-1]
            break
        if not any(attempt.is_skipped for attempt in harms.attempts):
            trace.harmless += flow.births
        earlier = flow.left_behind()
        del flow, harms  # before the next step is read
    return trace


@dataclasses.dataclass(frozen=True)
class Root:
    """A birth, and the way from there to another rank."""

    birth: Birth
    taint: Taint
    crossed: tuple[str, ...] = ()  # collectives, in the order in which it went through them


class Join:
    def __init__(self, run: Run, traces: list[RankTrace]) -> None:
        self._run = run
        self._sent: dict[Hashable, list[Taint]] = collections.defaultdict(list)
        for trace in traces:
            for key, taint in trace.sent.items():
                self._sent[key].append(taint)

    def roots(self, taints: list[Taint]) -> list[Root]:
        """The births behind these, earliest first."""
        found: dict[Birth, Root] = {}
        seen: set[Hashable] = set()
        arrivals: list[Root] = []
        waiting: list[tuple[Taint, tuple[str, ...]]] = [(taint, ()) for taint in taints]
        for taint, crossed in waiting:  # grows as we go
            source = taint.source
            if isinstance(source, Birth):
                found.setdefault(source, Root(source, taint, crossed))
            elif (source.key, source.senders) not in seen:
                seen.add((source.key, source.senders))
                senders = set(source.senders)
                sent = [one for one in self._sent.get(source.key, ()) if not senders or one.start.rank in senders]
                arrivals.append(Root(self._made_by(source), taint, crossed))
                if not sent:
                    found.setdefault(arrivals[-1].birth, arrivals[-1])
                waiting += [(one, (source.at.site[1], *crossed)) for one in sent]
        # Where a rank only got back what it had received, the sender is still to be found.
        return sorted(found.values() or arrivals, key=lambda root: root.birth)

    def _made_by(self, arrival: Arrival) -> Birth:
        """No recorded rank put it in: either another rank did, or the collective made it."""
        workers, step = self._run.workers, arrival.at.step
        senders = arrival.senders or range(self._run.world_size)
        missing = tuple(rank for rank in senders if rank not in workers or step not in workers[rank].steps)
        return dataclasses.replace(arrival.at, missing=missing)
