"""The summaries of all sources of a profile, joined by rank."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import statistics
from collections.abc import Sequence

from trainprobe.analysis.profile import cache
from trainprobe.analysis.profile.readers.discovery import NotATrace, Source, find_sources
from trainprobe.analysis.profile.summary import (
    IDLE_CAUSES,
    Call,
    ExpertWork,
    Flops,
    Launches,
    Opportunity,
    Pass,
    Step,
    Summary,
    Traffic,
    Uncounted,
    Work,
    keep_longest,
)
from trainprobe.analysis.profile.trace.facts import CoreUse, Facts, Link, StepRange, Total, Transit
from trainprobe.common.pools import OpenPool
from trainprobe.common.spans import Spans, covers, format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.cache import prune
from trainprobe.store.run.profile import Load

_LARGE_BYTES = 8 << 20  # with less in all, starting processes would take longer than reading
_HEAVIEST = 200


@dataclasses.dataclass
class Rank:
    number: int
    facts: Facts
    steps: dict[int, Step] = dataclasses.field(default_factory=dict)
    opportunities: list[Opportunity] = dataclasses.field(default_factory=list)
    traffic: list[Traffic] = dataclasses.field(default_factory=list)
    transits: list[Transit] = dataclasses.field(default_factory=list)
    links: list[Link] = dataclasses.field(default_factory=list)
    launches: list[Launches] = dataclasses.field(default_factory=list)
    heaviest: list[Work] = dataclasses.field(default_factory=list)  # only these, so that memory stays small
    flops: dict[int, Flops] = dataclasses.field(default_factory=dict)  # by step
    passes: list[Pass] = dataclasses.field(default_factory=list)
    routing: list[Load] = dataclasses.field(default_factory=list)
    expert_work: list[ExpertWork] = dataclasses.field(default_factory=list)
    stage: int | None = None  # its first, in a pipeline
    calls: int = 0  # of all operators
    is_whole: bool = True

    def mean(self, part: str) -> float:
        """Over its steps. `part` is one of `IDLE_CAUSES`, or a field of `Step`."""
        steps, is_idle = self.steps.values(), part in IDLE_CAUSES
        return statistics.fmean(step.idle.get(part, 0) if is_idle else getattr(step, part) for step in steps)


@dataclasses.dataclass
class Job:
    path: str
    ranks: dict[int, Rank] = dataclasses.field(default_factory=dict)
    work: dict[tuple[str, str, str], Work] = dataclasses.field(default_factory=dict)
    kernels: dict[str, Total] = dataclasses.field(default_factory=dict)
    families: dict[str, Total] = dataclasses.field(default_factory=dict)
    cores: dict[str, CoreUse] = dataclasses.field(default_factory=dict)
    uncounted: list[Uncounted] = dataclasses.field(default_factory=list)
    detailed_steps: int = 0  # over all ranks, those that the totals above come from
    notices: list[Finding] = dataclasses.field(default_factory=list)
    sources: list[tuple[int, Source]] = dataclasses.field(default_factory=list)
    step_ranges: list[list[StepRange]] = dataclasses.field(default_factory=list)  # of each source
    longest: dict[tuple[str, str], tuple[Call, str]] = dataclasses.field(default_factory=dict)  # with its source's path

    @property
    def steps(self) -> list[Step]:
        return [step for rank in self.ranks.values() for step in rank.steps.values()]

    @property
    def step_time(self) -> float:
        return sum(step.duration for step in self.steps) / len(self.steps)

    @property
    def world_size(self) -> int:
        """As the profile says, or as large as its ranks and links prove it to be."""
        ends = [max(link.source, link.target) for rank in self.ranks.values() for link in rank.links]
        told = [rank.facts.world_size or 0 for rank in self.ranks.values()]
        return min(max(*told, max(*self.ranks, *ends, 0) + 1), 1 << 20)

    def add(self, source: Source, summary: Summary) -> None:
        facts = summary.facts
        number = facts.rank or 0
        self.notices += [Finding("warning", n.code, n.message, n.advice, facts.rank) for n in facts.notices]
        if not summary.steps:
            return
        rank = self.ranks.setdefault(number, Rank(number, facts))
        if both := rank.steps.keys() & {step.step for step in summary.steps}:
            raise TrainprobeError(
                f"{rank.facts.path} and {facts.path} both hold step {format_spans(both)} of rank {number}; "
                "name one profile, and give the other with --against"
            )
        self.sources.append((number, source))
        self.step_ranges.append(facts.steps)
        rank.steps |= {step.step: step for step in summary.steps}
        rank.is_whole &= facts.is_whole
        rank.calls += sum(work.calls for work in summary.work)
        rank.opportunities += summary.opportunities
        rank.traffic += summary.traffic
        rank.transits += facts.transits
        rank.links += facts.links
        rank.flops |= summary.flops
        rank.passes += summary.passes if facts.is_whole else []  # missing work would look like a bubble
        rank.routing += facts.routing
        rank.expert_work += summary.expert_work
        self.uncounted += summary.uncounted
        rank.launches += filter(None, [summary.launches])
        rank.heaviest += map(copy.copy, sorted(summary.work, key=lambda work: -work.time)[:_HEAVIEST])
        for sort, calls in summary.longest.items():
            for name, call in calls.items():
                keep_longest(self.longest, (sort, name), call, source.path)
        self._add_totals(summary)

    def _add_totals(self, summary: Summary) -> None:
        self.detailed_steps += len(summary.steps) if summary.kernels or summary.work else 0
        for work in summary.work:
            if (total := self.work.setdefault((work.module, work.phase, work.op), work)) is not work:
                total.calls += work.calls
                total.time += work.time
                total.host += work.host
                if work.flops is not None:
                    total.flops = Flops.sum((total.flops, work.flops))
        for totals, added in ((self.kernels, summary.kernels), (self.families, summary.families)):
            for name, part in added.items():
                totals.setdefault(name, Total()).add(part)
        for op, use in summary.facts.cores.items():
            self.cores.setdefault(op, CoreUse()).add(use.time, use.means())


def summarise_source(source: Source, steps: Spans | None) -> Summary | str:
    """Or why the file is no trace. This is what a worker runs."""
    if (summary := cache.cached_summary(source, steps)) is None:
        from trainprobe.analysis.profile.summarising import summarise

        try:
            summary = summarise(cache.load_events(source), steps)
        except NotATrace as error:
            return str(error)
        cache.keep_summary(source, steps, summary)
    return summary


def read_job(
    location: str | os.PathLike[str], steps: Spans | None, pool: OpenPool, communication: Sequence[str] = ()
) -> Job:
    job = Job(os.fspath(location))
    sources = [source._replace(communication=tuple(communication)) for source in find_sources(location)]
    unread = [source for source in sources if not cache.has_summary(source, steps)]
    is_large = sum(_unpacked_size(source) for source in unread) > _LARGE_BYTES
    if unread:
        cache.import_readers()  # once, and not in each forked process
    refusals, seen = [], set[int]()
    with pool(len(unread) if is_large else 1) as workers:
        for source, summary in zip(sources, workers.map(summarise_source, [(s, steps) for s in sources]), strict=True):
            if isinstance(summary, str):
                refusals.append((source, summary))
            else:
                job.add(source, summary)
                seen |= {step.step for step in summary.facts.steps} | {s.step for s in summary.facts.reported_steps}
    if unread:
        prune()
    if not job.ranks:
        raise TrainprobeError(_why_empty(job, refusals, seen, len(sources)))
    job.ranks = dict(sorted(job.ranks.items()))
    for source, reason in refusals:
        if source.is_certain:
            message, _, advice = reason.rpartition("; ")
            job.notices.append(Finding("warning", "unreadable-file", message, f"It is left out; {advice}."))
    _note_gaps(job)
    return job


def _unpacked_size(source: Source) -> int:
    return sum(
        file.size * (12 if file.name.endswith(".gz") else 1) for files in source.files.values() for file in files
    )


def _why_empty(job: Job, refusals: list[tuple[Source, str]], seen: set[int], count: int) -> str:
    if seen:
        return f"{job.path} holds none of the chosen steps; it has step {format_spans(seen)}"
    if len(refusals) == count:
        return next((reason for source, reason in refusals if source.is_certain), refusals[0][1])
    cut = next((f" ({notice.message})" for notice in job.notices if notice.code != "several-devices"), "")
    return f"{job.path} holds no finished step with an operator or a kernel{cut}; profile some training steps"


def _note_gaps(job: Job) -> None:
    chosen = next((rank.facts.chosen_ranks for rank in job.ranks.values() if rank.facts.chosen_ranks), None)
    size = job.world_size
    missing = [rank for rank in range(size) if rank not in job.ranks and (chosen is None or covers(chosen, rank))]
    if missing:
        is_one_file = len(job.sources) == 1
        job.notices.append(
            Finding(
                "info" if is_one_file else "warning",
                "missing-rank",
                f"rank {format_spans(missing)[:200]} of {size} is missing from the profile",
                "A missing rank may be the one that delays the others. Put all ranks' traces into one folder.",
                evidence={"ranks": format_spans(missing)},
            )
        )
    silent = [n for n, own in job.ranks.items() if not (own.traffic or any(s.exposed for s in own.steps.values()))]
    if size > 1 and silent:
        kernels = [name for name in job.kernels if re.search("(?i)ccl|comm(?!on)|send|recv|p2p|peer|rdma", name)]
        job.notices.append(
            Finding(
                "warning",
                "no-communication",
                f"the job has {size} ranks, but no communication was found on rank {format_spans(silent)[:200]}",
                "Any time spent on it counts as compute or as idle. "
                + (f"{kernels[0][:80]} may be a collective. " if kernels else "Profile the device's activity too. ")
                + "--communication NAME counts your own kernels as communication.",
            )
        )
