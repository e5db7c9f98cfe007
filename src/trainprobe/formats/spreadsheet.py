"""A CSV file as a profiler wrote it, or as a spreadsheet saved it again."""

from __future__ import annotations

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator

from trainprobe.common.decoding import decode
from trainprobe.common.units import exact_nanoseconds
from trainprobe.errors import TrainprobeError
from trainprobe.formats.trace_files import text_blocks

_LONGEST_LINE = 16 << 20
_TITLE_ROWS = 20  # that people may have put above the header
_USUAL_TITLES = r"duration|overlapped|total[\s_]*(time|allocated)"


def _text(line: bytes) -> str:
    """With full-width digits and brackets, and spaces that do not break, as plain ones."""
    return unicodedata.normalize("NFKC", line.decode() if line.isascii() else decode(line))


class Table:
    """Columns are named in lower case, without spaces or underscores: `Start Time(us)` is `starttime(us)`."""

    def __init__(self, path: str, known_titles: str = _USUAL_TITLES) -> None:
        """The header is the first line with one of `known_titles`, a pattern."""
        self.path = path
        self.is_whole = True
        lines = (line for line in self._lines() if line.strip(',;\t\r\n "'))
        header = re.compile(rf"(?i)(?=.*[,;\t|]).*({known_titles})", re.DOTALL)
        first = next(filter(header.match, itertools.islice(lines, _TITLE_ROWS)), "")
        self._separator = max(",;\t|", key=first.count)
        self._rows = self._parse(itertools.chain([first], lines))
        self.titles = [title.strip() for title in next(self._rows, [])]
        self._columns = [re.sub(r"[\s_]", "", title.lower()) for title in self.titles]
        while self._columns and not self._columns[-1]:
            self._columns.pop()

    def _lines(self) -> Iterator[str]:
        rest = b""
        for block in text_blocks(self.path):
            *lines, rest = (rest + block).splitlines(keepends=True) or [b""]
            if len(rest) > _LONGEST_LINE:
                raise TrainprobeError(f"{self.path} has a line of more than 16 MB; export it again")
            yield from map(_text, lines)
        yield _text(rest)

    def _parse(self, lines: Iterator[str]) -> Iterator[list[str]]:
        try:
            yield from csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        except csv.Error as error:
            raise TrainprobeError(f"{self.path} is not a CSV file ({error}); export it again") from error

    def column(self, *spellings: str) -> int | None:
        return next((self._columns.index(name) for name in spellings if name in self._columns), None)

    def required(self, title: str, *spellings: str) -> int:
        if (column := self.column(*spellings)) is None:
            raise TrainprobeError(f"{self.path} has no column {title}; name a file that Ascend's profiler exported")
        return column

    def rows(self, last_needed: int) -> Iterator[list[str]]:
        """Each with a cell for every column."""
        for row in self._rows:
            if len(row) <= last_needed:
                self.is_whole = False
            else:
                yield [cell.strip() for cell in row] + [""] * (len(self._columns) - len(row))

    def plain(self, cell: str) -> str:
        """A number without the separators of its locale."""
        cell = cell.replace(" ", "")
        if "," not in cell and cell.count(".") < 2:
            return cell.lstrip("'")
        has_decimal_comma = cell.rfind(",") > cell.rfind(".") and cell.count(",") == 1
        if cell.count(".") > 1 or (has_decimal_comma and (self._separator != "," or not re.search(r",\d{3}$", cell))):
            return cell.replace(".", "").replace(",", ".")
        return cell.replace(",", "")

    def time(self, cell: str) -> int:
        """Nanoseconds from microseconds, or -1."""
        return exact_nanoseconds(self.plain(cell))

    def number(self, cell: str) -> float | None:
        try:
            return value if math.isfinite(value := float(self.plain(cell))) else None
        except ValueError:
            return None
