"""A service from the ranges of a profile."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from trainprobe.analysis.profile.exports.records import each_table
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.service.model import Batch, Copies, Request, Service
from trainprobe.analysis.profile.service.ranges import MARKED, Range, mstx_ranges, ranges_of
from trainprobe.findings import Finding


def read_marked(sources: list[Source]) -> Service | None:
    databases = {source.path: source.files.get("database", []) for source in sources}
    by_worker: dict[tuple[int, str], list[Range]] = collections.defaultdict(list)
    traces: collections.Counter[tuple[int, str]] = collections.Counter()
    for events in each_table(sources):
        facts = events.facts
        found = ranges_of(events) + [each for file in databases[facts.path] for each in mstx_ranges(file.path)]
        if found:
            worker = (0, facts.path) if facts.rank is None else (facts.rank, "")
            by_worker[worker] += found
            traces[worker] += 1
    if not by_worker:
        return None
    service = follow_requests(_once_each([by_worker[worker] for worker in sorted(by_worker)]))
    if service.requests and (most := max(traces.values())) > 1:
        message = f"the profile is {most} traces in a row, and the latencies include the gaps between them"
        advice = "Writing a trace pauses the job. Profile one range of up to 50 steps, or run torch.profiler yourself."
        service.findings.append(Finding("warning", "profiler-pauses", message, advice))
    return service if service.requests or service.batches else None


def _once_each(workers: list[list[Range]]) -> list[Range]:
    copies = Copies()
    marked = [
        each
        for worker, ranges in enumerate(workers)
        for each in sorted(ranges, key=lambda each: each.start)
        if each.meaning.source == MARKED and copies.is_new(worker, each.meaning)
    ]
    if any(each.meaning.kind for each in marked):
        return marked
    # An engine's ranges name no request, so nothing tells one worker's batches from another's.
    engines = ([each for each in ranges if each.meaning.source != MARKED] for ranges in workers)
    return marked + next(filter(None, engines), [])


def follow_requests(ranges: Iterable[Range]) -> Service:
    """A request whose arrival is not among the ranges counts only in the sizes of its batches."""
    requests, batches, sources = [], [], set()
    running: dict[str, Request] = {}
    decodes: collections.Counter[str] = collections.Counter()
    for start, end, meaning in sorted(ranges, key=lambda each: (each.start, not each.meaning.arrive, -each.end)):
        sources.add(meaning.source)
        if meaning.kind:
            batches.append(Batch(start, end, meaning.kind, meaning.size))
        for name in meaning.arrive:
            running[name], decodes[name] = Request(name, start, input_tokens=meaning.tokens), 0
            requests.append(running[name])
        for request in filter(None, map(running.get, meaning.prefill)):
            if not decodes[request.name]:  # a prefill after a preemption gives no first token
                request.prefill_start = start if request.prefill_start is None else request.prefill_start
                request.first_token = end
        decodes.update(meaning.decode)
        for request in filter(None, [running.pop(name, None) for name in meaning.finish]):
            request.finished = end
            if request.first_token is not None:
                request.first_token = min(request.first_token, end)  # it was marked inside its only batch
                request.output_tokens = 1 + decodes[request.name]
            if meaning.tokens is not None:
                request.output_tokens = meaning.tokens
    return Service(" and ".join(sorted(sources)), requests, batches)
