"""A service from what Ascend's msServiceProfiler exports for MindIE, vLLM and SGLang, as CSV files or a database."""

from __future__ import annotations

import collections
import contextlib
import csv
import datetime
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from trainprobe.analysis.profile.readers.ascend_database import Database, open_database
from trainprobe.analysis.profile.service.model import Batch, BatchKind, Copies, Request, Service, batch_kind
from trainprobe.common.units import exact_nanoseconds
from trainprobe.errors import TrainprobeError
from trainprobe.formats.spreadsheet import Table
from trainprobe.formats.trace_files import File

EXPORTED = ("request.csv", "batch.csv", "profiler.db")
RAW = re.compile(r"ms_service_.+\.db")
# One batch has a row for each of several stages. The first of these that the table has is the one shown.
_STAGES = ("modelexec", "execute", "modelrunnerexec", "batchschedule", "batchframeworkprocessing", "schedule")
_MILLISECOND = 10**6
_MEMBER = re.compile(r"""['"]rid['"]: *['"]?([^'",}]+)""")
_PLAIN_MEMBER = re.compile(r"""[^\s,\[\]'"]+""")
Row = list[str]
_UNITS = {"ms": 10**6, "us": 10**3, "μs": 10**3, "microsecond": 10**3}
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)[ T](\d\d?):(\d\d):(\d\d)[:.,](\d{1,9})$")
_MISSING = ("", "nan", "none", "null", "n/a", "na", "<na>", "nat", "-")
_LONGEST_CELL = 16 << 20
_ROWS_TRIED = 10_000  # requests that arrived before the profile began have no time
_EPOCH, _SECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(seconds=1)
_AGAIN = "export it again with `python -m ms_service_profiler.parse`"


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
                found[table] = _sheet_from_csv(path)
            elif path := paths.get("profiler.db"):
                found[table] = _sheet_from_database(path, stack.enter_context(open_database(path)), table)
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


class Sheet:
    """Columns are named in lower case, without spaces, underscores or unit: `during_time(ms)` is `duringtime`."""

    def __init__(self, path: str, titles: list[str], rows: Iterable[Row], plain: Callable[[str], str] = str) -> None:
        self.path, self._plain = path, plain
        self._columns: dict[str, int] = {}
        self._units: dict[str, str] = {}
        for column, title in enumerate(titles):
            name, _, unit = re.sub(r"[\s_)]|http_?req", "", title.lower()).partition("(")
            self._columns[name], self._units[name] = column, unit
        rest = iter(rows)
        first = list(itertools.islice(rest, _ROWS_TRIED if "httprid" in self._columns else 100))
        self.rows: Iterator[Row] = itertools.chain(first, rest)
        starts = ("startdatetime", "starttime")
        self.date_column = next((name for name in starts for row in first if _DATE.match(self.text(row, name))), None)

    def require(self, *titles: str) -> None:
        """One of them."""
        if not any(title.replace("_", "") in self._columns for title in titles):
            raise TrainprobeError(f"{self.path} has no column {titles[0]}; {_AGAIN}")

    def text(self, row: Row, name: str) -> str:
        cell = row[self._columns[name]] if name in self._columns else ""
        return "" if len(cell) < 5 and cell.lower() in _MISSING else cell

    def _number(self, row: Row, name: str) -> float | None:
        if not (cell := self.text(row, name)):
            return None
        try:
            if math.isfinite(value := float(self._plain(cell))):
                return value if value >= 0 else None
        except ValueError:
            pass
        raise TrainprobeError(f"{self.path} has {cell[:40]!r} where a number belongs; {_AGAIN}")

    def count(self, row: Row, name: str) -> int | None:
        return None if (value := self._number(row, name)) is None else round(value)

    def duration(self, row: Row, name: str) -> int | None:
        # Early releases give the first token's latency no unit, and the database gives none at all.
        unit = self._units.get(name) or self._units.get("executiontime") or "ms"
        if unit not in _UNITS:
            raise TrainprobeError(f"{self.path} has times in an unknown unit, {unit!r}; {_AGAIN}")
        return None if (value := self._number(row, name)) is None else round(min(value, 1e15) * _UNITS[unit])

    def start(self, row: Row, *, by_date: bool) -> int | None:
        if not (cell := self.text(row, self.date_column or "" if by_date else "starttime")):
            return None
        if (moment := _from_date(cell) if by_date else _from_stamp(self._plain(cell))) is None:
            raise TrainprobeError(
                f"{self.path} has the start {cell[:40]!r}, which is rounded or is not a time; {_AGAIN}"
            )
        return moment


def _from_date(cell: str) -> int | None:
    if (match := _DATE.match(cell)) is None:
        return None
    year, month, day, hour, minute, second = map(int, match.groups()[:6])
    try:
        seconds = (datetime.datetime(year, month, day, hour, minute, second) - _EPOCH) // _SECOND
    except ValueError:
        return None
    return seconds * 10**9 + int(match[7].ljust(9, "0"))


def _from_stamp(cell: str) -> int | None:
    """The size tells the unit: `start_time(ms)` holds microseconds for batches, and for unfinished requests."""
    if re.fullmatch(r"\d(\.\d{0,11})?[eE]\+?\d+", cell) or (moment := exact_nanoseconds(cell)) < 0:
        return None
    return moment * 1000 if 10**14 < moment < 10**16 else moment


def _sheet_from_csv(path: str) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # one cell lists a batch's requests
    table = Table(path, r"start[\s_]*(date)?[\s_]*time")
    titles = list(itertools.dropwhile(lambda title: not title, reversed(table.titles)))[::-1]
    return Sheet(path, titles, table.rows(0), table.plain)


def _sheet_from_database(path: str, database: Database, table: str) -> Sheet | None:
    if not (titles := database.columns(table)):
        return None
    rows = (["" if cell is None else str(cell) for cell in row] for row in database.select("*", table))
    return Sheet(f"the table {table} of {path}", titles, rows)
