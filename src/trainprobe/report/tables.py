"""Tables as CSV and xlsx: small ones at once, and a large one streamed. No cell can become a formula or a link."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import math
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainprobe.common.pools import forking_pool
from trainprobe.errors import os_errors
from trainprobe.findings import Finding
from trainprobe.store.folder import Folder, open_folder

SHEET_ROWS = 1_048_576
_COLOURS = {"error": ("#9C0006", "#FFC7CE"), "warning": ("#9C5700", "#FFEB9C"), "pass": ("#006100", "#C6EFCE")}
Tables = dict[str, list[dict[str, Any]]]
_SHEET_FINDING_COLUMNS = ("severity", "code", "message", "advice", "rank", "step", "module", "op", "file", "line")
_FINDING_COLUMNS = ("severity", "code", "message", "rank", "step", "module", "op", "file", "line", "advice")
_WIDTHS = {"module": 40, "op": 36, "message": 90, "advice": 70, "source": 60, "file": 40, "status": 17, "code": 22}


class Sheet(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def workbook_bytes(sheets: Sequence[Sheet]) -> bytes:
    """Rows past a sheet's end are left out, so put the worst first."""
    import xlsxwriter

    buffer = io.BytesIO()
    book = xlsxwriter.Workbook(buffer, {"in_memory": True})
    bold = book.add_format({"bold": True})
    levels = {level: book.add_format({"font_color": ink, "bg_color": fill}) for level, (ink, fill) in _COLOURS.items()}
    for name, columns, rows in sheets:
        sheet, rows = book.add_worksheet(name), rows[: SHEET_ROWS - 1]
        for place, column in enumerate(columns):
            longest = max(len(str(cell)) for cell in [column, *(row[place] for row in rows[:200])])
            sheet.set_column(place, place, min(longest + 4, 60))
            sheet.write_string(0, place, column, bold)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(rows), len(columns) - 1)
        for number, row in enumerate(rows, 1):
            for place, value in enumerate(row):
                if isinstance(value, bool):
                    sheet.write_boolean(number, place, value)
                elif isinstance(value, int | float) and abs(value) < 1e15 and math.isfinite(value):
                    sheet.write_number(number, place, value)
                elif value not in (None, ""):
                    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                    style = levels.get(text) if columns[place] in ("level", "pass_check") else None
                    sheet.write_string(number, place, as_cell_text(text), style)
    book.close()
    return buffer.getvalue()


def as_cell_text(text: str) -> str:
    """XlsxWriter takes text of the form <r>…</r> for its own markup, and writes it unescaped."""
    text = text.encode(errors="replace").decode()
    return f" {text}" if text.startswith("<r>") else text


def _sheets(findings: list[Finding], tables: Tables, figure: str) -> list[Sheet]:
    listed = [
        [*(getattr(finding, column) for column in _SHEET_FINDING_COLUMNS), finding.evidence.get(figure)]
        for finding in findings
    ]
    sheets = [Sheet(name, [*rows[0]], [[*row.values()] for row in rows]) for name, rows in tables.items() if rows]
    return [Sheet("findings", [*_SHEET_FINDING_COLUMNS, figure], listed), *sheets]


def _csv_bytes(sheet: Sheet) -> bytes:
    text = io.StringIO()
    rows = [sheet.columns, *sheet.rows]
    csv.writer(text).writerows([csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")  # the BOM is how Excel knows UTF-8


def write_tables(
    findings: list[Finding], tables: Tables, location: str | os.PathLike[str], workbook: str, figure: str
) -> None:
    """`figure` is the part of each finding's evidence that gets a column."""
    folder, sheets = open_folder(location), _sheets(findings, tables, figure)
    with os_errors(f"cannot write to {folder.path}", "choose another folder"):
        folder.write(workbook, workbook_bytes(sheets))
        for sheet in sheets:
            folder.write(f"{sheet.name}.csv", _csv_bytes(sheet))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return csv_text(value) if isinstance(value, str) else value


def csv_text(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write_workbook(path: str, name: str, columns: Sequence[str], spool: str, findings: list[list[Any]]) -> None:
    """The first sheet holds the findings, and the others the rows in the file `spool`."""
    import xlsxwriter

    book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": os.path.dirname(path)})
    bold, number = book.add_format({"bold": True}), book.add_format({"num_format": "0.000E+00"})
    marked = book.add_format({"bold": True, "font_color": "#9C0006", "bg_color": "#FFC7CE"})

    def add_sheet(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        sheet = book.add_worksheet(title)
        for place, heading in enumerate(headings):
            sheet.set_column(place, place, _WIDTHS.get(heading, 13))
            sheet.write_string(0, place, heading, bold)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, SHEET_ROWS - 1, len(headings) - 1)
        for row, cells in enumerate(rows, 1):
            for place, value in enumerate(cells):
                if isinstance(value, int | float) and math.isfinite(value):
                    sheet.write_number(row, place, value, number if isinstance(value, float) else None)
                elif value is not None and value != "":
                    style = marked if value in ("origin", "error") else None
                    sheet.write_string(row, place, as_cell_text(str(value)), style)

    add_sheet("findings", _FINDING_COLUMNS, findings)
    with open(spool, "rb") as file:
        while (sheets := len(book.worksheets())) == 1 or file.peek(1):
            rows = (pickle.load(file) for _ in itertools.takewhile(lambda _: file.peek(1), range(SHEET_ROWS - 1)))
            add_sheet(name if sheets == 1 else f"{name} {sheets}", columns, rows)
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise OSError(str(error)) from error


class TableFiles:
    """Writes NAME.csv, NAME.xlsx and result.json into a local folder."""

    def __init__(self, folder: str, name: str, columns: Sequence[str], stack: contextlib.ExitStack) -> None:
        self.names = [f"{name}.xlsx", f"{name}.csv", "result.json"]
        self.folder = Folder(folder)
        self._name, self._columns, self._stack = name, columns, stack
        # The BOM is how Excel knows UTF-8.
        text = open(os.path.join(folder, self.names[1]), "w", newline="", encoding="utf-8-sig")  # noqa: SIM115
        self._csv = csv.writer(stack.enter_context(text))
        self._csv.writerow(columns)
        self._spool = stack.enter_context(open(os.path.join(folder, "rows"), "wb"))  # noqa: SIM115

    def add(self, cells: Sequence[Any]) -> None:
        self._csv.writerow([_csv_cell(value) for value in cells])
        pickle.dump(cells, self._spool)

    def add_result(self, findings: Sequence[Finding], result: dict[str, Any]) -> None:
        """After the last row. The workbook is slow to write, so another process does that while the caller goes on."""
        self.folder.write("result.json", json.dumps(result, indent=1).encode())
        self._spool.close()
        listed = [[getattr(finding, column) for column in _FINDING_COLUMNS] for finding in findings]
        job = self.folder.child(f"{self._name}.xlsx").path, self._name, self._columns, self._spool.name, listed
        if executor := self._stack.enter_context(forking_pool(2)).executor:
            self._stack.callback(executor.submit(_write_workbook, *job).result)
        else:
            _write_workbook(*job)


@contextlib.contextmanager
def staged_report(output: Folder, name: str, columns: Sequence[str]) -> Iterator[TableFiles]:
    """A table with these `columns`, whose files are called `name` and end up in `output`.

    The files are made aside, so that a failure leaves an earlier report as it was. Their `names` are then copied.
    """
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
        with contextlib.ExitStack() as stack:
            yield (table := TableFiles(scratch, name, columns, stack))
        for file in table.names:
            output.write(file, table.folder.read(file))
