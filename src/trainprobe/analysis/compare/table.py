"""The per-call table: a row for each compared output, and for each call that only one run has."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare.checks.calls.step_pair import Link
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.elements import element_statistics
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors

Row = list[Any]
_ELEMENT_COLUMNS = ("cosine", "max_abs_error", "max_rel_error", "where")
COLUMNS = (
    "rank", "step", "micro_step", "phase", "kind", "module", "op", "tensor", "status", "error", "inherited",
    "expected", "shape", "bench_dtype", "target_dtype", "bench_norm", "target_norm", "bench_args", "target_args",
    "file", "line", "source", *_ELEMENT_COLUMNS,
)  # fmt: skip


class StepTable:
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
                **{column: exact.get(column) for column in _ELEMENT_COLUMNS},
            )
