"""Comparing two runs: a map over ranks, a join over collectives, and the verdict."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Hashable
from typing import Any

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.calls.exchanges import Exchanges, is_exchange
from trainprobe.analysis.compare.checks.calls.ranks import compare_rank
from trainprobe.analysis.compare.checks.calls.tally import Counts, Loss, Tally
from trainprobe.analysis.compare.checks.replicas.compare_replicas import compare_replicas
from trainprobe.analysis.compare.checks.sharded.choice import layouts_differ
from trainprobe.analysis.compare.checks.sharded.compare_layouts import compare_layouts
from trainprobe.analysis.compare.distance import GROSS
from trainprobe.analysis.compare.marks import Marks
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.analysis.compare.sharpness import Sharpness
from trainprobe.analysis.compare.table import Row
from trainprobe.analysis.pooled import open_for_pool
from trainprobe.common.pools import OpenPool, no_pool
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, worst_first
from trainprobe.store.run.reader import Run, Worker

__all__ = ["DEFAULT_TOLERANCE", "Comparison", "compare_runs"]

DEFAULT_TOLERANCE = 5e-7
_ENOUGH_COMPARED = 0.9
_LISTED_ORIGINS = 10
_SPREAD_POINTS = 5
_KEPT = 200  # of distinct origins and remarks, over all ranks


def compare_runs(
    bench_path: str | os.PathLike[str],
    target_path: str | os.PathLike[str] | None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    mapping: Mapping | None = None,
    executor: OpenPool | None = None,
    on_row: Callable[[Row], None] | None = None,
    keeps_marks: bool = False,
) -> Comparison:
    """With no target, a run's ranks are checked against each other."""
    if not 0 <= tolerance < math.inf:
        raise TrainprobeError(f"tolerance {tolerance} is not a relative error; give one such as 1e-4")
    bench, open_pool = open_for_pool(bench_path, executor), executor or no_pool
    if target_path is None:
        return compare_replicas(bench, tolerance, open_pool)
    target = open_for_pool(target_path, executor)
    if layouts_differ(bench, target):
        return compare_layouts(bench, target, tolerance, mapping or Mapping(), open_pool, on_row)
    ranks, total = sorted(bench.workers.keys() & target.workers.keys()), _Total()
    wanted = on_row is not None, keeps_marks
    jobs = ((rank, bench.workers[rank], target.workers[rank], tolerance, mapping, *wanted) for rank in ranks)
    with open_pool(len(ranks)) as pool:
        if pool.executor is None:
            for rank, ours, theirs, *_ in jobs:
                marks: dict[int, Marks] = {}
                on_marks = marks.__setitem__ if keeps_marks else None
                total.add(compare_rank(rank, ours, theirs, tolerance, on_row, mapping, on_marks), marks)
        else:
            for tally, rows, marks in pool.map(_compare_elsewhere, jobs):
                total.add(tally, marks)
                if on_row is not None:
                    for row in rows:
                        on_row(row)
    return _conclude(bench, target, total)


def _compare_elsewhere(
    rank: int,
    bench: Worker,
    target: Worker,
    tolerance: float,
    mapping: Mapping | None,
    wants_rows: bool,
    wants_marks: bool,
) -> tuple[Tally, list[Row], dict[int, Marks]]:
    rows: list[Row] = []
    marks: dict[int, Marks] = {}
    on_row, on_marks = rows.append if wants_rows else None, marks.__setitem__ if wants_marks else None
    return compare_rank(rank, bench, target, tolerance, on_row, mapping, on_marks), rows, marks


class _Total:
    """The ranks' tallies, folded in one at a time."""

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.counts = Counts()
        self.sharpness = Sharpness()
        self.mapping = Mapping()
        self.largest_output_error = 0.0
        self.losses: list[Loss] = []
        self.spread: list[tuple[str, int, float]] = []
        self.marks: dict[int, dict[int, Marks]] = {}
        # The ranks of one job mostly say the same.
        self.doubts: dict[Hashable, Finding] = {}
        self.remarks: dict[Hashable, Finding] = {}
        self._origins: dict[Hashable, Origin] = {}
        self._exchanges = Exchanges()
        self._shown: tuple[bool, tuple[int, bool, int, int]] | None = None

    def add(self, tally: Tally, marks: dict[int, Marks]) -> None:
        self.ranks.append(tally.rank)
        self.counts.add(tally.counts)
        self.sharpness.add(tally.sharpness)
        self.mapping.modules |= tally.mapping.modules
        self.mapping.weights |= tally.mapping.weights
        self.largest_output_error = max(self.largest_output_error, tally.largest_output_error)
        for kept, findings in ((self.doubts, tally.doubts.values()), (self.remarks, tally.remarks.values())):
            for finding in findings:
                if len(kept) < _KEPT:
                    kept.setdefault((finding.code, finding.message), finding)
        for exchange in tally.exchanges:
            self._exchanges.add(exchange)
        received = [
            found.origin.order for found in tally.exchanges if found.origin and found.origin.op.endswith(".recv")
        ]
        for origin in tally.origins.values():
            origin.is_downstream = bool(received) and min(received) < origin.order
            known = self._origins.get(origin.identity, origin)
            first = self._origins[origin.identity] = min(known, origin, key=lambda found: found.order)
            first.evidence["ranks"] = [*known.evidence.get("ranks", []), origin.rank]
        if len(self._origins) > _KEPT:
            self._origins = dict(sorted(self._origins.items(), key=lambda item: item[1].order)[:_KEPT])
        # The losses and the spread are those of the rank where it began, if that rank has any.
        earliest = min(((not found.is_fault, found.order) for found in tally.origins.values()), default=None)
        is_first = earliest is not None and (self._shown is None or earliest < self._shown)
        if is_first:
            self._shown, self.spread = earliest, tally.spread
        if marks and (is_first or not self.marks):
            self.marks = {tally.rank: marks}
        if tally.losses and (is_first or not self.losses):
            self.losses = tally.losses

    def origins(self) -> list[Origin]:
        """Earliest first, without those that a collective brought from another rank."""
        origins = sorted([*self._origins.values(), *self._exchanges.unexplained()], key=lambda found: found.order)
        for origin in origins:
            origin.evidence.setdefault("ranks", [origin.rank])
        return [origin for origin in origins if not is_exchange(origin) or origin is origins[0]]


def _conclude(bench: Run, target: Run, total: _Total) -> Comparison:
    counts, origins = total.counts, total.origins()
    faults = [origin for origin in origins if origin.is_fault]
    doubts = [origin.finding("warning") for origin in origins if not origin.is_fault][:1]
    gaps, remarks = _what_was_left_out(bench, target)
    doubts += [*total.doubts.values(), *gaps]
    if not origins and not gaps:
        doubts += _unaccounted(counts, total.largest_output_error)
    remarks += total.remarks.values()
    errors = [origin.finding("error") for origin in faults[:_LISTED_ORIGINS]]
    if any(origin.cause is Cause.MODE for origin in faults):
        remarks = [finding for finding in remarks if finding.code != Cause.MODE.value]
    steps = {s for rank in total.ranks for s in bench.workers[rank].steps.keys() & target.workers[rank].steps.keys()}
    compared = {
        "ranks": total.ranks,
        "steps": sorted(steps),
        "tensors": counts.tensors,
        "paired_calls": counts.paired,
        **{
            name: {
                "calls": counts.calls[which],
                "judged_at_borders": counts.bridged[which],
                "not_compared": counts.calls[which] - counts.paired - counts.bridged[which],
            }
            for which, name in enumerate(("benchmark", "target"))
        },
    }
    return Comparison(
        "diverged" if faults else "inconclusive" if doubts else "match",
        worst_first([*errors, *doubts, *remarks]),
        compared,
        [dataclasses.asdict(loss) for loss in total.losses],
        _spread(total.spread) if origins else [],
        faults[0] if faults else None,
        (bench, target),
        mapping=total.mapping,
        marks=total.marks,
        sharpness=None if origins else total.sharpness.summary(),
    )


def _what_was_left_out(bench: Run, target: Run) -> tuple[list[Finding], list[Finding]]:
    """Ranks and steps that only one run has: the findings that forbid `match`, and the others."""
    doubts: list[Finding] = []
    remarks: list[Finding] = []
    shared = sorted(bench.workers.keys() & target.workers.keys())
    for name, run, other in (("benchmark", bench, target), ("target", target, bench)):
        if ranks := run.workers.keys() - other.workers.keys():
            message = f"only the {name} has rank {format_spans(ranks)}, which was not compared"
            advice = "Record the same ranks of both jobs, and copy every node's folder into the run."
            on_purpose = shared and other.manifest.get("ranks") is not None
            (remarks if on_purpose else doubts).append(Finding("warning", "rank-missing", message, advice))
        if steps := {s for rank in shared for s in run.workers[rank].steps.keys() - other.workers[rank].steps.keys()}:
            message = f"only the {name} has step {format_spans(steps)}, which was not compared"
            remarks.append(Finding("warning", "step-missing", message, "Record both runs with the same --steps."))
        if restarted := [rank for rank in shared if run.workers[rank].attempts > 1]:
            message = (
                f"rank {format_spans(restarted)} of the {name} ran more than once; its longest attempt was compared"
            )
            remarks.append(Finding("warning", "restarted", message, "Record a job that does not restart."))
    if shared and not any(bench.workers[rank].steps.keys() & target.workers[rank].steps.keys() for rank in shared):
        advice = "Record both runs with the same --steps."
        doubts.append(Finding("warning", "nothing-comparable", "the runs have no step in common", advice))
    return doubts, remarks


def _unaccounted(counts: Counts, error: float) -> list[Finding]:
    """No origin was found. That is a match only if enough was compared, and the results do agree."""
    shares = [
        done / total if total else 0.0
        for done, total in zip(counts.model_calls_judged, counts.model_calls, strict=True)
    ]
    if not counts.tensors or max(shares) < _ENOUGH_COMPARED or min(shares) < 1 - _ENOUGH_COMPARED:
        message = f"only {shares[0]:.0%} of the benchmark's model and {shares[1]:.0%} of the target's could be compared"
        return [Finding("warning", "nothing-comparable", message, "Check that both runs train the same model.")]
    if error > GROSS:
        size = f"by {error:.1e}" if math.isfinite(error) else "by a non-finite amount"
        message = f"the model's outputs differ {size}, but no single call explains the difference"
        advice = "Record both runs in float32 at --level api, where rounding hides less."
        return [Finding("warning", "drifted", message, advice)]
    return []


def _spread(points: list[tuple[str, int, float]]) -> list[dict[str, Any]]:
    """A few module outputs between the origin and the model's output."""
    if len(points) > _SPREAD_POINTS:
        # Numbered modules are the layers, whose outputs are the stream that reaches the loss.
        layers = [point for point in points[1:-1] if point[0].rpartition(".")[2].isdecimal()]
        depth = min((module.count(".") for module, _, _ in layers), default=0)
        outer = [*(point for point in layers if point[0].count(".") == depth), points[-1]]
        stride = max(1.0, len(outer) / (_SPREAD_POINTS - 1))
        picks = sorted({len(outer) - 1 - int(n * stride) for n in range(min(len(outer), _SPREAD_POINTS - 1))})
        points = [points[0], *(outer[pick] for pick in picks)]
    return [{"module": module, "step": step, "error": error} for module, step, error in points]
