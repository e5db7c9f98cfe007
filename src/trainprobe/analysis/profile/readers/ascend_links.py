"""HCCL's own account of its collectives: communication.json and communication_matrix.json."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import EventList
from trainprobe.analysis.profile.trace.facts import Facts, Link, Transit
from trainprobe.formats.trace_files import File, read_object

_MILLION = 1e6  # nanoseconds in a millisecond, and bytes in HCCL's MB


def _operations(file: File) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    for step, sorts in read_object(file).items():
        for operations in sorts.values():
            for key, content in operations.items():
                name, _, group = key.partition("@")
                yield step, name, group, content


def _step(label: str) -> int | None:
    digits = re.search(r"\d{1,9}", str(label))
    return int(digits[0]) if digits else None


def read_collectives(events: EventList, files: list[File], source: Source) -> None:
    for file in files:
        with events.facts.optional(file.path):
            add_transits(events.facts, _transit_rows(file))


def _transit_rows(file: File) -> Iterator[tuple[Any, ...]]:
    for step, name, group, content in _operations(file):
        times, transports = content["Communication Time Info"], content.get("Communication Bandwidth Info", {})
        size = sum(transports.get(transport, {}).get("Transit Size(MB)", 0) for transport in ("SDMA", "RDMA"))
        yield step, name, group, times["Elapse Time(ms)"], times["Transit Time(ms)"], size


def add_transits(facts: Facts, rows: Iterable[tuple[Any, ...]]) -> None:
    totals: dict[tuple[int | None, str, str], Transit] = {}
    for step, name, group, elapsed, transit, size in rows:
        if not name.lower().startswith("total"):
            key = (_step(step), names.collective_type(name), str(group))
            total = totals.setdefault(key, Transit(*key, 0, 0, 0, 0))
            total.calls += 1
            total.elapsed += _scaled(elapsed)
            total.transit += _scaled(transit)
            total.size += _scaled(size)
    facts.transits = list(totals.values())


def read_links(events: EventList, files: list[File], source: Source) -> None:
    for file in files:
        with events.facts.optional(file.path):
            add_links(events.facts, list(_link_rows(file)))


def _link_rows(file: File) -> Iterator[tuple[Any, ...]]:
    for step, name, _, content in _operations(file):
        for pair, link in content.items():
            yield (
                step,
                name,
                *pair.split("-"),
                link["Transport Type"],
                link["Transit Size(MB)"],
                link["Transit Time(ms)"],
            )


def add_links(facts: Facts, rows: list[tuple[Any, ...]]) -> None:
    """Newer releases list samples of each type of collective beside its total; older ones list every call."""
    totals = [row for row in rows if row[1].lower().endswith("-total")]
    links = []
    for step, name, source, target, transport, size, time in totals or rows:
        if int(source) != int(target) and max(int(source), int(target)) < 2**31 and not name.startswith("Total"):
            links.append(Link(_step(step), int(source), int(target), str(transport), _scaled(size), _scaled(time)))
    facts.links = links


def _scaled(value: Any) -> int:
    if not 0 <= float(value or 0) < 1e10:
        raise ValueError(f"{value} is not a size or a time")
    return round(float(value or 0) * _MILLION)
