"""Two of msprobe's dumps: a map over ranks."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare import coverage
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.dumps.pairing import Gap, Pair, pair_calls
from trainprobe.analysis.compare.checks.dumps.step_judge import StepJudge
from trainprobe.analysis.compare.checks.dumps.suspects import Suspect
from trainprobe.analysis.compare.distance import as_real, element_statistics, factor_text
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.options import COLUMNS, Options, Row
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.readers.dumps import LossScale, dump_files
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.formats.msprobe_dump import DumpedCall, read_dump
from trainprobe.store.run.schema import Phase

_UNPROVEN_SCALE = "loss-scale-unproven"
_DOUBTS = (Cause.NAN.value, _UNPROVEN_SCALE)
_RECORD = "Statistics can hide small errors, so the fault may be earlier. `trainprobe record` records more detail."
_ADVICE = {Cause.RANDOM: "Dump both with dropout off.", Cause.TIE: "Dump both in float32, or on another batch."}


def compare_dumps(bench_path: str, target_path: str, options: Options) -> Comparison:
    """Compare two of msprobe's dumps. Each path is a `dump_path`, or a step or a rank in one."""
    bench, target = dump_files(bench_path), dump_files(target_path)
    if len(bench) == len(target) == 1:  # two files that the user chose
        bench = dict(zip(target, bench.values(), strict=True))
    by_rank: dict[int, list[tuple[int, str, str]]] = {}
    for step, rank in sorted(bench.keys() & target.keys(), key=lambda place: place[::-1]):
        by_rank.setdefault(rank, []).append((step, bench[step, rank], target[step, rank]))
    total = RankResult()
    shared = options.tolerance, options.mapping or Mapping(), options.on_row is not None
    jobs = ((rank, files, *shared) for rank, files in by_rank.items())
    with options.open_pool(len(by_rank)) as pool:
        for result in pool.map(_compare_rank, jobs):
            _add(total, result)
            options.give_rows(result.rows)
    steps = sorted({step for files in by_rank.values() for step, _, _ in files})
    steps = [step for step in steps if total.origin is None or step <= total.origin.step]
    compared = {"kind": "msprobe", "ranks": list(by_rank), "steps": steps, "tensors": total.tensors}
    compared |= {"paired_calls": total.paired, "whole_tensors": total.whole}
    compared |= {name: {"calls": total.calls[side]} for side, name in enumerate(RUN_NAMES)}
    comparison = Comparison(compared, coverage=_coverage(total, steps, list(by_rank)), mapping=options.mapping)
    coverage.check_dumps(comparison, set(bench), set(target))
    if total.origin is not None:
        _add_origin(comparison, total.origin, total.message)
    elif not total.tensors or total.paired < th.DUMP_ENOUGH_PAIRED * min(total.calls):
        message = f"only {total.paired:,} calls could be paired, with {total.tensors:,} tensors that have values"
        advice = "Dump the same model, steps and level; for modules with other names, give --mapping."
        comparison.warn("nothing-comparable", message, advice, is_doubt=True)
    elif total.last_error > th.GROSS:
        message = "the last results differ by over 20%, but no single call explains the difference"
        comparison.warn("drifted", message, _RECORD, is_doubt=True)
    for finding in total.remarks.values():
        (comparison.doubts if total.origin is None and finding.code in _DOUBTS else comparison.remarks).append(finding)
    return comparison


def _add_origin(comparison: Comparison, origin: Origin, message: str) -> None:
    """`message` replaces the cause's own."""
    if not origin.is_fault:
        comparison.add_origin(origin, advice=_ADVICE[origin.cause])
    elif origin.cause is Cause.WEIGHT and origin.step and origin.evidence["is_first_step"]:
        message = f"{origin.tensor} already differs at step {origin.step}, when it is first compared"
        comparison.warn("parted-earlier", message, "Compare the dumps from step 0.", is_doubt=True)
    else:
        comparison.add_origin(origin, module=None if origin.evidence["level"] == "L1" else origin.module)
        finding = comparison.faults[0]
        if message:
            finding.message = message + (f": {origin.details[-1]}" if "factor" in origin.evidence else "")
            finding.advice = "Read the code around this line, or record both with trainprobe."
        elif origin.evidence["is_lower_bound"] and origin.cause is Cause.RESULT:
            finding.advice += f" {_RECORD}"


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


def _coverage(total: RankResult, steps: list[int], ranks: list[int]) -> list[str]:
    if not steps:
        return ["nothing"]
    lines = [f"{total.paired:,} pairs of calls, in step {format_spans(steps)} of rank {format_spans(ranks)}"]
    if total.whole:
        lines.append(f"{total.whole:,} whole tensors")
    if total.tensors > total.whole:
        lines.append(f"{total.tensors - total.whole:,} tensors by their summaries, whose error is a lower bound")
    for name, calls in zip(RUN_NAMES, total.calls, strict=True):
        lines += [f"{calls - total.paired:,} calls only in the {name}"] if calls > total.paired else []
    return lines


@dataclasses.dataclass
class RankResult:
    origin: Origin | None = None
    message: str = ""
    remarks: dict[str, Finding] = dataclasses.field(default_factory=dict)
    rows: list[Row] = dataclasses.field(default_factory=list)
    calls: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    paired: int = 0
    tensors: int = 0
    whole: int = 0  # of the tensors, those compared exactly
    last_error: float = 0.0  # of the last forward results


def _compare_rank(
    rank: int, files: list[tuple[int, str, str]], tolerance: float, mapping: Mapping, wants_rows: bool
) -> RankResult:
    """`files` are each step's number and its two dump.json. Ranks are independent, so this can run anywhere."""
    result = RankResult()
    for step, *paths in files:
        if result.origin is not None and not wants_rows:
            break
        bench, target = map(read_dump, paths)
        for call in bench.calls + target.calls:
            if call.is_module and not family(call.op).has_rule:  # most are the user's own classes
                call.op = call.op.rpartition(".")[2]
        pairs, last_lone, scale = pair_calls(bench, target, mapping)
        judge = StepJudge(pairs, step, tolerance)
        suspect = None if result.origin else judge.first_suspect()
        if result.origin is None:
            _count(result, pairs, len(bench.calls), len(target.calls))
            _remark(result, pairs, judge, scale, step, rank)
        if suspect is not None:
            result.origin, result.message = _origin(suspect, pairs[suspect.index], step, rank), suspect.message
            result.origin.evidence |= {"is_first_step": step == files[0][0], "level": target.level}
        if wants_rows:
            result.rows += ([rank, step, *row[2:]] for row in _rows(pairs, last_lone, judge, suspect))
    return result


def _count(result: RankResult, pairs: list[Pair], ours: int, theirs: int) -> None:
    gaps = [gap for pair in pairs for gap in pair.outputs or pair.inputs]
    result.calls = [result.calls[0] + ours, result.calls[1] + theirs]
    result.paired += len(pairs)
    result.tensors += len(gaps)
    result.whole += sum(bool(gap.is_exact and gap.bench.file) for gap in gaps)
    forward = [pair for pair in pairs if _phase(pair.target) == Phase.FORWARD]
    last = sorted(gap.error for pair in forward[-th.LAST_RESULTS :] for gap in pair.outputs)
    result.last_error = max([result.last_error, *last[len(last) // 2 :][:1]])


def _remark(result: RankResult, pairs: list[Pair], judge: StepJudge, scale: LossScale, step: int, rank: int) -> None:
    def add(code: str, message: str, advice: str, *place: Any) -> None:
        result.remarks.setdefault(code, Finding("warning", code, message, advice, *place))

    if judge.working[0] != judge.working[1]:
        coarser = "target" if judge.working[1] > judge.working[0] else "benchmark"
        advice = "A fault smaller than that rounding cannot be seen; dump both in float32 to look closer."
        add("precision-differs", f"the {coarser} computes in a lower precision throughout", advice)
    larger = f"the target's gradients are {scale.ratio:g} times the benchmark's"
    if not scale.is_proven:
        advice = "Dump both at level L1 or mix, with the scaler's calls between `start` and `stop`."
        add(_UNPROVEN_SCALE, f"{larger}: that may be a loss scale for float16, but the dumps show no scaler", advice)
    elif scale.ratio != 1:
        add("loss-scale", f"{larger} because of a loss scale, which was divided out", "")
    for pair in pairs:
        call = pair.target
        place = rank, step, call.module, call.op, call.file, call.line
        if any(gap.bits_differ for gap in pair.outputs) and not any(gap.bits_differ for gap in pair.inputs):
            advice = "If the two should be the same bit for bit, start with this call."
            message = f"{call.op} is the first call with the same inputs and a different checksum"
            add("bits-differ", message, advice, *place)
        is_nan = any(math.isnan(gap.bench.max or 0) and math.isnan(gap.target.max or 0) for gap in pair.outputs)
        if is_nan and "empty" not in call.op:
            advice = "Compare with a benchmark that trains well."
            add(Cause.NAN.value, f"{call.op} returns NaN in both dumps", advice, *place)


def _phase(call: DumpedCall) -> str:
    if ".distributed." in call.op:
        return Phase.COMMUNICATION
    return Phase.OPTIMIZER if call.in_optimizer else Phase.FORWARD if call.direction == "forward" else Phase.BACKWARD


def _elements(gap: Gap) -> dict[str, Any] | None:
    if not (gap.error and gap.bench.file and gap.target.file):
        return None
    ours, theirs = gap.bench.values(), gap.target.values()
    return None if ours is None or theirs is None else element_statistics(as_real(ours), as_real(theirs))


def _origin(suspect: Suspect, pair: Pair, step: int, rank: int) -> Origin:
    call, gap = suspect.call, suspect.gap
    phase = {Cause.WEIGHT: Phase.WEIGHT, Cause.INPUT: Phase.INPUT}.get(suspect.cause) or _phase(call)
    module = call.module if suspect.module is None else suspect.module
    origin = Origin(suspect.cause, phase, module, call.op, call.file, call.line, call.source, pair.position)
    origin.in_benchmark, origin.step, origin.rank, origin.position = suspect.in_benchmark, step, rank, pair.position
    origin.error, origin.expected, origin.tensor = gap.error, suspect.expected, suspect.tensor
    if call is pair.target and not any(gap is each for each in pair.inputs + pair.parameters):
        origin.inherited = max((each.error for each in pair.inputs), default=0.0)
    origin.details = list(suspect.details)
    if gap.mismatch == "shape":
        origin.details.append(str(Difference("the shape", list(gap.bench.shape), list(gap.target.shape))))
    statistics = {
        name: [getattr(gap.bench, name), getattr(gap.target, name)] for name in ("max", "min", "mean", "norm")
    }
    origin.evidence = {"call": call.name, "statistics": statistics, "is_lower_bound": not gap.is_exact}
    if (factor := gap.factor()) is not None:
        origin.evidence["factor"] = factor
        origin.details.append(f"the target's values are {factor_text(factor)} times the benchmark's")
    if elements := _elements(gap):
        origin.evidence["elements"] = elements
    return origin


def _rows(
    pairs: list[Pair], last_lone: tuple[list[DumpedCall], list[DumpedCall]], judge: StepJudge, suspect: Suspect | None
) -> Iterator[Row]:
    def row(call: DumpedCall, status: str, **cells: Any) -> Row:
        cells |= {"phase": _phase(call), "kind": "module" if call.is_module else "api"}
        cells.setdefault("tensor", call.name)
        cells |= {name: getattr(call, name) for name in ("module", "op", "file", "line", "source")}
        cells["status"] = "origin" if suspect is not None and call is suspect.call else status
        return [cells.get(column) for column in COLUMNS]

    def lone_rows(lone: tuple[list[DumpedCall], list[DumpedCall]]) -> Iterator[Row]:
        yield from (row(call, "only in benchmark") for call in lone[0])
        yield from (row(call, "only in target") for call in lone[1])

    for pair in pairs:
        yield from lone_rows(pair.lone)
        shared: dict[str, Any] = {
            "bench_args": json.dumps(pair.bench.args),
            "target_args": json.dumps(pair.target.args),
        }
        shared["inherited"] = max((gap.error for gap in pair.inputs), default=0.0)
        if not pair.outputs:
            yield row(pair.target, "paired", **shared)
        for gap in pair.outputs:
            yield row(
                pair.target,
                "inherited" if gap.error or gap.bits_differ else "equal",
                tensor=f"{pair.target.name}.{gap.target.name}",
                error=gap.error,
                expected=judge.expected.get(id(gap)),
                shape=str(list(gap.target.shape)),
                bench_dtype=gap.bench.dtype,
                target_dtype=gap.target.dtype,
                bench_norm=gap.bench.norm,
                target_norm=gap.target.norm,
                **shared,
                **(_elements(gap) or {}),
            )
    yield from lone_rows(last_lone)
