"""A service from a profile: the ranges that tell of requests, what their names mean, and each request's course."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.profile.exports.records import each_table
from trainprobe.analysis.profile.readers.ascend_database import open_database
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.service.model import Batch, BatchKind, Copies, Request, Service, batch_kind
from trainprobe.analysis.profile.trace.events import DEVICE_WORK, Events, Kind
from trainprobe.analysis.profile.trace.intervals import Array
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding

OWN = "serve:"
PREFIXES = (OWN, "execute_", "step[")
_EVENTS = ("arrive", "prefill", "decode", "finish")
_FIELD = re.compile(r"(?:^|\s)(\w+)=")
_VLLM = re.compile(r"execute_(?:\d+_)?context_(\d{1,9})\(.*\)_generation_(\d{1,9})\(")
_EARLIER_VLLM = re.compile(r"execute_new_(\d{1,9})_cached_(\d{1,9})$")
_SGLANG = re.compile(r"step\[(\w+) bs=(\d{1,9})\b")
_SGLANG_MODES: dict[str, BatchKind] = {
    "EXTEND": "prefill", "DECODE": "decode", "TARGET_VERIFY": "decode", "MIXED": "mixed",
}  # fmt: skip


class Meaning(NamedTuple):
    source: str
    kind: BatchKind | None = None  # None if it is no batch
    size: int = 0
    arrive: tuple[str, ...] = ()
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    finish: tuple[str, ...] = ()
    tokens: int | None = None


MARKED = "marked ranges"


def meaning_of(name: str) -> Meaning | None:
    """None for a name of something else, or of an empty batch."""
    if name.startswith(OWN):
        return _own(name)
    if match := _VLLM.match(name) or _EARLIER_VLLM.match(name):
        prefills, decodes = int(match[1]), int(match[2])
        size = prefills + decodes
        return Meaning("vLLM's ranges", batch_kind(prefills > 0, decodes > 0), size) if size else None
    if (match := _SGLANG.match(name)) and match[1] in _SGLANG_MODES and int(match[2]):
        return Meaning("SGLang's ranges", _SGLANG_MODES[match[1]], int(match[2]))
    return None


def _own(name: str) -> Meaning | None:
    _, *parts = _FIELD.split(name.removeprefix(OWN))
    fields = dict(zip(parts[::2], parts[1::2], strict=True))
    # Brackets and quotes are separators, so that an f-string may hold a list as it is.
    arrive, prefill, decode, finish = (
        tuple(dict.fromkeys(re.findall(r"""[^\s,\[\](){}'"]+""", fields.get(event, "")))) for event in _EVENTS
    )
    if not (arrive or prefill or decode or finish):
        return None
    tokens = fields.get("tokens", "").strip()
    if not re.fullmatch(r"[0-9]{0,12}", tokens):
        raise TrainprobeError(f"the range {name[:80]!r} has no whole number after tokens=; write it as tokens=128")
    size = len({*prefill, *decode})
    kind = batch_kind(bool(prefill), bool(decode)) if size else None
    return Meaning(MARKED, kind, size, arrive, prefill, decode, finish, int(tokens) if tokens else None)


class Range(NamedTuple):
    start: int
    end: int
    meaning: Meaning


def ranges_of(events: Events) -> list[Range]:
    """Goes by the distinct names, so a trace without such ranges costs no pass over its events."""
    meanings = {
        number: meaning
        for number, name in enumerate(events.strings)
        if name.startswith(PREFIXES) and (meaning := meaning_of(name))
    }
    if not meanings:
        return []
    rows = events.rows(Kind.RANGE, Kind.MARK, Kind.OPERATOR)  # Ascend files ranges under operators
    rows = rows[np.isin(events.name[rows], list(meanings))]
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    found = [meanings[name] for name in events.name[rows].tolist()]
    starts, ends = events.start[rows], events.end(rows)
    is_batch = np.array([meaning.kind is not None for meaning in found], bool)
    for thread in np.unique(events.track[rows[is_batch]]).tolist():
        own = is_batch & (events.track[rows] == thread)
        starts[own], ends[own] = _on_device(events, thread, starts[own], ends[own])
    return list(map(Range, starts.tolist(), ends.tolist(), found))


def _on_device(events: Events, thread: int, starts: Array, ends: Array) -> tuple[Array, Array]:
    """The host runs ahead: a batch lasts until its last kernel ends, and the next cannot begin before."""
    work = events.rows(*DEVICE_WORK)
    work = work[events.parent[work] >= 0]
    work = work[events.track[events.parent[work]] == thread]
    launched = events.start[events.parent[work]]
    batch = np.searchsorted(starts, launched, "right") - 1
    is_inside = (batch >= 0) & (launched < ends[batch])
    done = np.zeros_like(ends)
    np.maximum.at(done, batch[is_inside], events.end(work[is_inside]))
    ends = np.maximum(ends, done)
    return np.clip(np.append(0, done[:-1]), starts, ends), ends


def mstx_ranges(database: str) -> Iterator[Range]:
    """The event table does not hold them."""
    with open_database(database) as tables:
        joined = "ON STRING_IDS.id = message ORDER BY startNs"
        for start, end, name in tables.select("startNs, endNs, value", "MSTX_EVENTS", "STRING_IDS", joined):
            if meaning := meaning_of(str(name)):
                yield Range(int(start), max(int(start), int(end or 0)), meaning)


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
