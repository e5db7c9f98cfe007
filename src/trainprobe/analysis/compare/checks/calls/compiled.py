"""Judging compiled graphs' own results. Each run has checked them against the eager calls that it recorded beside."""

from __future__ import annotations

import collections
import math

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.step_pair import UNSURE, Link, StepPair
from trainprobe.analysis.compare.distance import distance_of_sums
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.miscompilation import check_of, miscompilation, share
from trainprobe.analysis.compare.origins import Cause, Origin, module_words
from trainprobe.numerics.dtypes import unit
from trainprobe.store.run.schema import UNCHECKED, Agreement, Kind, Phase


class CompiledResults:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._due: dict[int, list[tuple[Side, int]]] = collections.defaultdict(list)  # by the target's call
        for side in (pair.bench, pair.target):
            position = 0
            for call, kind in enumerate(side.calls.kind) if Kind.COMPILED in side.kinds else ():
                position = max(position, side.partner[call]) if side.is_benchmark else call
                if kind == Kind.COMPILED:
                    self._due[position].append((side, call))
                elif side.calls.kind[call] == Kind.MODULE and side.calls.phase[call] == Phase.BACKWARD:
                    break
            for note in side.step.notes:
                if note.startswith(UNCHECKED):
                    advice = "Record with a smaller batch, or with TORCH_COMPILE_DISABLE=1."
                    pair.doubt("compiled-unchecked", f"in the {side.name}, {note}", advice)
                    pair.gradients_are_void = pair.tally.parted = True
        drawn = [_with_status(side, Agreement.DRAWS) for side in (pair.bench, pair.target)]
        self._twins = list(zip(*drawn, strict=True)) if len(drawn[0]) == len(drawn[1]) else []
        self._by_target = {t: b for b, t in self._twins}

    def judge(self, position: int) -> None:
        """After the target's call at `position`."""
        pair = self._pair
        for side, call in self._due.pop(position, ()):
            found = check_of(side.step, call)
            side.accounted[call] = True
            if found["status"] == Agreement.DRAWS:
                self._judge_draws(side, call)
            elif found["status"] == Agreement.WRONG:
                self._report(side, call)
            elif pair.gradients_are_void and side.calls.phase[call] == Phase.BACKWARD:
                pass
            elif found["status"] == Agreement.SUSPECT:
                message = (
                    f"in the {side.name}, the compiled {side.calls.phase[call]} pass of "
                    f"{module_words(side.calls.module[call])} differs from the eager one by "
                    f"{share(found, 'difference'):.1e}; that is more than rounding usually causes, but no part of "
                    "its graph fails alone"
                )
                pair.doubt(UNSURE, message, "Record both runs in float32.")
            elif (floor := share(found, "allowed")) < th.GROSS and not pair.disturbed:
                pair.tally.sharpness.note(pair.number, side.calls.module[call], floor)

    def _report(self, side: Side, call: int) -> None:
        pair = self._pair
        origin = miscompilation(side.step, call, side.name)
        # Its gradient, and the same graph in later layers and steps, are no news.
        earlier = (known for known in pair.tally.origins.values() if known.cause is Cause.COMPILED)
        if not any((known.file, known.line, known.op) == (origin.file, origin.line, origin.op) for known in earlier):
            pair.report(origin)
        side.blamed.add(call)

    def _judge_draws(self, side: Side, call: int) -> None:
        """Nothing is known of such a result, unless the other run's compiler has drawn the same numbers."""
        pair, bench, target = self._pair, self._pair.bench, self._pair.target
        if self._twins and side.is_benchmark:
            return
        if self._twins:
            b = self._by_target[call]
            link = Link("", bench.calls.outputs[b][0], target.calls.outputs[call][0])
            ours, theirs = bench.calls.inputs[b], target.calls.inputs[call]
            eager = distance_of_sums(bench.tensors, ours, target.tensors, theirs) if ours and theirs else None
            rounding = max(pair.precision.working, unit(target.tensors.dtype[link.target]))
            explained = math.hypot(eager.absolute if eager else 0.0, rounding * bench.tensors.norm[link.bench])
            if (gap := pair.distance(link)) is not None and not pair.exceeds(gap, th.REGION_SLACK * explained):
                pair.accept(link, gap)
                return
        if not pair.disturbed:
            detail = f"compiled code in the {side.name} draws them in its own way"
            pair.report(Origin.at(Cause.RANDOM, side, call, detail))


def _with_status(side: Side, status: str) -> list[int]:
    calls = side.calls_of(Kind.COMPILED) if Kind.COMPILED in side.kinds else []
    return [call for call in calls if check_of(side.step, call)["status"] == status]
