"""A target that has followed the benchmark. An error ends where a tensor was replaced, so each fault shows by itself.

`StepPair.disturbed` otherwise holds from the first fault on. Here it holds only for the calls that a fault reaches.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.own_values import judge_own_values
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.common.units import counted
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.lead import FOLLOWED, Followed, Forced, Replaced, read_followed
from trainprobe.store.steps.step import Step


def _read(pair: StepPair) -> Followed | None:
    bench, target = pair.bench.step, pair.target.step
    if not target.marker.get("follows"):
        return None
    followed = read_followed(target.folder)
    if followed.leader != bench.marker["crc32"][schema.TENSORS]:
        raise TrainprobeError(
            f"{target.folder.path} has followed another run than {bench.folder.path}; compare it with its leader, or "
            "follow this one"
        )
    tensors = [number for each in followed.replaced for number in (each.tensor, each.taken)]
    calls = [*(each.call for each in followed.forced), *followed.turned_off]
    is_there = all(0 <= number < target.tensors.count for number in tensors) and min(calls, default=0) >= 0
    if not is_there or any(each.leaders >= bench.tensors.count for each in followed.replaced):
        raise damaged(target.folder, FOLLOWED, "it names a tensor that is not there")
    return followed


def worst_first(faults: list[Origin]) -> list[Origin]:
    """A line that is wrong in several layers, in more than one of their parts, is one fault."""
    folded: dict[Hashable, Origin] = {}
    for origin in sorted(faults, key=lambda origin: -origin.error):
        repeats = len(origin.evidence.get("modules", ())) > 1 and origin.cause is not Cause.WEIGHT
        first = folded.setdefault((dataclasses.replace(origin, pattern="") if repeats else origin).identity, origin)
        if first is not origin:
            first.evidence["modules"] += origin.evidence["modules"]
            first.evidence["repeats"] += origin.evidence["repeats"] + 1
    return list(folded.values())


def set_transposed_apart(bench: Step, target: Step) -> None:
    """They have the target's names and other shapes, so they are judged as fused weights are."""
    names = set(read_followed(target.folder).transposed) if target.marker.get("follows") else set()

    def renamed(name: str) -> str:
        return f"{name} (transposed)" if name in names else name

    if names:
        bench.tensors.name = list(map(renamed, bench.tensors.name))
        bench.calls.output_names = [tuple(map(renamed, each)) for each in bench.calls.output_names]


class Following:
    """It does nothing unless the target is a follower."""

    def __init__(self, pair: StepPair, regions: Regions) -> None:
        self._pair, self._regions, followed = pair, regions, _read(pair)
        self._is_on = pair.tally.is_followed = followed is not None
        self._waiting = collections.deque(followed.replaced if followed else ())
        self._forced = {forced.call: forced for forced in followed.forced} if followed else {}
        self.overwritten = {replaced.tensor for replaced in self._waiting}
        self._not_taken = set(followed.not_taken if followed else ())
        self._taken: set[int] = set()
        self._affected: set[int] = set()  # the tensors that a fault has reached
        self._faulty: set[int] = set()  # calls
        self._next_call = self._next_origin = 0
        if followed is not None:
            pair.later_margin = th.FOLLOWED_LATER_MARGIN
            is_compiled = any(Kind.COMPILED in side.kinds for side in (pair.bench, pair.target))
            if pair.precision.working > th.FINE_ROUNDING and followed.replaced and not is_compiled:
                pair.margin = th.FOLLOWED_MARGIN
            judge_own_values(pair, followed)
            for t in (t for t in followed.turned_off if t < pair.target.calls.count and t not in self._not_taken):
                message = f"`{pair.target.calls.op[t]}` draws inside its kernel, so its draws were off in both runs"
                pair.tally.remark(Finding("info", "draws-off", message, op=pair.target.calls.op[t]))

    def reach(self, t: int) -> None:
        """Before the target's call `t` is judged."""
        if not self._is_on:
            return
        while self._waiting and self._waiting[0].position <= t:
            self._replace(self._waiting.popleft(), t)
        target, states = self._pair.target, self._pair.tally.affected_states
        if t in self._not_taken:
            detail = "only the target draws them inside a kernel; lead again with --no-dropout"
            self._pair.report(Origin.at(Cause.RANDOM, target, t, detail))
        self.consider(t, target.reads(t))
        self._pair.disturbed |= target.calls.forward[t] in self._faulty
        if target.calls.kind[t] == Kind.UPDATE:
            if self._pair.disturbed:
                states.add(target.calls.output_names[t][0])
            self._pair.disturbed |= target.calls.output_names[t][0] in states

    def consider(self, end: int, tensors: Iterable[int]) -> None:
        """These are about to be judged, after all calls before `end`."""
        if self._is_on:
            self._spread(end)
            self._pair.disturbed = self._pair.tally.parted or not self._affected.isdisjoint(tensors)

    def _spread(self, end: int) -> None:
        pair, target, calls = self._pair, self._pair.target, self._pair.target.calls
        for origin in pair.reported[self._next_origin :]:
            shown = [origin.tensors[1]] if origin.tensors and origin.tensors[1] not in self._taken else []
            self._affected.update(shown)
            first = min([end, *(target.tensors.call[n] for n in shown if target.tensors.call[n] >= 0)])
            if not origin.in_benchmark:
                self._faulty.update(range(origin.call, target.last_inside.get(origin.call, origin.call) + 1))
                first = min(first, origin.call)
            self._next_call = min(self._next_call, first)
        self._next_origin = len(pair.reported)
        for call in range(self._next_call, end) if self._faulty or self._affected else ():
            is_faulty = call in self._faulty or calls.forward[call] in self._faulty
            if calls.kind[call] != Kind.MODULE and (is_faulty or not self._affected.isdisjoint(target.reads(call))):
                made = (n for n in calls.outputs[call] if target.tensors.call[n] == call)
                self._affected.update(n for n in made if n not in self._taken)
        self._next_call = end

    def _replace(self, replaced: Replaced, t: int) -> None:
        pair, tensors = self._pair, self._pair.target.tensors
        link = Link("", replaced.leaders, replaced.tensor)
        if link.bench >= 0:
            self.consider(t, [link.target])
            self._regions.settle(link, t, final=True)
            self._spread(t)
        tensors.overwrite(link.target, replaced.taken)
        self._taken.add(link.target)
        self._affected.discard(link.target)
        if link.bench >= 0 and (gap := pair.distance(link)) is not None:
            pair.bench.forget_error(link.bench)
            pair.target.forget_error(link.target)
            pair.accept(link, gap)
            # The benchmark may hand one gradient to two calls, where the target has two, and only one is replaced.
            pair.bench.set_error(link.bench, max(map(pair.target.error, pair.counterparts[link.bench])))

    def check_choice(self, t: int) -> None:
        """After the call is judged. The scores' own error tells how near a tie must be."""
        pair, target = self._pair, self._pair.target
        if (forced := self._forced.get(t)) is None or pair.disturbed:
            return
        scores = [n for n in target.calls.inputs[t] if is_float(target.tensors.dtype[n])]
        if any(target.tensors.call[n] in self._regions.held for n in scores):
            return
        target.predict(scores)
        # A cast to float32 before the choice does not make the scores any finer.
        errors = (
            (max(target.relative_error([n]), unit(target.tensors.dtype[n])), target.tensors.absmax[n]) for n in scores
        )
        if forced.loss > th.NEAR_TIE * sum(error * largest for error, largest in errors):
            pair.report(self._wrong_choice(t, forced, scores))
        else:
            op = target.calls.op[t]
            message = (
                f"`{op}` would have chosen differently between nearly equal values, and took the benchmark's choice"
            )
            pair.tally.remark(Finding("info", "choice-forced", message, op=op, module=target.calls.module[t]))

    def _wrong_choice(self, t: int, forced: Forced, scores: list[int]) -> Origin:
        target = self._pair.target
        detail = (
            f"{forced.changed:,} of {counted(forced.count, 'choice')} differ, with scores up to {forced.loss:.3g} apart"
        )
        origin = Origin.at(Cause.CHOICE, target, t, detail)
        origin.error, origin.inherited = math.sqrt(forced.changed / forced.count), target.relative_error(scores)
        return origin

    def finish(self) -> None:
        """The checks of the whole step follow."""
        if self._is_on:
            self._pair.disturbed = bool(self._pair.tally.origins) or self._pair.tally.parted

    @contextlib.contextmanager
    def unless_reported(self, *causes: Cause) -> Iterator[None]:
        """For a check that no other kind of fault can mislead."""
        pair, before = self._pair, self._pair.disturbed
        if self._is_on:
            found = pair.tally.origins.values()
            is_hidden = any(o.cause in causes or not o.is_fault or o.phase == Phase.COMMUNICATION for o in found)
            pair.disturbed = pair.tally.parted or is_hidden
        yield
        pair.disturbed |= before
