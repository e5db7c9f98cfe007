"""Comparing two runs: a map over ranks, and a join over collectives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

from trainprobe.analysis.compare import coverage
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.calls.compare_rank import compare_rank
from trainprobe.analysis.compare.checks.calls.exchanges import Exchanges, is_exchange
from trainprobe.analysis.compare.checks.calls.following import worst_first
from trainprobe.analysis.compare.checks.calls.tally import Counts, Sharpness, Tally
from trainprobe.analysis.compare.options import Marks, Options, Row
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.restoring import Part
from trainprobe.analysis.compare.verdict import RUN_NAMES, Bits, Comparison
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Run, Worker


def compare_runs(bench: Run, target: Run, options: Options) -> Comparison:
    """Compare the ranks and steps that `bench` and `target`, of one layout, both have, call by call."""
    if isinstance(follow := bench.manifest.get("follow"), dict):
        raise TrainprobeError(f"{bench.folder.path} is a follower; name its leader first: {follow.get('run')}")
    if options.exact and target.is_follower:
        raise TrainprobeError(f"{target.folder.path} has taken its leader's bits; for --exact, record without --follow")
    ranks, total = sorted(bench.workers.keys() & target.workers.keys()), _Total()
    with options.open_pool(len(ranks)) as pool:
        # In this process the rows are handed on as they come. A worker sends them with its result.
        sends_rows = pool.executor is not None and options.on_row is not None
        own = options if pool.executor is None else dataclasses.replace(options, executor=None, on_row=None)
        jobs = ((rank, bench.workers[rank], target.workers[rank], own, sends_rows) for rank in ranks)
        for tally, rows in pool.map(_compare_job, jobs):
            total.add(tally)
            options.give_rows(rows)
    return _conclude(bench, target, total)


def _compare_job(
    rank: int, bench: Worker, target: Worker, options: Options, sends_rows: bool
) -> tuple[Tally, list[Row]]:
    rows: list[Row] = []
    options = dataclasses.replace(options, on_row=rows.append) if sends_rows else options
    return compare_rank(rank, bench, target, options), rows


class _Total:
    """The ranks' tallies, folded in one at a time."""

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.counts = Counts()
        self.sharpness = Sharpness()
        self.mapping = Mapping()
        self.bits, self.has_drifted = Bits(), False
        self.unrestored: dict[Part, Origin] = {}
        self.largest_output_error = 0.0
        self.losses: list[dict[str, Any]] = []
        self.spread: list[tuple[str, int, float]] = []
        self.marks: dict[int, dict[int, Marks]] = {}
        # The ranks of one job mostly say the same.
        self.doubts: dict[Hashable, Finding] = {}
        self.remarks: dict[Hashable, Finding] = {}
        self._origins: dict[Hashable, Origin] = {}
        self._exchanges = Exchanges()
        self._shown: tuple[bool, tuple[int, bool, int, int]] | None = None

    def add(self, tally: Tally) -> None:
        self.ranks.append(tally.rank)
        self.counts.add(tally.counts)
        self.sharpness.add(tally.sharpness)
        self.mapping.update(tally.mapping)
        self.bits.add(tally.bits)
        self.has_drifted |= tally.has_drifted
        for part, origin in tally.unrestored.items():
            self.unrestored[part] = min(self.unrestored.get(part, origin), origin, key=lambda found: found.step)
        self.largest_output_error = max(self.largest_output_error, tally.largest_output_error)
        for kept, findings in ((self.doubts, tally.doubts.values()), (self.remarks, tally.remarks.values())):
            for finding in findings:
                if len(kept) < th.KEPT_FINDINGS:
                    kept.setdefault((finding.code, finding.message), finding)
        for exchange in tally.exchanges:
            self._exchanges.add(exchange)
        received = [
            found.origin.order for found in tally.exchanges if found.origin and found.origin.op.endswith(".recv")
        ]
        received += [origin.order for origin in tally.origins.values() if origin.is_handed_over]
        for origin in tally.origins.values():
            origin.is_downstream = origin.is_handed_over or (bool(received) and min(received) < origin.order)
            known = self._origins.get(origin.identity, origin)
            first = self._origins[origin.identity] = min(known, origin, key=lambda found: found.order)
            first.evidence["ranks"] = [*known.evidence.get("ranks", []), origin.rank]
        if len(self._origins) > th.KEPT_FINDINGS:
            self._origins = dict(sorted(self._origins.items(), key=lambda item: item[1].order)[: th.KEPT_FINDINGS])
        # The losses and the spread are those of the rank where it began, if that rank has any.
        earliest = min(((not found.is_fault, found.order) for found in tally.origins.values()), default=None)
        is_first = earliest is not None and (self._shown is None or earliest < self._shown)
        if is_first:
            self._shown, self.spread = earliest, tally.spread
        if tally.marks and (is_first or not self.marks):
            self.marks = {tally.rank: tally.marks}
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
            for which, name in enumerate(RUN_NAMES)
        },
    }
    comparison = Comparison(compared, (bench, target), losses=total.losses, mapping=total.mapping, marks=total.marks)
    comparison.bits, comparison.unrestored, comparison.has_drifted = total.bits, total.unrestored, total.has_drifted
    faults = [origin for origin in origins if origin.is_fault]
    if target.is_follower:
        faults = worst_first(faults)
    else:
        del faults[th.LISTED_ORIGINS :]
    for origin in [*faults, *[origin for origin in origins if not origin.is_fault][:1]]:
        comparison.add_origin(origin)
    comparison.doubts += total.doubts.values()
    coverage.check_same_layout(comparison)
    is_mode_fault = any(origin.cause is Cause.MODE for origin in faults)
    comparison.remarks += (r for r in total.remarks.values() if not (is_mode_fault and r.code == Cause.MODE.value))
    if origins:
        comparison.spread = [] if target.is_follower else _spread(total.spread)
    else:
        comparison.floors = total.sharpness.floors
        if len(comparison.doubts) == len(total.doubts):  # no rank or step is missing
            _check_accounted(comparison, counts, total.largest_output_error)
    return comparison


def _check_accounted(comparison: Comparison, counts: Counts, error: float) -> None:
    """No origin was found. That is a match only if enough was compared, and the results do agree."""
    shares = [
        done / total if total else 0.0
        for done, total in zip(counts.model_calls_judged, counts.model_calls, strict=True)
    ]
    if not counts.tensors or max(shares) < th.ENOUGH_COMPARED or min(shares) < 1 - th.ENOUGH_COMPARED:
        message = f"only {shares[0]:.0%} of the benchmark's model and {shares[1]:.0%} of the target's could be compared"
        comparison.warn("nothing-comparable", message, "Check that both runs train the same model.", is_doubt=True)
    elif error > th.GROSS:
        size = f"by {error:.1e}" if math.isfinite(error) else "by a non-finite amount"
        message = f"the model's outputs differ {size}, but no single call explains the difference"
        advice = "Record both runs in float32 at --level api, where rounding hides less."
        comparison.warn("drifted", message, advice, is_doubt=True)


def _spread(points: list[tuple[str, int, float]]) -> list[dict[str, Any]]:
    """A few module outputs between the origin and the model's output."""
    if len(points) > th.SPREAD_POINTS:
        # Numbered modules are the layers, whose outputs are the stream that reaches the loss.
        layers = [point for point in points[1:-1] if point[0].rpartition(".")[2].isdecimal()]
        depth = min((module.count(".") for module, _, _ in layers), default=0)
        outer = [*(point for point in layers if point[0].count(".") == depth), points[-1]]
        stride = max(1.0, len(outer) / (th.SPREAD_POINTS - 1))
        picks = sorted({len(outer) - 1 - int(n * stride) for n in range(min(len(outer), th.SPREAD_POINTS - 1))})
        points = [points[0], *(outer[pick] for pick in picks)]
    return [{"module": module, "step": step, "error": error} for module, step, error in points]
