"""What is kept of each compared output: a row of the table, or a mark for the picture."""

from __future__ import annotations

import array
import collections
import math
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.elements import element_statistics
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.table import COLUMNS, ELEMENT_COLUMNS, Marks, Row
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


class StepTable:
    """A row for each compared output, and for each call that only one run has."""

    def __init__(self, rank: int, number: int, bench: Step, target: Step) -> None:
        self._place = [rank, number]
        self._whole = WholeTensors(bench), WholeTensors(target)
        self._seen: dict[int, list[tuple[str, int, int, Distance, float]]] = collections.defaultdict(list)

    def observe(self, t: int, link: Link, gap: Distance, explained: float) -> None:
        self._seen[t].append((*link, gap, explained))

    def rows(self, bench: Side, target: Side) -> Iterator[Row]:
        """In the target's order. A call of the benchmark's own stands after the pair that precedes it."""
        after: dict[int, list[int]] = collections.defaultdict(list)
        previous = -1
        for b, t in enumerate(bench.partner):
            if t < 0:
                after[previous].append(b)
            else:
                previous = t
        for t in range(-1, target.calls.count):
            if t >= 0 and target.partner[t] < 0:
                yield self._lone_row(target, t)
            elif t >= 0:
                yield from self._paired_rows(bench, target, t)
            for b in after.get(t, ()):
                yield self._lone_row(bench, b)

    def _row(self, side: Side, call: int, **cells: Any) -> Row:
        calls = side.calls
        for name in ("micro_step", "phase", "kind", "module", "op", "file", "line", "source"):
            cells[name] = getattr(calls, name)[call]
        return [*self._place, *(cells.get(name) for name in COLUMNS[2:])]

    def _lone_row(self, side: Side, call: int) -> Row:
        status = "recomputed" if side.calls.phase[call] == Phase.RECOMPUTE else f"only in {side.name}"
        status = "origin" if call in side.origins else status
        column = "bench_args" if side.is_benchmark else "target_args"
        return self._row(side, call, status=status, **{column: side.calls.args[call]})

    def _paired_rows(self, bench: Side, target: Side, t: int) -> Iterator[Row]:
        is_origin = t in target.origins
        shared = {
            "bench_args": bench.calls.args[target.partner[t]],
            "target_args": target.calls.args[t],
            "inherited": target.relative_error(target.calls.inputs[t]),
        }
        if t not in self._seen:
            yield self._row(target, t, status="origin" if is_origin else "paired", **shared)
        for name, ours, theirs, gap, explained in self._seen.get(t, ()):
            norm = bench.tensors.norm[ours]
            exact = element_statistics(self._whole[0].get(ours), self._whole[1].get(theirs)) or {}
            status = "inherited" if gap.absolute or gap.mismatch else "equal"
            yield self._row(
                target,
                t,
                tensor=name,
                status="origin" if is_origin else status,
                error=gap.relative,
                expected=explained / norm if norm and not math.isnan(explained) else None,
                shape=str(list(target.tensors.shape[theirs])),
                bench_dtype=bench.tensors.dtype[ours],
                target_dtype=target.tensors.dtype[theirs],
                bench_norm=norm,
                target_norm=target.tensors.norm[theirs],
                **shared,
                **{column: exact.get(column) for column in ELEMENT_COLUMNS},
            )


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
