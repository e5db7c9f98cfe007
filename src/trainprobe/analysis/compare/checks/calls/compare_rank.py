"""Comparing one rank of two runs, step by step. Ranks are independent, so this can run anywhere."""

from __future__ import annotations

from collections.abc import Callable

from trainprobe.analysis.compare.align.mapping import Mapping, infer_mapping, rename_benchmark
from trainprobe.analysis.compare.checks.calls.judge_step import judge_step
from trainprobe.analysis.compare.checks.calls.observers import Marker, StepTable
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.checks.calls.tally import Tally
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.elements import element_statistics
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.table import Marks, OnRow
from trainprobe.common.progress import tracked
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Worker
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


def compare_rank(
    rank: int,
    bench: Worker,
    target: Worker,
    tolerance: float,
    on_row: OnRow = None,
    mapping: Mapping | None = None,
    on_marks: Callable[[int, Marks], None] | None = None,
) -> Tally:
    """`mapping` is what the user has stated; the rest of the pairing is inferred."""
    tally = Tally(rank, tolerance)
    mapping, known = mapping or Mapping(), set[str]()
    for number in tracked(sorted(bench.steps.keys() & target.steps.keys()), "steps"):
        ours, theirs = Step(bench.steps[number]), Step(target.steps[number])
        if not known:
            _remark_on_mapping(mapping, ours, theirs, tally)
        if not known.issuperset(theirs.tensors.name):  # a later step may use an expert for the first time
            known.update(theirs.tensors.name)
            mapping = tally.mapping = infer_mapping(ours, theirs, mapping)
        rename_benchmark(ours, theirs, mapping)
        _compare_step(number, ours, theirs, tally, on_row, on_marks)
        del ours, theirs  # before the next step is read
    return tally


def _compare_step(
    number: int,
    bench: Step,
    target: Step,
    tally: Tally,
    on_row: OnRow,
    on_marks: Callable[[int, Marks], None] | None,
) -> None:
    table = StepTable(tally.rank, number, bench, target) if on_row else None
    marker = Marker(bench, target) if on_marks else None
    observers = [observer for observer in (table, marker) if observer]

    def observe(t: int, link: Link, gap: Distance, explained: float) -> None:
        for observer in observers:
            observer.observe(t, link, gap, explained)

    pair = StepPair(number, bench, target, tally, observe if observers else None)
    judge_step(pair)
    if marker and on_marks:
        on_marks(number, marker.finish(pair))
    for origin in tally.origins.values():
        if origin.step == number:
            _add_evidence(origin, bench, target)
    _count(pair.bench, pair.target, tally)
    for finding in pair.precision.remarks():
        tally.remark(finding)
    for name, step in (("benchmark", bench), ("target", target)):
        _remark_on_step(name, number, step, tally)
    if table and on_row:
        for row in table.rows(pair.bench, pair.target):
            on_row(row)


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
