"""All the files of one source into one event table."""

from __future__ import annotations

import importlib
import re

from trainprobe.analysis.profile.readers.discovery import Source
from trainprobe.analysis.profile.readers.registry import FORMATS
from trainprobe.analysis.profile.trace.events import EventList, Events
from trainprobe.analysis.profile.trace.facts import Facts
from trainprobe.analysis.profile.trace.structure import add_structure
from trainprobe.formats.trace_files import read_object
from trainprobe.store.folder import RemoteFolder, open_folder
from trainprobe.store.run.profile import check_files, read_window


def read_source(source: Source) -> Events:
    """The events in all the files of `source`, each read as its row of the format table says."""
    facts = Facts(source.path)
    events = EventList(facts)
    for folder in (open_folder(file.folder) for file in source.files.get("window", [])):
        if not isinstance(folder, RemoteFolder):  # it would be downloaded twice
            check_files(folder, read_window(folder))
    for found in FORMATS:
        is_replaced = found.replaced_by and all(map(source.files.get, found.replaced_by))
        if (files := source.files.get(found.name)) and not is_replaced:
            module, _, function = found.reader.partition(":")
            getattr(importlib.import_module(module, __package__), function)(events, files, source)
    if facts.reported_steps or facts.reported_kernels:
        facts.device = "npu"
    _read_identity(facts, source)
    table = events.finish()
    add_structure(table, source.communication)
    return table


def _read_identity(facts: Facts, source: Source) -> None:
    for file in (file for role in ("about", "worker", "run") for file in source.files.get(role, [])):
        with facts.optional(file.path):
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
