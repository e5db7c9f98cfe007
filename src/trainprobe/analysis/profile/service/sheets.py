"""The tables of Ascend's service profiler, from a CSV file or from its database, with their clocks and units."""

from __future__ import annotations

import csv
import datetime
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator

from trainprobe.analysis.profile.readers.ascend_database import Database
from trainprobe.common.units import exact_nanoseconds
from trainprobe.errors import TrainprobeError
from trainprobe.formats.spreadsheet import Table

Row = list[str]
_UNITS = {"ms": 10**6, "us": 10**3, "μs": 10**3, "microsecond": 10**3}
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)[ T](\d\d?):(\d\d):(\d\d)[:.,](\d{1,9})$")
_MISSING = ("", "nan", "none", "null", "n/a", "na", "<na>", "nat", "-")
_LONGEST_CELL = 16 << 20
_ROWS_TRIED = 10_000  # requests that arrived before the profile began have no time
_EPOCH, _SECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(seconds=1)
_AGAIN = "export it again with `python -m ms_service_profiler.parse`"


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


def from_csv(path: str) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # one cell lists a batch's requests
    table = Table(path, r"start[\s_]*(date)?[\s_]*time")
    titles = list(itertools.dropwhile(lambda title: not title, reversed(table.titles)))[::-1]
    return Sheet(path, titles, table.rows(0), table.plain)


def from_database(path: str, database: Database, table: str) -> Sheet | None:
    if not (titles := database.columns(table)):
        return None
    rows = (["" if cell is None else str(cell) for cell in row] for row in database.select("*", table))
    return Sheet(f"the table {table} of {path}", titles, rows)
