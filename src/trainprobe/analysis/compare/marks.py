"""What a comparison found at each call of one step, small enough to keep for a picture."""

from __future__ import annotations

import array
import dataclasses
import math
from collections.abc import Collection, Sequence

from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.store.steps.step import Step


@dataclasses.dataclass
class Marks:
    """By the target's call. An error is the largest among the call's results, and NaN if none was compared."""

    partner: Sequence[int]
    errors: Sequence[float]
    expected: Sequence[float]
    bench_origins: Collection[int] = ()
    target_origins: Collection[int] = ()


class Marker:
    def __init__(self, bench: Step, target: Step) -> None:
        self._norms = bench.tensors.norm
        self._errors = array.array("f", [math.nan]) * target.calls.count
        self._expected = self._errors[:]

    def observe(self, t: int, link: Link, gap: Distance, explained: float) -> None:
        if not gap.relative <= self._errors[t]:
            self._errors[t] = gap.relative
            self._expected[t] = explained / (self._norms[link.bench] or math.nan)

    def finish(self, pair: StepPair) -> Marks:
        for t, b in enumerate(pair.target.partner):
            if b >= 0 and math.isnan(self._errors[t]):  # it passes on a tensor that was judged where it was made
                for link in pair.outputs(t):
                    if (gap := pair.distance(link)) is not None:
                        self.observe(t, link, gap, math.nan)
        return Marks(pair.target.partner, self._errors, self._expected, pair.bench.origins, pair.target.origins)
