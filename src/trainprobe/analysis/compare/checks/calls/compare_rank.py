"""Comparing one rank of two runs, step by step. Ranks are independent, so this can run anywhere."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

from trainprobe.analysis.compare.align.calls import in_target_order, partners_in
from trainprobe.analysis.compare.align.mapping import Mapping, infer_mapping, rename_benchmark
from trainprobe.analysis.compare.checks.calls.bits import restore_statistics, trace_bits
from trainprobe.analysis.compare.checks.calls.following import set_transposed_apart
from trainprobe.analysis.compare.checks.calls.judge_step import judge_step
from trainprobe.analysis.compare.checks.calls.marks import Marker, with_twins
from trainprobe.analysis.compare.checks.calls.restored import check_restored, set_totals_aside
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.checks.calls.tally import Tally
from trainprobe.analysis.compare.distance import Distance, element_statistics
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.options import COLUMNS, ELEMENT_COLUMNS, Options, Row
from trainprobe.analysis.compare.origins import Origin
from trainprobe.common.progress import tracked
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Worker
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


def compare_rank(rank: int, bench: Worker, target: Worker, options: Options) -> Tally:
    tally = Tally(rank, options.tolerance)
    mapping, known = options.mapping or Mapping(), set[str]()
    for number in tracked(sorted(bench.steps.keys() & target.steps.keys()), "steps"):
        ours, theirs = Step(bench.steps[number]), Step(target.steps[number])
        set_transposed_apart(ours, theirs)
        if not known:
            _remark_on_mapping(mapping, ours, theirs, tally)
        if not known.issuperset(theirs.tensors.name):  # a later step may use an expert for the first time
            known.update(theirs.tensors.name)
            mapping = tally.mapping = infer_mapping(ours, theirs, mapping)
        rename_benchmark(ours, theirs, mapping)
        _compare_step(number, ours, theirs, tally, options)
        del ours, theirs  # before the next step is read
    return tally


def _compare_step(number: int, bench: Step, target: Step, tally: Tally, options: Options) -> None:
    for step in (bench, target) if options.offset else ():
        set_totals_aside(step)
    pair = StepPair(number, bench, target, tally)
    table = StepTable(tally.rank, number, bench, target) if options.on_row else None
    marker = Marker(pair) if options.keeps_marks else None
    observers = [observer for observer in (table, marker) if observer]

    def observe(t: int, link: Link, gap: Distance, explained: float) -> None:
        for observer in observers:
            observer.observe(t, link, gap, explained)

    pair.observe = observe if observers else None
    judge_step(pair)
    restore_statistics(pair)
    has_bits = bench.has_digests and target.has_digests and bench.device == target.device
    if options.exact or (has_bits and not tally.is_followed):
        trace_bits(pair)
    else:
        tally.bits.unknown += target.tensors.count
    if options.offset:
        check_restored(pair, options.offset)
    partners = with_twins(bench.calls, target.calls, pair.target.partner) if observers else ()
    if marker:
        tally.marks[number] = marker.finish(partners)
    for origin in filter(None, (*tally.origins.values(), *tally.unrestored.values(), tally.bits.first)):
        if origin.step == number:
            _add_evidence(origin, bench, target)
    _count(pair.bench, pair.target, tally)
    for finding in pair.precision.remarks():
        tally.remark(finding)
    for name, step in (("benchmark", bench), ("target", target)):
        _remark_on_step(name, number, step, tally)
    if table:
        options.give_rows(table.rows(pair.bench, pair.target, partners))


def _remark_on_mapping(given: Mapping, bench: Step, target: Step, tally: Tally) -> None:
    """A line with a misspelt name would otherwise pass for having been applied."""
    if not (lines := given.modules | given.weights):
        return
    ours, theirs = (
        {
            ".".join(name.split(".")[:end])
            for name in {*step.calls.module, *step.tensors.name}
            for end in range(name.count(".") + 2)
        }
        for step in (bench, target)
    )
    if unused := [f"{name}: {other}" for name, other in lines.items() if name not in theirs or other not in ours]:
        more = f" and {len(unused) - 1} more name" if len(unused) > 1 else " names"
        message = f"the mapping's line `{unused[0]}`{more} a module or weight that a run does not have"
        tally.remark(
            Finding("warning", "mapping-unused", message, "Put the target's name first, then the benchmark's.")
        )


def _add_evidence(origin: Origin, bench: Step, target: Step) -> None:
    calls = (bench if origin.in_benchmark else target).calls
    forward = calls.forward[origin.call] if calls.forward[origin.call] >= 0 else origin.call
    callers, module = [], calls.parent[forward]
    while module >= 0:
        callers.append(f"{calls.file[module]}:{calls.line[module]}")
        module = calls.parent[module]
    callers = [caller for caller in dict.fromkeys(callers) if caller != f"{origin.file}:{origin.line}"]
    origin.evidence |= {"micro_step": calls.micro_step[origin.call], "callers": callers}
    if origin.tensors is not None:
        b, t = origin.tensors
        origin.evidence |= {"shape": list(target.tensors.shape[t]), "dtype": target.tensors.dtype[t]}
        if statistics := element_statistics(WholeTensors(bench).get(b), WholeTensors(target).get(t)):
            origin.evidence["elements"] = statistics


def _count(bench: Side, target: Side, tally: Tally) -> None:
    counts = tally.counts
    for which, side in enumerate((bench, target)):
        calls = side.calls
        for call in range(calls.count):
            if calls.kind[call] == Kind.MODULE or calls.phase[call] == Phase.RECOMPUTE:
                continue
            paired = side.partner[call] >= 0
            counts.calls[which] += 1
            counts.paired += paired and side is target
            counts.bridged[which] += side.accounted[call] and not paired
            outputs = calls.outputs[call]
            # Logging computes nothing that is differentiated, and cannot make a comparison incomplete.
            is_result = bool(outputs) and side.tensors.call[outputs[0]] == call
            in_model = (
                calls.parent[call] >= 0
                and is_result
                and (side.tensors.requires_grad[outputs[0]] or any(side.tensors.name[t] for t in calls.inputs[call]))
            )
            if in_model or calls.phase[call] == Phase.BACKWARD or calls.kind[call] in (Kind.SAVED, Kind.UPDATE):
                counts.model_calls[which] += 1
                counts.model_calls_judged[which] += side.accounted[call]


def _remark_on_step(run: str, number: int, step: Step, tally: Tally) -> None:
    if not step.complete:
        message = f"the {run} ended in the middle of step {number}; only its start was compared"
        tally.remark(Finding("warning", "step-unfinished", message, "See the job's log.", tally.rank, number))
    if step.update_skipped and run == "benchmark":
        message = f"GradScaler skipped step {number}, whose overflowed gradients were not checked"
        tally.remark(Finding("info", "overflow", message))
    for note in step.notes:
        tally.remarks.setdefault(note, Finding("info", "unseen", note))


class StepTable:
    """A row for each compared output, and for each call that only one run has."""

    def __init__(self, rank: int, number: int, bench: Step, target: Step) -> None:
        self._place = [rank, number]
        self._whole = WholeTensors(bench), WholeTensors(target)
        self._seen: dict[int, list[tuple[str, int, int, Distance, float]]] = collections.defaultdict(list)

    def observe(self, t: int, link: Link, gap: Distance, explained: float) -> None:
        self._seen[t].append((*link, gap, explained))

    def rows(self, bench: Side, target: Side, partners: Sequence[int]) -> Iterator[Row]:
        for is_targets, call in in_target_order(partners_in(partners, bench.calls.count), target.calls.count):
            if is_targets and partners[call] >= 0 and target.calls.phase[call] != Phase.RECOMPUTE:
                yield from self._paired_rows(bench, target, call, partners[call])
            else:
                yield self._lone_row(target if is_targets else bench, call)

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

    def _paired_rows(self, bench: Side, target: Side, t: int, b: int) -> Iterator[Row]:
        is_origin = t in target.origins
        shared = {
            "bench_args": bench.calls.args[b],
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
