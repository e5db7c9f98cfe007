"""Tables as CSV and xlsx: small ones at once, and a large one streamed. No cell can become a formula or a link."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xlsxwriter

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


class TableFiles:
    """Writes NAME.csv and NAME.xlsx into a local folder. The workbook's first sheet holds the findings."""

    def __init__(self, folder: str, name: str, columns: Sequence[str]) -> None:
        self.names = [f"{name}.xlsx", f"{name}.csv"]
        self.folder = Folder(folder)
        self._name, self._columns = name, columns
        # The BOM is how Excel knows UTF-8.
        self._text = open(os.path.join(folder, self.names[1]), "w", newline="", encoding="utf-8-sig")  # noqa: SIM115
        self._csv = csv.writer(self._text)
        self._csv.writerow(columns)
        self._book = xlsxwriter.Workbook(
            os.path.join(folder, self.names[0]), {"constant_memory": True, "tmpdir": folder}
        )
        self._bold = self._book.add_format({"bold": True})
        self._number = self._book.add_format({"num_format": "0.000E+00"})
        self._marked = self._book.add_format({"bold": True, "font_color": "#9C0006", "bg_color": "#FFC7CE"})
        self._findings = self._new_sheet("findings", _FINDING_COLUMNS)
        self._sheet = self._new_sheet(name, columns)
        self._row = 1

    def _new_sheet(self, name: str, columns: Sequence[str]) -> Any:
        sheet = self._book.add_worksheet(name)
        for place, column in enumerate(columns):
            sheet.set_column(place, place, _WIDTHS.get(column, 13))
            sheet.write_string(0, place, column, self._bold)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, SHEET_ROWS - 1, len(columns) - 1)
        return sheet

    def _write(self, sheet: Any, row: int, cells: Sequence[Any]) -> None:
        for place, value in enumerate(cells):
            if isinstance(value, int | float) and math.isfinite(value):
                sheet.write_number(row, place, value, self._number if isinstance(value, float) else None)
            elif value is not None and value != "":
                sheet.write_string(
                    row, place, as_cell_text(str(value)), self._marked if value in ("origin", "error") else None
                )

    def add(self, cells: Sequence[Any]) -> None:
        self._csv.writerow([_csv_cell(value) for value in cells])
        if self._row == SHEET_ROWS:
            self._sheet = self._new_sheet(f"{self._name} {len(self._book.worksheets())}", self._columns)
            self._row = 1
        self._write(self._sheet, self._row, cells)
        self._row += 1

    def add_result(self, findings: Sequence[Finding], result: dict[str, Any]) -> None:
        """Fill the first sheet, and write result.json."""
        for row, finding in enumerate(findings, 1):
            self._write(self._findings, row, [getattr(finding, column) for column in _FINDING_COLUMNS])
        self.names.append("result.json")
        self.folder.write("result.json", json.dumps(result, indent=1).encode())

    def close(self) -> None:
        self._text.close()
        try:
            self._book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise OSError(str(error)) from error


@contextlib.contextmanager
def staged_report(output: Folder, name: str, columns: Sequence[str]) -> Iterator[TableFiles]:
    """A table with these `columns`, whose files are called `name` and end up in `output`.

    The files are made aside, so that a failure leaves an earlier report as it was. Their `names` are then copied.
    """
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
        with contextlib.closing(TableFiles(scratch, name, columns)) as table:
            yield table
        for file in table.names:
            output.write(file, table.folder.read(file))
