"""All the files of one source into one event table."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from trainprobe.analysis.profile.readers import ascend_links, ascend_tables
from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.readers.traces import TraceReader
from trainprobe.analysis.profile.trace.events import EventList, Events, Kind
from trainprobe.analysis.profile.trace.facts import Facts
from trainprobe.analysis.profile.trace.structure import add_structure
from trainprobe.formats.trace_files import File, read_object
from trainprobe.store.folder import RemoteFolder, open_folder
from trainprobe.store.run.profile import check_files, read_window


def read_source(source: Source) -> Events:
    facts = Facts(source.path)
    events = EventList(facts)
    paths = {role: [file.path for file in files] for role, files in source.files.items() if files}
    for folder in (open_folder(file.folder) for file in source.files.get("window", [])):
        if not isinstance(folder, RemoteFolder):  # it would be downloaded twice
            check_files(folder, read_window(folder))
    if "trace" in paths:
        TraceReader(events).read(paths["trace"])
    elif "database" in paths:
        from trainprobe.analysis.profile.readers.ascend_database import read_database

        read_database(events, paths["database"][0])
    if "kernels" in paths and not (events.column("kind") == Kind.KERNEL).any():
        ascend_tables.add_kernels(events, paths["kernels"])
    elif "kernels" in paths and "trace" in paths:
        ascend_tables.describe_kernels(events, paths["kernels"])
    if "notes" in paths:
        TraceReader(events).read(paths["notes"])
    _read_reports(facts, source, paths)
    _read_identity(facts, source)
    table = events.finish()
    add_structure(table, source.communication)
    return table


@contextlib.contextmanager
def _optional(facts: Facts, file: File) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:80]
        facts.note("unreadable-file", f"{file.path} is left out ({reason})", "Copy or export the file again.")


def _read_reports(facts: Facts, source: Source, paths: dict[str, list[str]]) -> None:
    if "analysis" in paths and not ("steps" in paths and "collectives" in paths):
        from trainprobe.analysis.profile.readers.ascend_database import read_analysis

        read_analysis(facts, paths["analysis"][0])
    if "steps" in paths:
        facts.reported_steps = []
        ascend_tables.read_step_times(facts, paths["steps"][0])
    for path in paths.get("statistics", []):
        ascend_tables.read_statistics(facts, path)
    for role, read in (("collectives", ascend_links.read_collectives), ("links", ascend_links.read_links)):
        for file in source.files.get(role, []):
            with _optional(facts, file):
                read(facts, file)
    if facts.reported_steps or facts.reported_kernels:
        facts.device = "npu"


def _read_identity(facts: Facts, source: Source) -> None:
    for file in (file for role in ("about", "worker", "run") for file in source.files.get(role, [])):
        with _optional(facts, file):
            content = read_object(file)
            job = content.get("distributed_args", content)
            facts.rank = _count(content.get("rank", content.get("rank_id")), facts.rank)
            facts.world_size = _count(job.get("world_size"), facts.world_size)
            if "profile" in content and (content["ranks"] or (facts.world_size or 0) > 64):
                facts.chosen_ranks = [(int(first), int(last)) for first, last in content["ranks"] or [(0, 0)]]
    for file in source.files.get("window", []):
        window = read_window(open_folder(file.folder))
        facts.finished_steps, facts.plain_step = window.steps, window.plain_step_ns
        facts.event_cost = window.event_cost_ns
    if facts.rank is None:
        beside = [file.name for role in ("about", "database") for file in source.files.get(role, [])]
        numbered = r"(?:rank[-_ ]?|profiler_(?:info_)?)(\d{1,6})(?!\d)"
        found = re.findall(numbered, "/".join([*source.path.lower().split("/")[-3:], *beside]))
        facts.rank = int(found[-1]) if found else None


def _count(value: object, otherwise: int | None) -> int | None:
    return int(str(value)) if re.fullmatch(r"\d{1,7}", str(value)) else otherwise
