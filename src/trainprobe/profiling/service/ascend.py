"""A service from what Ascend's msServiceProfiler exports for MindIE, vLLM and SGLang."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re

from trainprobe.errors import TrainprobeError
from trainprobe.profiling.readers.ascend_database import open_database
from trainprobe.profiling.service import sheets
from trainprobe.profiling.service.model import Batch, BatchKind, Copies, Request, Service, batch_kind
from trainprobe.profiling.service.sheets import Row, Sheet
from trainprobe.store.foreign.files import File

EXPORTED = ("request.csv", "batch.csv", "profiler.db")
RAW = re.compile(r"ms_service_.+\.db")
# One batch has a row for each of several stages. The first of these that the table has is the one shown.
_STAGES = ("modelexec", "execute", "modelrunnerexec", "batchschedule", "batchframeworkprocessing", "schedule")
_MEMBER = re.compile(r"""['"]rid['"]: *['"]?([^'",}]+)""")
_PLAIN_MEMBER = re.compile(r"""[^\s,\[\]'"]+""")


@dataclasses.dataclass
class _Stage:
    batches: list[Batch] = dataclasses.field(default_factory=list)
    first_batch: dict[str, int] = dataclasses.field(default_factory=dict)  # its start, for each request
    copies: Copies = dataclasses.field(default_factory=Copies)


def read_export(files: list[File]) -> Service:
    paths = _one_export(files)
    found: dict[str, Sheet | None] = {}
    with contextlib.ExitStack() as stack:
        for table in ("request", "batch"):
            if path := paths.get(f"{table}.csv"):
                found[table] = sheets.from_csv(path)
            elif path := paths.get("profiler.db"):
                found[table] = sheets.from_database(path, stack.enter_context(open_database(path)), table)
        requests, batches = found.get("request"), found.get("batch")
        # Dates are finer than the stamps and survive a spreadsheet. They are local, so the two do not mix.
        by_date = all(sheet.date_column for sheet in found.values() if sheet)
        stage = _read_batches(batches, by_date) if batches else _Stage()
        arrived = _read_requests(requests, by_date, stage.first_batch) if requests else []
    if not (arrived or stage.batches):
        remedy = "profile while requests run, with the domains Request, Schedule and ModelExecute on"
        raise TrainprobeError(f"{next(iter(paths.values()))} holds no request and no batch; {remedy}")
    return Service("Ascend's service profiler", arrived, stage.batches)


def _one_export(files: list[File]) -> dict[str, str]:
    first, *others = sorted({file.folder for file in files}, key=lambda folder: (folder.count("/"), folder))
    if others and others[0].count("/") == first.count("/"):
        raise TrainprobeError(f"{first} and {others[0]} both hold a service's profile; name one of them")
    paths = {file.name: file.path for file in files if file.folder == first}
    # One file that is named brings the others beside it.
    return {name: path for name in EXPORTED if os.path.isfile(path := f"{first}/{name}")} | paths


def _read_batches(sheet: Sheet, by_date: bool) -> _Stage:
    for titles in (("start_time", "start_datetime"), ("name",), ("during_time",), ("res_list", "batch_size")):
        sheet.require(*titles)
    stages = {name: _Stage() for name in _STAGES}
    for row in sheet.rows:
        if (name := sheet.text(row, "name").lower()) not in stages:
            continue
        listed = sheet.text(row, "reslist")
        members = _MEMBER.findall(listed) if "{" in listed else _PLAIN_MEMBER.findall(listed)
        size, kind = len(members) or sheet.count(row, "batchsize"), _kind(sheet, row)
        start, duration = sheet.start(row, by_date=by_date), sheet.duration(row, "duringtime")
        if not size or kind is None or start is None or duration is None:
            continue
        for later in _STAGES[_STAGES.index(name) + 1 :]:
            stages.pop(later, None)
        stage = stages[name]
        if stage.copies.is_new(sheet.text(row, "profid"), hash((listed, kind, size))):
            stage.batches.append(Batch(start, start + duration, kind, size))
            for member in members:
                if start < stage.first_batch.setdefault(member, start):
                    stage.first_batch[member] = start
    return next((stage for stage in stages.values() if stage.batches), _Stage())


def _kind(sheet: Sheet, row: Row) -> BatchKind | None:
    told = sheet.text(row, "batchtype").lower()
    if "prefill" in told or "decode" in told:
        return batch_kind("prefill" in told, "decode" in told)
    for key in ("type", "iter"):  # both are 0 in a prefill, but `iter` only in its first chunk
        if values := set(re.findall(rf"""['"]{key}['"]: *(\d+)""", sheet.text(row, "reslist"))):
            return batch_kind("0" in values, values != {"0"})
    return None


def _read_requests(sheet: Sheet, by_date: bool, first_batch: dict[str, int]) -> list[Request]:
    for titles in (("start_time", "start_datetime"), ("http_rid",), ("execution_time",)):
        sheet.require(*titles)
    requests = []
    for row in sheet.rows:
        if (arrived := sheet.start(row, by_date=by_date)) is None:
            continue
        name = re.sub(r"^(\d+)\.0$", r"\1", sheet.text(row, "httprid"))
        whole = sheet.duration(row, "executiontime")
        first = sheet.duration(row, "firsttokenlatency") or None  # 0 stands for unknown
        if whole is not None and first is not None:
            whole = max(whole, first)  # only the whole is cut to milliseconds
        if name in first_batch:
            wait: int | None = max(first_batch[name] - arrived, 0)
        else:
            wait = sheet.duration(row, "queuewaittime") or None
        if wait is not None and wait > (first or whole or wait):
            wait = None  # Ascend's queue time also counts the waits between tokens
        started, answered, finished = (None if time is None else arrived + time for time in (wait, first, whole))
        tokens = sheet.count(row, "recvtokensize"), sheet.count(row, "replytokensize")
        requests.append(Request(name, arrived, started, answered, finished, *tokens))
    return requests
