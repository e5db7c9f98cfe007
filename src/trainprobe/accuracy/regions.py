"""Judging code that the two runs do not share, by the tensors that leave it.

Errors are predicted through each run's own calls, up to the next tensor that both runs have. A large
difference there is held open until it leaves its module, since equivalent code may yet undo it: one run may
scale the queries, and the other the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainprobe.accuracy.blame import blame
from trainprobe.accuracy.distance import GROSS, Distance
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.side import Side
from trainprobe.accuracy.sources import Sources
from trainprobe.accuracy.step_pair import Link, StepPair
from trainprobe.rounding import FLOAT32, unit
from trainprobe.store.schema import Kind, Phase

_COINCIDENCE = 1e-3  # in a port, calls that only share a name may come this close


class Regions:
    def __init__(self, pair: StepPair, sources: Sources) -> None:
        self._pair = pair
        self._sources = sources
        self.held: dict[int, Origin | None] = {}  # paired calls with an open difference, and its suspect

    def settle(self, link: Link, consumer: int, *, final: bool, faults_only: bool = False) -> bool:
        """Judge two tensors as they reach a paired call. False if they differ and that is held open."""
        pair = self._pair
        if pair.is_settled(link) or (gap := pair.distance(link)) is None:
            return True
        if pair.bench.tensors.call[link.bench] < 0 and pair.target.tensors.call[link.target] < 0:
            if pair.crosses_frameworks and gap.is_gross and not final and self._are_masks(link):
                return False
            self._sources.judge(link, gap, consumer)
            return True
        explained = self.predict([link.bench], [link.target])
        if pair.exceeds(gap, explained):
            may_be_chance = gap.is_gross or (pair.crosses_frameworks and gap.relative > _COINCIDENCE)
            if not final and (may_be_chance or pair.target.tensors.call[link.target] in self.held):
                return False
            origin = self.suspect([link.bench], [link.target], consumer)
            if origin is not None and (origin.is_fault or not faults_only):
                pair.report(pair.with_evidence(origin, link, gap, explained))
        elif (
            final
            and pair.target.calls.kind[consumer] in (Kind.MODULE, Kind.LOSS)
            and self._is_blind(link, gap, explained)
        ):
            place = pair.target.calls.module[consumer] or "the model"
            message = (
                f"results differ by {gap.relative:.1e} in {place}, after too long a stretch of unlike code to judge"
            )
            pair.doubt("drifted", message, "Pair more of the two runs' modules, in a --mapping file.")
        pair.accept(link, gap, explained)
        return True

    def _is_blind(self, link: Link, gap: Distance, explained: float) -> bool:
        """Bounds multiply along a region, until they would excuse anything."""
        pair, call = self._pair, self._pair.target.tensors.call[link.target]
        if pair.disturbed or pair.number or call < 0 or pair.target.calls.phase[call] != Phase.FORWARD:
            return False
        is_boundless = explained > GROSS * pair.bench.tensors.norm[link.bench]
        return is_boundless and max(1e-4, 30 * pair.precision.working, pair.tally.tolerance) < gap.relative < math.inf

    def _are_masks(self, link: Link) -> bool:
        """A port may keep its mask in another form: as booleans, or with another value for "never"."""
        sides = (self._pair.bench.tensors, link.bench), (self._pair.target.tensors, link.target)
        return all(tensors.name[n] and not tensors.requires_grad[n] for tensors, n in sides) and any(
            tensors.dtype[n] == "bool" or tensors.infs[n] or tensors.extremes[n] or tensors.absmax[n] >= 1e4
            for tensors, n in sides
        )

    def predict(self, ours: Sequence[int], theirs: Sequence[int]) -> float:
        """The error to expect where the two runs reach these tensors by different code."""
        bench, target, precision = self._pair.bench, self._pair.target, self._pair.precision
        region = bench.predict(ours)
        made = [tensor for call in region for tensor in bench.calls.outputs[call]]
        coarsest = max(map(unit, bench.dtypes([*ours, *made])), default=FLOAT32)
        if precision.run_wide or precision.other_policy or any(bench.calls.kind[c] == Kind.OPAQUE for c in region):
            coarsest = max(coarsest, precision.working)
        errors, opaque = [], []
        for side, tensors, calls in (
            (bench, ours, region),
            (target, theirs, target.predict(theirs, coarsest)),
        ):
            for call in calls:
                side.accounted[call] = True
            errors.append(max(map(side.error, tensors), default=0.0))
            opaque.append(any(n >= 0 and side.calls.kind[n] == Kind.OPAQUE for n in _producers(side, tensors)))
        # A bound carried through a whole model is worthless; a run that saw only its borders has a better one.
        if opaque[0] != opaque[1] and len(region) + len(calls) > 16:
            return errors[opaque[1]]
        return errors[0] if errors[0] == errors[1] else math.hypot(*errors)

    def suspect(self, ours: Sequence[int], theirs: Sequence[int], consumer: int) -> Origin | None:
        """What made these tensors differ. None if it is a fault that has been reported."""
        bench, target = self._pair.bench, self._pair.target
        regions = bench.region(ours), target.region(theirs)
        for side, region in zip((bench, target), regions, strict=True):
            if any(call in side.blamed or side.calls.forward[call] in side.blamed for call in region):
                return None
        # A call that does nothing in the target, such as dropout in eval mode, shows only in the benchmark.
        for call in sorted({*regions[1], *(bench.partner[b] for b in regions[0])} - {-1}):
            for candidate in (call, target.calls.forward[call]):
                if candidate in self.held:
                    return self.held[candidate]
        origin = blame(bench, regions[0], target, regions[1])
        sums = [call for call in regions[1] if target.calls.kind[call] == Kind.SUM and target.partner[call] < 0]
        if origin is None and sums and len(target.calls.inputs[sums[0]]) == 1:
            origin = Origin.at(Cause.CODE, target, sums[0], "a hook on its result changes the gradient")
        if origin is None:
            origin = Origin.at(Cause.ARGUMENT, target, consumer)
            origin.details.append("it is given another tensor than in the benchmark")
        return origin


def _producers(side: Side, tensors: Sequence[int]) -> list[int]:
    return [side.tensors.call[tensor] for tensor in tensors]
