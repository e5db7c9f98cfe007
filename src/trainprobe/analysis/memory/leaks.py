"""Memory that grows from step to step, and what holds it."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

from trainprobe.common.units import memory_text
from trainprobe.findings import Finding
from trainprobe.store.run.memory import Holder, Origin
from trainprobe.store.run.metrics import Frame

RISES = 4
_LEAST_BYTES, _LEAST_SHARE = 4096, 1e-4  # a step; a list of losses stays under one or the other
_GARBAGE_SHARE = 0.01
_JOINING = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "pad")
_BOUNDED = re.compile(r".* \(at most (\d{1,18}) items\)")  # the path to a tensor in an `lru_cache` or a `deque`
_HARMLESS_BYTES = 1 << 30  # of a full cache, unless the job's peak is larger


@dataclasses.dataclass
class _Record:
    """The steps in which a figure was higher than ever."""

    highest: float = 0
    rises: int = 0
    first_step: int = 0
    last_step: int = 0
    longest_gap: int = 1

    def note(self, step: int, value: float) -> None:
        if value > self.highest:
            self.longest_gap = max(self.longest_gap, step - self.last_step) if self.rises else 1
            self.first_step = self.first_step if self.rises else step
            self.highest, self.rises, self.last_step = value, self.rises + 1, step

    def still_rises(self, step: int) -> bool:
        return self.rises >= RISES and step - self.last_step <= self.longest_gap


@dataclasses.dataclass
class _Growth:
    count: _Record = dataclasses.field(default_factory=_Record)
    size: _Record = dataclasses.field(default_factory=_Record)
    blocks: float = 0
    bytes: float = 0
    first_bytes: float = 0
    has_shrunk: bool = False
    has_fallen: bool = False  # in its number of blocks
    gains: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # each step with more blocks, and how many

    def note(self, step: int, blocks: float, size: float) -> None:
        self.first_bytes = self.first_bytes or size
        self.has_shrunk |= size < self.bytes
        self.has_fallen |= blocks < self.blocks
        self.blocks, self.bytes = blocks, size
        if self.count.rises and blocks > self.count.highest:
            self.gains.append((step, round(blocks - self.count.highest)))
        self.count.note(step, blocks)
        self.size.note(step, size)

    @property
    def may_be_chance(self) -> bool:
        """A count that goes up and down, as where other threads hold their last tensors, sets a few records too."""
        return self.has_fallen and self.count.rises < 2 * RISES

    def levels_off(self, step: int) -> bool:
        """A cache gains ever fewer entries, as more of its keys come round again. A leak keeps its pace."""
        start, entry = self.count.first_step, math.gcd(*(gain for _, gain in self.gains)) or 1
        thirds = [0, 0, 0]
        for when, gain in self.gains:
            thirds[min(2, 3 * (when - start - 1) // max(1, step - start))] += gain // entry
        early, middle, late = thirds
        return early > middle > late and early - late >= max(early / 2, 2 * math.sqrt(early + late))

    def rate(self, step: int, op: str) -> float:
        """Bytes a step. A tensor that only gets larger may be a longer batch, unless it is joined to its past."""
        is_joined = op.rpartition(".")[2] in _JOINING and not self.has_shrunk and self.size.still_rises(step)
        if not is_joined and not (self.count.still_rises(step) and self.blocks >= 0.9 * self.count.highest):
            return 0
        record = self.size if is_joined else self.count
        return max(0, self.bytes - self.first_bytes) / (record.last_step - record.first_step)


class Leaks:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._growth: dict[str, _Growth] = collections.defaultdict(_Growth)
        self._garbage: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])  # collections, bytes
        self._graphs: dict[str, _Record] = collections.defaultdict(_Record)
        self._step, self._peak = 0, 0.0

    def add(self, frame: Frame) -> None:
        self._step, self._peak = frame.step, max(self._peak, frame.number("peak", 0))
        sizes = frame.named("live.bytes")
        for name, blocks in frame.named("live.blocks").items():
            self._growth[name].note(frame.step, blocks, sizes.get(name, 0))
        for name, size in frame.named("collected.bytes").items():
            self._garbage[name][0] += 1
            self._garbage[name][1] += size
        for name in frame.series("graph.extended").names:
            self._graphs[name].note(frame.step, frame.step + 1)

    def findings(self, holders: list[Holder]) -> list[Finding]:
        leaks = list(self._leaks(holders))
        places = {(leak.file, leak.line) for leak in leaks}
        return [
            *leaks,
            *(found for found in (*self._cycles(), *self._chains()) if (found.file, found.line) not in places),
        ]

    def _finding(self, finding: Finding, name: str) -> Finding:
        origin = Origin.from_name(name)
        place = {"file": origin.file or None, "line": origin.line or None, "op": origin.op or None}
        return dataclasses.replace(finding, rank=self._rank, step=self._step, **place)  # type: ignore[arg-type]

    def _leaks(self, holders: list[Holder]) -> Iterator[Finding]:
        rates = {name: growth.rate(self._step, Origin.from_name(name).op) for name, growth in self._growth.items()}
        rates = {name: rate for name, rate in sorted(rates.items(), key=lambda item: -item[1]) if rate}
        groups: dict[tuple[str, str] | None, tuple[Holder | None, dict[str, float]]] = {}
        for holder in holders:
            if own := {name: rates.pop(name) for name in holder.origins if name in rates}:
                groups.setdefault((holder.path, holder.root), (holder, {}))[1].update(own)
        # A graph also holds what its nodes saved but did not make, such as a batch.
        graphs = [own for holder, own in groups.values() if holder is not None and holder.has_graph]
        if graphs:
            max(graphs, key=lambda own: sum(own.values())).update(rates)
        elif rates:
            groups[None] = None, rates
        for found, own in sorted(groups.values(), key=lambda group: -sum(group[1].values())):
            if self._is_large(sum(own.values())) or (found and found.has_graph):
                leak = self._leak(found, own)
                yield leak if found is None else self._as_cache(leak, found, own) or leak

    def _as_cache(self, leak: Finding, holder: Holder, rates: dict[str, float]) -> Finding | None:
        growths = [self._growth[name] for name in rates]
        if bounded := _BOUNDED.fullmatch(holder.path):
            full = int(bounded[1]) * sum(growth.bytes / (growth.blocks or 1) for growth in growths)
            if full > max(_HARMLESS_BYTES, self._peak):
                return None
            outlook = f"it will hold about {memory_text(full)} when it is full"
        elif holder.root and all(growth.levels_off(self._step) for growth in growths):
            outlook = f"it holds {memory_text(leak.evidence['bytes'])}, and its growth is slowing down"
        else:
            return None
        message = f"the cache {holder.path}, {holder.root}, is still filling: {outlook}"
        advice = "Leave room for it, or give it a lower limit."
        return dataclasses.replace(leak, severity="info", code="cache-filling", message=message, advice=advice)

    def _is_large(self, rate: float) -> bool:
        return rate >= max(_LEAST_BYTES, _LEAST_SHARE * self._peak)

    def _leak(self, holder: Holder | None, rates: dict[str, float]) -> Finding:
        rate = sum(rates.values())
        largest = sorted(rates, key=lambda name: -rates[name])
        is_graph = holder is not None and holder.has_graph
        first = holder.origins[0] if holder is not None and is_graph else largest[0]
        kept = "the tensors created here" + (", with their graphs," if is_graph else "")
        if holder is None:
            reason = "no Python object holds the tensors created here"
            advice = "Look at the C++ code, or the other thread, that receives them."
        elif not holder.root:
            reason = f"{kept} are kept by a reference cycle that the garbage collector has not freed"
            advice = "Break the cycle: drop one of its references, or make it a weakref."
        else:
            reason = f"{kept} are kept by {holder.path}, {holder.root}"
            advice = (
                "Store its `.item()` or `.detach()` instead."
                if is_graph
                else "Limit the size of the object that holds them, or empty it in each step."
            )
        evidence = {
            "bytes": round(sum(self._growth[name].bytes for name in rates)),
            "bytes_per_step": round(rate),
            "holder": holder and holder.path,
            "root": holder and holder.root,
            "lines": [
                Origin.from_name(name)._asdict() | {"bytes_per_step": round(rates[name])} for name in largest[:10]
            ],
        }
        is_sure = holder is not None and not all(self._growth[name].may_be_chance for name in rates)
        finding = Finding(
            "error" if is_sure and self._is_large(rate) else "warning",
            "leak",
            f"memory grows by {memory_text(rate)} per step: {reason}",
            advice,
            module=holder.module if holder else None,
            evidence=evidence,
        )
        return self._finding(finding, first)

    def _cycles(self) -> Iterator[Finding]:
        wasted = {name: size / (self._step + 1) for name, (times, size) in self._garbage.items() if times >= 3}
        if wasted and (rate := sum(wasted.values())) >= max(_LEAST_BYTES, _GARBAGE_SHARE * self._peak):
            message = f"{memory_text(rate)} per step is kept by a reference cycle until the garbage collector runs"
            advice = "Break the cycle that holds the tensors created here: drop one reference, or make it a weakref."
            finding = Finding("warning", "reference-cycle", message, advice, evidence={"bytes_per_step": round(rate)})
            yield self._finding(finding, max(wasted, key=lambda name: wasted[name]))

    def _chains(self) -> Iterator[Finding]:
        for name, record in self._graphs.items():
            if record.still_rises(self._step):
                message = "this line adds each step's autograd graph to the last one's, so none is ever freed"
                yield self._finding(
                    Finding("warning", "growing-graph", message, "Add its `.item()` or `.detach()` instead."), name
                )
