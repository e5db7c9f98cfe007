"""The explanation of a job's memory: every rank for leaks and failures, and one rank's highest step in full."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.memory.inputs import find_usages
from trainprobe.analysis.memory.leaks import Leaks
from trainprobe.analysis.memory.peak import (
    Row,
    changes,
    describe_peak,
    peak_tables,
    recomputation,
    recomputation_advice,
    sharding_advice,
    wasted_lifetimes,
)
from trainprobe.analysis.memory.usage import Usage
from trainprobe.common.spans import format_spans
from trainprobe.common.units import memory_text
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, strict_json, worst_first
from trainprobe.report.result import Result
from trainprobe.store.run.memory import KINDS, Timeline

Location = str | os.PathLike[str]
_WASTED_SHARE, _WASTED_BYTES = 0.25, 256 << 20


@dataclasses.dataclass
class MemoryReport(Result):
    findings: list[Finding]
    peak: Row
    tables: dict[str, list[Row]]
    timeline: Timeline = dataclasses.field(repr=False)
    kept_steps: list[int]
    against: Row | None = None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"findings": findings, "peak": self.peak, "against": self.against, "tables": strict_json(self.tables)}

    def headline(self) -> str:
        return f"the peak is {memory_text(self.peak['bytes'])}"

    def write_tables(self, folder: Location) -> None:
        """Write the findings and every table into `folder`, as one workbook and as CSV files."""
        from trainprobe.report.tables import write_tables

        write_tables(self.findings, self.tables, folder, "memory.xlsx", "bytes")


class RankMemory:
    """One rank's steps, and its leaks and failures."""

    def __init__(self, usage: Usage) -> None:
        self.usage, self.steps, leaks = usage, [], Leaks(usage.rank)
        for frame in usage.frames():
            leaks.add(frame)
            totals = {name: frame.number(name, 0) for name in ("peak", "allocated", "reserved")}
            kinds = frame.named("peak.kind")
            totals |= {kind: kinds.get(kind, 0) for kind in KINDS}
            self.steps.append({"step": frame.step, **{f"{name}_bytes": _bytes(size) for name, size in totals.items()}})
        self.findings = [*usage.findings, *leaks.findings(usage.notes.holders)]
        peaks: dict[int | None, int] = {row["step"]: row["peak_bytes"] for row in self.steps}
        peaks = {step: peaks.get(step) or read().peak for step, read in usage.timelines.items()}
        self.peak = max(peaks.values())
        # Of steps that are about as high, a later one is more typical than the first.
        typical = [step for step, peak in peaks.items() if peak == self.peak or (step and peak >= self.peak * 0.999)]
        self.step = usage.failed_steps[-1] if usage.failed_steps else typical[-1]
        for step in usage.failed_steps[-1:]:
            recovered = step is not None and bool(self.steps) and self.steps[-1]["step"] >= step
            self.findings.insert(0, _out_of_memory(usage, usage.timelines[step](), recovered=recovered))

    def timeline(self, step: int | None) -> Timeline:
        timelines = self.usage.timelines
        if step is not None and step not in timelines:
            kept = self.usage.kept_steps
            remedy = (
                f"choose from step {format_spans(kept)}" if kept else "this file has no steps, so do not choose one"
            )
            raise TrainprobeError(f"the blocks of step {step} were not kept; {remedy}")
        return timelines[self.step if step is None else step]()


def _bytes(size: float) -> int:
    return int(size) if abs(size) < 2**62 else 0


def read_ranks(location: Location) -> list[RankMemory]:
    return list(map(RankMemory, find_usages(location)))


def choose_rank(ranks: list[RankMemory], wanted: int | None) -> RankMemory:
    """Unless one is wanted: one that ran out of memory, or else the one with the highest peak."""
    if wanted is None:
        return max(ranks, key=lambda rank: (bool(rank.usage.failed_steps), rank.peak))
    if (found := next((rank for rank in ranks if rank.usage.rank == wanted), None)) is None:
        raise TrainprobeError(f"there is no rank {wanted}; choose from {format_spans(r.usage.rank for r in ranks)}")
    return found


def explain(
    location: Location,
    rank: int | None = None,
    step: int | None = None,
    against: Location | None = None,
    against_step: int | None = None,
) -> MemoryReport:
    """Explain the peak of one `rank` and `step` of the run or file at `location`, and seek leaks on all ranks.

    With `against` or `against_step`, it also explains the difference from that run's or that step's peak.
    """
    ranks = read_ranks(location)
    others = read_ranks(against) if against is not None else ranks if against_step is not None else []
    return explain_ranks(ranks, rank, step, others, against_step)


def explain_ranks(
    ranks: list[RankMemory], rank: int | None, step: int | None, others: list[RankMemory], against_step: int | None
) -> MemoryReport:
    """As `explain`, for what has been read already. With no `others`, there is nothing to compare with."""
    chosen = choose_rank(ranks, rank)
    usage, timeline = chosen.usage, chosen.timeline(step)
    figures = {f"{name}_bytes": size for name, size in usage.figures.items()}
    peak = {"rank": usage.rank, **describe_peak(timeline), **figures}
    report = MemoryReport([], peak, peak_tables(timeline), timeline, usage.kept_steps)
    report.tables["recomputation"] = recomputation(timeline)
    report.tables["steps"] = chosen.steps
    report.tables["ranks"] = [{"rank": own.usage.rank, "step": own.step, "peak_bytes": own.peak} for own in ranks]
    findings = _once([finding for own in ranks for finding in own.findings])
    # What a leak holds is idle too, and so is what a step that never finished had yet to use.
    is_sound = not timeline.facts.failure and not any(finding.code == "leak" for finding in findings)
    advice = [
        *_fragmentation(timeline),
        *(wasted_lifetimes(timeline) if is_sound else ()),
        *recomputation_advice(timeline, report.tables["recomputation"]),
        *(() if usage.notes.state_is_sharded else sharding_advice(timeline, usage.world_size)),
    ]
    advice.sort(key=lambda finding: -finding.evidence["bytes"])
    findings += [dataclasses.replace(finding, rank=usage.rank, step=timeline.facts.step) for finding in advice]
    if others:
        other = choose_rank(others, usage.rank if any(own.usage.rank == usage.rank for own in others) else None)
        baseline = other.timeline(against_step)
        report.against = {"rank": other.usage.rank, **describe_peak(baseline)}
        report.tables |= changes(report.tables, peak_tables(baseline))
    report.findings = worst_first(findings)
    return report


def _once(findings: list[Finding]) -> list[Finding]:
    """Every rank runs the same script, and so has the same leak."""
    distinct: dict[tuple[Any, ...], Finding] = {}
    for finding in worst_first(findings):
        key = finding.code, finding.file, finding.line, finding.evidence.get("holder")
        first = distinct.setdefault(key, dataclasses.replace(finding, evidence=dict(finding.evidence)))
        if finding.rank is not None:
            first.evidence.setdefault("ranks", []).append(finding.rank)
    return list(distinct.values())


def _out_of_memory(usage: Usage, timeline: Timeline, *, recovered: bool) -> Finding:
    failure, kinds = timeline.facts.failure, timeline.kinds_at(timeline.peak_tick)
    assert failure is not None
    largest = max(kinds, key=lambda kind: kinds[kind])
    advice = {
        "activation": "Use a smaller micro-batch, or recompute the modules that keep the most.",
        "parameter": "Shard the model, or keep its weights in a smaller dtype.",
        "optimizer_state": "Shard the optimizer's state over the ranks.",
    }.get(largest, "Start with the lines that hold the most, and with the size of the failed request.")
    held = (
        f"{memory_text(timeline.peak)} held, most of it as {largest.replace('_', ' ')} ({memory_text(kinds[largest])})"
    )
    return Finding(
        "warning" if recovered else "error",
        "out-of-memory",
        f"memory ran out{f' in the {failure.phase} phase' * bool(failure.phase)} with {held}"
        + "; the job continued" * recovered,
        advice,
        usage.rank,
        timeline.facts.step,
        failure.module,
        failure.op or None,
        failure.file or None,
        failure.line or None,
        {"bytes": timeline.peak, "error": failure.message},
    )


def _fragmentation(timeline: Timeline) -> Iterator[Finding]:
    """A cache that is merely large does no harm: the allocator empties it when it must."""
    facts, reserved = timeline.facts, int(timeline.reserved.max())
    unused = reserved - timeline.peak
    if unused >= max(_WASTED_BYTES, _WASTED_SHARE * reserved) or facts.retries:
        retries = f"; it has had to empty its cache {facts.retries} times" * bool(facts.retries)
        yield Finding(
            "warning" if facts.retries or facts.failure else "info",
            "fragmentation",
            f"the allocator reserves {memory_text(reserved)} for a peak of {memory_text(timeline.peak)}{retries}",
            "Set expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF or PYTORCH_NPU_ALLOC_CONF, and keep shapes fixed.",
            evidence={"bytes": unused, "stranded_bytes": facts.stranded, "retries": facts.retries},
        )
