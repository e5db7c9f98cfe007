"""Comparing two runs: a map over ranks, a join over collectives, and the verdict."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from typing import Any, Literal

from trainprobe.accuracy.distance import GROSS
from trainprobe.accuracy.exchanges import unexplained_exchanges
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.ranks import compare_rank
from trainprobe.accuracy.table import Row
from trainprobe.accuracy.tally import Counts, Tally
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, strict_json, worst_first
from trainprobe.spans import format_spans
from trainprobe.store.reader import Run, open_run

DEFAULT_TOLERANCE = 5e-7
_ENOUGH_COMPARED = 0.9
_LISTED_ORIGINS = 10
_SPREAD_POINTS = 5

Verdict = Literal["match", "diverged", "inconclusive"]


@dataclasses.dataclass
class Comparison:
    """`verdict`, `origin`, `findings` and `to_json()` are what `trainprobe compare --json` prints."""

    verdict: Verdict
    findings: list[Finding]
    compared: dict[str, Any]
    losses: list[dict[str, Any]]
    spread: list[dict[str, Any]]
    first_origin: Origin | None
    runs: tuple[Run, Run] = dataclasses.field(repr=False)

    @property
    def origin(self) -> dict[str, Any] | None:
        return self.first_origin.summary() if self.first_origin is not None else None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        extras = {"compared": self.compared, "losses": self.losses, "spread": self.spread}
        return {"verdict": self.verdict, "origin": self.origin, "findings": findings, **strict_json(extras)}


def compare_runs(
    bench_path: str | os.PathLike[str],
    target_path: str | os.PathLike[str],
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    executor: Callable[[int], Executor] | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> Comparison:
    """`executor` makes a pool for so many ranks. Rows for `on_row` are made in this process."""
    if not 0 <= tolerance < math.inf:
        raise TrainprobeError(f"tolerance {tolerance} is not a relative error; give one such as 1e-4")
    bench, target = open_run(bench_path), open_run(target_path)
    ranks = sorted(bench.workers.keys() & target.workers.keys())
    work = (
        ranks,
        [bench.workers[r] for r in ranks],
        [target.workers[r] for r in ranks],
        itertools.repeat(tolerance),
    )
    if executor is not None and on_row is None and len(ranks) > 2:
        with executor(len(ranks)) as pool:
            tallies = list(pool.map(compare_rank, *work))
    else:
        tallies = list(map(compare_rank, *work, itertools.repeat(on_row)))
    return _conclude(bench, target, tallies)


def _conclude(bench: Run, target: Run, tallies: list[Tally]) -> Comparison:
    counts = Counts()
    for tally in tallies:
        counts.add(tally.counts)
    origins = _in_order(tallies)
    faults = [origin for origin in origins if origin.is_fault]
    doubts = [origin.finding("warning") for origin in origins if not origin.is_fault][:1]
    doubts += _once(finding for tally in tallies for finding in tally.doubts.values())
    gaps, remarks = _what_was_left_out(bench, target)
    doubts += gaps
    if not origins and not gaps:
        doubts += _unaccounted(counts, tallies)
    remarks += _once(finding for tally in tallies for finding in tally.remarks.values())
    errors = [origin.finding("error") for origin in faults[:_LISTED_ORIGINS]]
    if any(origin.cause is Cause.MODE for origin in faults):
        remarks = [finding for finding in remarks if finding.code != Cause.MODE.value]
    first = faults[0] if faults else None
    shown = next((tally for tally in tallies if first and tally.rank == first.rank), tallies[0] if tallies else None)
    steps = {s for t in tallies for s in bench.workers[t.rank].steps.keys() & target.workers[t.rank].steps.keys()}
    compared = {
        "ranks": [tally.rank for tally in tallies],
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
        [dataclasses.asdict(loss) for loss in shown.losses] if shown else [],
        _spread(shown.spread) if shown and origins else [],
        first,
        (bench, target),
    )


def _in_order(tallies: list[Tally]) -> list[Origin]:
    """Every rank's origins, earliest first, without those that a collective brought from another rank."""
    origins = [origin for tally in tallies for origin in tally.origins.values()] + unexplained_exchanges(tallies)
    distinct: dict[Hashable, Origin] = {}
    for origin in sorted(origins, key=lambda origin: (origin.step, origin.position, origin.rank)):
        if origin.cause is Cause.EXCHANGE and distinct:
            continue
        first = distinct.setdefault(origin.identity, origin)
        if origin.rank not in first.evidence.setdefault("ranks", []):
            first.evidence["ranks"].append(origin.rank)
    return list(distinct.values())


def _once(findings: Iterable[Finding]) -> list[Finding]:
    """The ranks of one job mostly say the same."""
    distinct: dict[Hashable, Finding] = {}
    for finding in findings:
        distinct.setdefault((finding.code, finding.message), finding)
    return list(distinct.values())


def _what_was_left_out(bench: Run, target: Run) -> tuple[list[Finding], list[Finding]]:
    """Ranks and steps that only one run has: the findings that forbid `match`, and the others."""
    doubts: list[Finding] = []
    remarks: list[Finding] = []
    shared = sorted(bench.workers.keys() & target.workers.keys())
    for name, run, other in (("benchmark", bench, target), ("target", target, bench)):
        if ranks := run.workers.keys() - other.workers.keys():
            message = f"only the {name} has rank {format_spans(ranks)}, which was not compared"
            advice = "Record the same ranks of two jobs of one size; copy every node's folder into the run."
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


def _unaccounted(counts: Counts, tallies: list[Tally]) -> list[Finding]:
    """No origin was found. That is a match only if enough was compared, and the results do agree."""
    shares = [
        done / total if total else 0.0
        for done, total in zip(counts.model_calls_judged, counts.model_calls, strict=True)
    ]
    if not counts.tensors or max(shares) < _ENOUGH_COMPARED or min(shares) < 1 - _ENOUGH_COMPARED:
        message = f"only {shares[0]:.0%} of the benchmark's model and {shares[1]:.0%} of the target's could be compared"
        return [Finding("warning", "nothing-comparable", message, "Check that both runs train the same model.")]
    error = max(tally.largest_output_error for tally in tallies)
    if error > GROSS:
        size = f"by {error:.1e}" if math.isfinite(error) else "in kind"
        message = f"the model's outputs differ {size}, though no single call stands out"
        advice = "Record both runs in float32 at --level api, where less is put down to rounding."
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
