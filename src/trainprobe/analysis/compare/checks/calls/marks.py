"""What a picture of a step shows of each call: its counterpart, its error, and where that error comes from."""

from __future__ import annotations

import array
import collections
import math
from collections.abc import Collection, Hashable, Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.calls import in_target_order, partners_in
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.options import Marked, Marks
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Calls


def with_twins(bench: Calls, target: Calls, of_target: Sequence[int]) -> array.array[int]:
    """`of_target`, and the calls that both runs make though no check pairs them: wrappers, and recomputed calls."""
    partners = array.array("i", of_target)
    waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)

    def key(calls: Calls, call: int) -> Hashable:
        is_twin = calls.kind[call] == Kind.MODULE or calls.phase[call] == Phase.RECOMPUTE
        return is_twin and (calls.op[call], calls.module[call], calls.phase[call], calls.micro_step[call])

    for b, t in enumerate(partners_in(of_target, bench.count)):
        if t < 0 and (own := key(bench, b)):
            waiting[own].append(b)
    for t, b in enumerate(of_target) if waiting else ():
        if b < 0 and (twins := waiting.get(key(target, t))):
            partners[t] = twins.popleft()
    return partners


class Marker:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._errors = array.array("f", [math.nan]) * pair.target.calls.count
        self._expected = self._errors[:]
        self._reached: set[int] = set()

    def observe(self, t: int, link: Link, gap: Distance, explained: float) -> None:
        if self._pair.tally.is_followed and self._pair.disturbed:
            self._reached.add(t)
        self._note(t, link, gap, explained)

    def _note(self, t: int, link: Link, gap: Distance, explained: float) -> None:
        if not gap.relative <= self._errors[t]:
            self._errors[t] = gap.relative
            self._expected[t] = explained / (self._pair.bench.tensors.norm[link.bench] or math.nan)

    def finish(self, partners: Sequence[int]) -> Marks:
        pair = self._pair
        for t, b in enumerate(pair.target.partner):
            if b >= 0 and math.isnan(self._errors[t]):  # it passes on a tensor that was judged where it was made
                for link in pair.outputs(t):
                    if (gap := pair.distance(link)) is not None:
                        self._note(t, link, gap, math.nan)
                        self._reached.update([t] * (pair.target.tensors.call[link.target] in self._reached))
        origins = [Marked(o.in_benchmark, o.call, o.cause.value, o.op, o.file, o.line) for o in pair.reported]
        reached = sorted(self._reached) if pair.tally.is_followed else None
        return Marks(partners, self._errors, self._expected, origins, reached)


def heirs(bench: Calls, target: Calls, marks: Marks, sources: Collection[tuple[int, int]]) -> set[int]:
    """The target's calls that the data carries an error to, from the `sources`. Each is a side and a call.

    An error also travels where no tensor is seen, as through a Python number. So a gross one after a source counts too.
    """
    if marks.reached is not None:
        return set(marks.reached)
    sides, tainted = (bench, target), (set[int](), set[int]())
    found, is_after = set[int](), False
    for is_targets, call in in_target_order(partners_in(marks.partner, bench.count), target.count):
        both = (marks.partner[call], call) if is_targets else (call,)  # the benchmark's side is 0
        pair = [(side, own) for side, own in enumerate(both) if own >= 0]
        is_source = any((side, own) in sources for side, own in pair)
        is_after |= is_source
        error = marks.errors[call] if is_targets else math.nan
        if not is_after or (error == 0 and not is_source):
            continue
        is_reached = error > th.GROSS or any(not tainted[n].isdisjoint(_reads(sides[n], own)) for n, own in pair)
        # A module comes before the calls inside it, and only they can tell.
        if is_source or (is_reached and sides[is_targets].kind[call] != Kind.MODULE):
            for side, own in pair:
                tainted[side].update(sides[side].outputs[own])
            found.update([call] * is_targets)
    for call, b in enumerate(marks.partner) if sources else ():
        if target.kind[call] == Kind.MODULE and b >= 0:
            results = zip(tainted, (bench.outputs[b], target.outputs[call]), strict=True)
            found.update([call] * any(not own.isdisjoint(outputs) for own, outputs in results))
    return found


def _reads(calls: Calls, call: int) -> list[int]:
    forward = calls.forward[call]
    return [*calls.inputs[call], *((*calls.inputs[forward], *calls.outputs[forward]) if forward >= 0 else ())]


def is_rounding(error: float, expected: float, verdict: str) -> bool:
    """Of an error that comes from no origin. A result that is nothing but noise rightly has a gross one."""
    return error < math.inf and not (verdict == "inconclusive" and error > th.GROSS and error > th.MARGIN * expected)
