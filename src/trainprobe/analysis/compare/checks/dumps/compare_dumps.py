"""Two of msprobe's dumps: a map over ranks, and the verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.dumps.ranks import UNPROVEN_SCALE, RankResult, compare_rank
from trainprobe.analysis.compare.distance import GROSS
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.analysis.compare.table import Row
from trainprobe.common.pools import OpenPool
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, worst_first
from trainprobe.formats.msprobe_dump import find_dumps

_ENOUGH_PAIRED = 0.5  # of the smaller dump; one without dataflow cannot account for the rest
_DOUBTS = (Cause.NAN.value, UNPROVEN_SCALE)
_RECORD = "Statistics can hide small errors, so the fault may be earlier. `trainprobe record` records more detail."
_ADVICE = {Cause.RANDOM: "Dump both with dropout off.", Cause.TIE: "Dump both in float32, or on another batch."}


def compare_dumps(
    bench_path: str,
    target_path: str,
    tolerance: float,
    mapping: Mapping | None,
    open_pool: OpenPool,
    on_row: Callable[[Row], None] | None,
) -> Comparison:
    bench, target = _found(bench_path), _found(target_path)
    if len(bench) == len(target) == 1:  # two files that the user chose
        bench = dict(zip(target, bench.values(), strict=True))
    by_rank: dict[int, list[tuple[int, str, str]]] = {}
    for step, rank in sorted(bench.keys() & target.keys(), key=lambda place: place[::-1]):
        by_rank.setdefault(rank, []).append((step, bench[step, rank], target[step, rank]))
    total = RankResult()
    jobs = ((rank, files, tolerance, mapping or Mapping(), on_row is not None) for rank, files in by_rank.items())
    with open_pool(len(by_rank)) as pool:
        for result in pool.map(compare_rank, jobs):
            _add(total, result)
            if on_row is not None:
                for row in result.rows:
                    on_row(row)
    steps = sorted({step for files in by_rank.values() for step, _, _ in files})
    steps = [step for step in steps if total.origin is None or step <= total.origin.step]
    doubts, remarks = _left_out(set(bench), set(target))
    remarks += total.remarks.values()
    origin, errors = total.origin, []
    if origin is None:
        doubts += _unaccounted(total) + [remark for remark in remarks if remark.code in _DOUBTS]
        remarks = [remark for remark in remarks if remark.code not in _DOUBTS]
    elif not origin.is_fault:
        doubts.append(dataclasses.replace(origin.finding("warning"), advice=_ADVICE[origin.cause]))
    elif origin.cause is Cause.WEIGHT and origin.step and origin.evidence["is_first_step"]:
        message = f"{origin.tensor} already differs at step {origin.step}, when it is first compared"
        doubts.append(Finding("warning", "parted-earlier", message, "Compare the dumps from step 0."))
    else:
        errors.append(_finding(origin, total.message))
    compared = {"kind": "msprobe", "ranks": list(by_rank), "steps": steps, "tensors": total.tensors}
    compared |= {"paired_calls": total.paired, "whole_tensors": total.whole}
    compared |= {name: {"calls": total.calls[side]} for side, name in enumerate(("benchmark", "target"))}
    return Comparison(
        "diverged" if errors else "inconclusive" if doubts else "match",
        worst_first([*errors, *doubts, *remarks]),
        compared,
        [],
        [],
        origin if errors else None,
        (),
        _coverage(total, steps, list(by_rank)),
        mapping,
    )


def _found(path: str) -> dict[tuple[int, int], str]:
    if not (found := find_dumps(path)):
        raise TrainprobeError(f"{path} holds no dump.json; name msprobe's dump_path, or a step or rank in it")
    return found


def _add(total: RankResult, result: RankResult) -> None:
    """A collective passes a fault on, so the earliest rank is the one at fault."""
    if result.origin and (total.origin is None or result.origin.order < total.origin.order):
        total.origin, total.message = result.origin, result.message
    total.remarks = result.remarks | total.remarks
    total.calls = [ours + theirs for ours, theirs in zip(total.calls, result.calls, strict=True)]
    total.paired += result.paired
    total.tensors += result.tensors
    total.whole += result.whole
    total.last_error = max(total.last_error, result.last_error)


def _finding(origin: Origin, message: str) -> Finding:
    finding = origin.finding("error")
    if origin.evidence["level"] == "L1":
        finding.module = None
    if message:
        message += f": {origin.details[-1]}" if "factor" in origin.evidence else ""
        finding.message, finding.advice = message, "Read the code around this line, or record both with trainprobe."
    elif origin.evidence["is_lower_bound"] and origin.cause is Cause.RESULT:
        finding.advice += f" {_RECORD}"
    return finding


def _left_out(bench: set[tuple[int, int]], target: set[tuple[int, int]]) -> tuple[list[Finding], list[Finding]]:
    """The findings that forbid `match`, and the others."""
    found: tuple[list[Finding], list[Finding]] = [], []
    for name, own, other in (("benchmark", bench, target), ("target", target, bench)):
        steps = {step for step, _ in other}
        lone_ranks = {rank for step, rank in own - other if step in steps}
        for findings, what, lone in zip(
            found, ("rank", "step"), (lone_ranks, {s for s, _ in own} - steps), strict=True
        ):
            if lone:
                message = f"only the {name} has {what} {format_spans(lone)}, which was not compared"
                findings.append(Finding("warning", f"{what}-missing", message, f"Dump the same {what}s of both."))
    return found


def _unaccounted(total: RankResult) -> list[Finding]:
    if not total.tensors or total.paired < _ENOUGH_PAIRED * min(total.calls):
        message = f"only {total.paired:,} calls could be paired, with {total.tensors:,} tensors that have values"
        advice = "Dump the same model, steps and level; for modules with other names, give --mapping."
        return [Finding("warning", "nothing-comparable", message, advice)]
    if total.last_error > GROSS:
        message = "the last results differ by over 20%, but no single call explains the difference"
        return [Finding("warning", "drifted", message, _RECORD)]
    return []


def _coverage(total: RankResult, steps: list[int], ranks: list[int]) -> list[str]:
    if not steps:
        return ["nothing"]
    lines = [f"{total.paired:,} pairs of calls, in step {format_spans(steps)} of rank {format_spans(ranks)}"]
    if total.whole:
        lines.append(f"{total.whole:,} whole tensors")
    if total.tensors > total.whole:
        lines.append(f"{total.tensors - total.whole:,} tensors by their summaries, whose error is a lower bound")
    for name, calls in zip(("benchmark", "target"), total.calls, strict=True):
        lines += [f"{calls - total.paired:,} calls only in the {name}"] if calls > total.paired else []
    return lines
