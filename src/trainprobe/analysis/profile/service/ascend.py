"""A service from what Ascend's msServiceProfiler exports for MindIE, vLLM and SGLang."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from typing import NamedTuple

from trainprobe.analysis.profile.readers.ascend_database import open_database
from trainprobe.analysis.profile.service import sheets
from trainprobe.analysis.profile.service.model import Batch, BatchKind, Copies, Request, Service, batch_kind
from trainprobe.analysis.profile.service.sheets import Row, Sheet
from trainprobe.errors import TrainprobeError
from trainprobe.formats.trace_files import File

EXPORTED = ("request.csv", "batch.csv", "profiler.db")
RAW = re.compile(r"ms_service_.+\.db")
# One batch has a row for each of several stages. The first of these that the table has is the one shown.
_STAGES = ("modelexec", "execute", "modelrunnerexec", "batchschedule", "batchframeworkprocessing", "schedule")
_MILLISECOND = 10**6
_MEMBER = re.compile(r"""['"]rid['"]: *['"]?([^'",}]+)""")
_PLAIN_MEMBER = re.compile(r"""[^\s,\[\]'"]+""")


class _Stage:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.of_request: dict[str, list[Batch]] = collections.defaultdict(list)
        self.copies = Copies()


class _Reported(NamedTuple):
    """Times from the request's arrival. Ascend writes 0 for one that it does not know."""

    request: Request
    queue: int
    first: int
    whole: int | None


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
        arrived = _read_requests(requests, by_date, stage) if requests else []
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
            stage.batches.append(batch := Batch(start, start + duration, kind, size))
            for member in members:
                stage.of_request[member].append(batch)
    return next((stage for stage in stages.values() if stage.batches), _Stage())


def _kind(sheet: Sheet, row: Row) -> BatchKind | None:
    told = sheet.text(row, "batchtype").lower()
    if "prefill" in told or "decode" in told:
        return batch_kind("prefill" in told, "decode" in told)
    for key in ("type", "iter"):  # both are 0 in a prefill, but `iter` only in its first chunk
        if values := set(re.findall(rf"""['"]{key}['"]: *(\d+)""", sheet.text(row, "reslist"))):
            return batch_kind("0" in values, values != {"0"})
    return None


def _read_requests(sheet: Sheet, by_date: bool, stage: _Stage) -> list[Request]:
    for titles in (("start_time", "start_datetime"), ("http_rid",), ("execution_time",)):
        sheet.require(*titles)
    rows = []
    for row in sheet.rows:
        if (arrived := sheet.start(row, by_date=by_date)) is not None:
            request = Request(re.sub(r"^(\d+)\.0$", r"\1", sheet.text(row, "httprid")), arrived)
            request.input_tokens = sheet.count(row, "recvtokensize")
            request.output_tokens = sheet.count(row, "replytokensize")
            queue, first = (sheet.duration(row, name) or 0 for name in ("queuewaittime", "firsttokenlatency"))
            rows.append(_Reported(request, queue, first, sheet.duration(row, "executiontime")))
    if _is_divided_twice(rows):
        rows = [row._replace(queue=row.queue * 1000, first=row.first * 1000) for row in rows]
    return [_timed(row, stage.of_request.get(row.request.name, [])) for row in rows]


def _is_divided_twice(rows: list[_Reported]) -> bool:
    """`msserviceprofiler analyze` leaves seconds in two columns of milliseconds.

    Then every first token seems to take under a thousandth of its request, and less than a later token does.
    """
    known = [(row.first, row.whole, row.request.output_tokens or 1) for row in rows if row.first and row.whole]
    fits = all(first * 1000 <= whole + _MILLISECOND for first, whole, _ in known)
    return fits and 2 * sum(first for first, _, _ in known) < sum(whole / tokens for _, whole, tokens in known)


def _timed(row: _Reported, batches: list[Batch]) -> Request:
    request, batches = row.request, sorted(batches, key=lambda batch: batch.start)
    arrived = request.arrived
    request.first_token = arrived + row.first if row.first else None
    if row.whole is not None:
        request.finished = arrived + max(row.whole, row.first)  # only the whole is cut to milliseconds
    decodes = [batch for batch in batches[1:] if batch.kind == "decode"]
    if len(decodes) > 2 and arrived + row.first > decodes[-1].start:
        # Not streamed, so Ascend's first token is the whole reply. One was there when the second batch began.
        request.first_token = max(arrived, next(batch.start for batch in batches[1:] if batch.kind != "prefill"))
    if batches or row.queue:
        start = max(arrived, batches[0].start) if batches else arrived + row.queue
        if start <= (request.first_token or request.finished or start):  # Ascend's queue time includes later waits
            request.prefill_start = start
    return request
