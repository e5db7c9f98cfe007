"""The tracking of one process: which steps are stored, when to look for a leak's holder, and out-of-memory errors."""

from __future__ import annotations

import abc
import collections
import dataclasses
import gc
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from trainprobe.collect.callsite import CallSites
from trainprobe.collect.events import Collector, Job
from trainprobe.collect.memory.allocation_log import AllocationLog, Call, Held, Tag
from trainprobe.collect.memory.holders import Search, without_collector
from trainprobe.collect.settings import Settings
from trainprobe.common.spans import covers
from trainprobe.common.units import memory_text
from trainprobe.errors import notify
from trainprobe.store.folder import Folder
from trainprobe.store.run import memory
from trainprobe.store.run.memory import Failure, Holder, Origin, Timeline
from trainprobe.store.run.metrics import Frame, MetricsWriter, Series
from trainprobe.store.run.writer import write_json

T = TypeVar("T")
Action = Callable[[Any], object]
MAX_MARKS = 200_000  # a longer step, such as one with an evaluation, is stored as its stretch with the highest peak
MAX_FAILURES = 3  # a search for the largest batch runs out of memory on purpose
_NEW_PEAK = 1.05
_RISES_TO_SEARCH = 3  # and again each time that they have grown fourfold
_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|can.?t allocate memory|memory (isn't|not) enough|bad_alloc")


class Source(Protocol):
    """An allocator's events, in order with the marks made among them."""

    @property
    def waiting(self) -> int: ...

    def start(self) -> None: ...

    def mark(self, action: Action, argument: Any) -> None: ...

    def drain(self, allocation_log: AllocationLog) -> None:
        """Play the events into the allocation log, and carry out each mark at its place."""

    def stop(self, allocation_log: AllocationLog) -> None:
        """Drain, and see no more until `start`."""


def _series(values: dict[str, Any]) -> Series:
    return Series(tuple(values), np.array(list(values.values()), np.float64))


class BaseTracker(Collector, abc.ABC):
    source: Source

    def __init__(self, settings: Settings, job: Job, sites: CallSites) -> None:
        super().__init__(settings, job)
        assert settings.memory is not None
        options = settings.memory
        self.is_on = False
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.allocation_log = AllocationLog(on_host=options.on_host)
        self.allocation_log.step = job.step
        self.notes = memory.Notes()
        self.backward_depth = 0
        self.sees_uses = True  # in this step
        self.extended: set[Origin] = set()  # calls that have added to an earlier step's graph
        self._options, self._sites = options, sites
        self._thread = 0
        self._folder: Folder | None = None
        self._is_closed = False
        self._open_calls: list[Call] = []
        self._collection: Call | None = None
        self._part: Timeline | None = None  # of the step in progress
        self._unwritten: dict[str, Timeline] = {}
        self._written_peak = self._failures = 0
        self._totals: dict[Origin, tuple[int, int]] = {}
        self._records: dict[Origin, tuple[int, int]] = {}
        self._rises: collections.Counter[Origin] = collections.Counter()

    @abc.abstractmethod
    def _weights(self) -> Iterator[tuple[Any, str, str | None]]:
        """Parameters, gradients and optimizer state, each with its kind and module."""

    @abc.abstractmethod
    def address_of(self, tensor: Any) -> int:
        """Of the storage; 0 if it has none."""

    @abc.abstractmethod
    def _adopt(self, tensors: Iterable[Any]) -> None: ...

    @abc.abstractmethod
    def _is_tensor(self, kind: type) -> bool: ...

    @abc.abstractmethod
    def _graph_of(self, tensor: Any, seen: set[Any]) -> Iterator[int]:
        """The sequence numbers of the autograd nodes behind a tensor."""

    @abc.abstractmethod
    def _read_allocator(self, facts: memory.Facts) -> None: ...

    @property
    def sees_modules(self) -> bool:
        return self.is_on

    @property
    def sees_operators(self) -> bool:
        return True

    def optimizer_created(self, optimizer: Any) -> None:
        self.optimizers.add(optimizer)

    def begin(self) -> None:
        """From here on allocations are seen: when the first module is built, or at the latest when one runs."""
        if self._is_closed or (self.is_on and self._thread == threading.get_ident()):
            return
        self.source.start()
        self.is_on, self._thread = True, threading.get_ident()
        self._adopt(found for found in gc.get_objects() if self._is_tensor(type(found)))
        if self._collecting not in gc.callbacks:
            gc.callbacks.append(self._collecting)

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder, self._rank = folder.child(memory.FOLDER), rank
        self._writer = MetricsWriter(self._folder)
        self._write_notes()
        self.begin()
        self.source.mark(self.allocation_log.set_phase, "other")

    def _write_notes(self) -> None:
        if self._folder is not None:
            write_json(self._folder, memory.NOTES, dataclasses.asdict(self.notes))

    def _collecting(self, phase: str, details: object) -> None:
        if phase == "start" and self.is_on:
            self._collection = Call("", frees_as="collector")
            self.source.mark(self.allocation_log.enter, self._collection)
        elif self._collection is not None:
            self.source.mark(self.allocation_log.leave, self._collection)
            self._collection = None

    def within(self, call: Call | None, run: Callable[[], T]) -> T:
        if call is None or not self.is_on or not (self.backward_depth or threading.get_ident() == self._thread):
            return run()
        self.source.mark(self.allocation_log.enter, call)
        self._open_calls.append(call)
        try:
            return run()
        except (MemoryError, RuntimeError) as error:
            self._job.safely(self.raised, error)
            raise
        finally:
            self._open_calls.remove(call)
            self.source.mark(self.allocation_log.leave, call)
            if self.source.waiting > MAX_MARKS and not (self._open_calls or self.backward_depth):
                self._job.safely(self._cut)

    def tag_weights(self) -> None:
        self.source.mark(self.allocation_log.tag, self._tags(self._weights()))

    def _tags(self, weights: Iterable[tuple[Any, str, str | None]]) -> list[Tag]:
        return [Tag(self.address_of(tensor), kind, module) for tensor, kind, module in weights]

    def _cut(self) -> Timeline:
        """Returns the step so far."""
        self.source.drain(self.allocation_log)
        weights = list(self._weights())
        tags = self._tags(weights)
        self._adopt(w[0] for w, tag in zip(weights, tags, strict=True) if tag.address not in self.allocation_log.live)
        self.allocation_log.tag(tags)
        latest = self.allocation_log.cut()
        latest.facts.sees_uses = self.sees_uses and self._part is None
        self._read_allocator(latest.facts)
        if self._part is None or (latest.peak > self._part.peak and self._part.facts.failure is None):
            self._part = latest
        self._part.facts.sees_uses = latest.facts.sees_uses
        return latest

    def end_step(self) -> None:
        if not self.is_on or self._folder is None:
            return
        latest, timeline, self._part = self._cut(), self._part, None
        assert timeline is not None
        self._writer.append(self._frame(timeline, latest))
        self._unwritten["last"] = timeline
        if timeline.peak > self._written_peak:
            self._unwritten["highest"] = max(timeline, self._unwritten.get("highest", timeline), key=lambda t: t.peak)
        if (
            timeline.facts.failure
            or covers(self._options.kept, self.allocation_log.step)
            or (timeline.peak > self._written_peak * _NEW_PEAK)
        ):
            self._write(timeline)
        self.allocation_log.step += 1
        self.sees_uses = True

    def _write(self, timeline: Timeline) -> None:
        assert self._folder is not None
        memory.write_timeline(self._folder, timeline)
        self._written_peak = max(self._written_peak, timeline.peak)
        self._unwritten = {role: other for role, other in self._unwritten.items() if other is not timeline}

    def _frame(self, timeline: Timeline, latest: Timeline) -> Frame:
        totals: dict[Origin, tuple[int, int]] = {}
        for block in self.allocation_log.live.values():
            count, size = totals.get(origin := block.origin, (0, 0))
            totals[origin] = count + 1, size + block.bytes
        changed = {o: totals.get(o, (0, 0)) for o in totals | self._totals if totals.get(o) != self._totals.get(o)}
        self._totals = totals
        self._look_for_holders(changed)
        collected: collections.Counter[str] = collections.Counter()
        for dead in latest.blocks:
            if dead.freed_by == "collector":
                collected[dead.origin.as_name()] += dead.bytes
        extended, self.extended = self.extended, set()
        metrics: dict[str, dict[str, Any]] = {
            "peak": {"": timeline.peak},
            "allocated": {"": latest.allocated[-1]},
            "reserved": {"": timeline.reserved.max()},
            "peak.kind": timeline.kinds_at(timeline.peak_tick),
            "live.blocks": {origin.as_name(): count for origin, (count, _) in changed.items()},
            "live.bytes": {origin.as_name(): size for origin, (_, size) in changed.items()},
            "collected.bytes": collected,
            "graph.extended": {origin.as_name(): 1 for origin in extended},
        }
        return Frame(self.allocation_log.step, {name: _series(values) for name, values in metrics.items() if values})

    def _look_for_holders(self, changed: dict[Origin, tuple[int, int]]) -> None:
        """A search can take seconds, so a job whose memory is steady never pays for one."""
        is_due = False
        for origin, (count, size) in changed.items():
            most, largest = self._records.get(origin, (0, 0))
            self._records[origin] = max(count, most), max(size, largest)
            if count > most or size > largest:
                self._rises[origin] += 1
                is_due |= self._rises[origin] in (_RISES_TO_SEARCH * 4**power for power in range(12))
        if is_due:
            with without_collector():
                self._find_holders({origin for origin, rises in self._rises.items() if rises >= _RISES_TO_SEARCH - 1})

    def _find_holders(self, origins: set[Origin]) -> None:
        """Of the oldest block of each origin, since the newest is held by a loop's variable too."""
        oldest: dict[Origin, Held] = {}
        for block in self.allocation_log.live.values():
            if block.origin in origins and block.step < oldest.setdefault(block.origin, block).step:
                oldest[block.origin] = block
        by_address = {block.address: block for block in oldest.values()}
        by_sequence = collections.defaultdict(list)
        for block in oldest.values():
            by_sequence[block.sequence].append(block)
        search = Search(self._is_tensor, self._sites)
        holders: list[Holder] = []
        seen: set[Any] = set()
        # What a graph has saved can be reached from nowhere, and the search of all modules takes seconds.
        for tensor in search.tensors(threading.get_ident(), lambda: any(holder.has_graph for holder in holders)):
            address = self.address_of(tensor)
            in_graph = [block for number in self._graph_of(tensor, seen) for block in by_sequence.pop(number, ())]
            held = [block for block in (by_address.get(address), *in_graph) if block and oldest.pop(block.origin, None)]
            if held:
                first = self.allocation_log.live.get(address, held[0])
                names = dict.fromkeys(block.origin.as_name() for block in (first, *held))
                holders.append(Holder(*search.describe(tensor), list(names), first.module, len(names) > 1))
            if not oldest:
                break
        known = {name for holder in holders for name in holder.origins}
        self.notes.holders = [*holders, *(old for old in self.notes.holders if known.isdisjoint(old.origins))]
        self._write_notes()

    def raised(self, error: BaseException) -> None:
        """Each call that the error passes through tells of it. The innermost one knows the place."""
        text = " ".join(str(error).split())
        if getattr(error, "_trainprobe_written", False) or not (
            isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text)
        ):
            return
        if not hasattr(error, "_trainprobe_written"):
            error._trainprobe_written = False  # type: ignore[attr-defined]
            self._failure = Failure(text[:500] or type(error).__name__)
            self.source.mark(self._place_failure, self._failure)
        if not self.backward_depth and self._failures < MAX_FAILURES:  # the profiler cannot stop inside a node
            error._trainprobe_written = True  # type: ignore[attr-defined]
            self._failures += 1
            self._job.start()
            if self.is_on and self._folder is not None:
                self._write_failure(self._failure)

    def _place_failure(self, failure: Failure) -> None:
        call = self.allocation_log.stack[-1]
        if call.op == "backward":  # the node that failed has ended by now
            call = self.allocation_log.last_node or call
        failure.module, failure.phase, failure.op = call.module, call.phase, call.op
        failure.file, failure.line = call.file, call.line

    def _write_failure(self, failure: Failure) -> None:
        timeline = self._part = self._cut()
        timeline.facts.failure = failure
        self._write(timeline)
        self._writer.flush()
        kinds = sorted(timeline.kinds_at(timeline.peak_tick).items(), key=lambda item: -item[1])
        parts = ", ".join(f"{kind.replace('_', ' ')} {memory_text(size)}" for kind, size in kinds[:3] if size)
        notify(
            f"rank {self._rank} ran out of memory in step {self.allocation_log.step}, holding {parts}; "
            "the report is saved"
        )

    def flush(self, failed: bool) -> None:
        """What follows the last step is kept if it has the highest peak."""
        if not self.is_on or self._folder is None:
            return
        if not self.backward_depth and threading.get_ident() == self._thread:
            has_failed = self._part is not None and self._part.facts.failure is not None
            self._cut()
            peaks = [self._written_peak, *(timeline.peak for timeline in self._unwritten.values())]
            if self._part is not None and not has_failed and self._part.peak > max(peaks):
                self._unwritten["highest"] = self._part
        while self._unwritten:
            self._write(next(iter(self._unwritten.values())))
        self._writer.flush()
        self._write_notes()

    def close(self) -> None:
        was_on, self.is_on, self._is_closed = self.is_on, False, True
        if self._collecting in gc.callbacks:
            gc.callbacks.remove(self._collecting)
        if was_on and not self.backward_depth and threading.get_ident() == self._thread:
            self.source.stop(self.allocation_log)
