"""A table as CSV and xlsx, streamed. Text stays text: no cell can become a formula or a link."""

from __future__ import annotations

import contextlib
import csv
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import xlsxwriter

from trainprobe.findings import Finding
from trainprobe.report.workbook import SHEET_ROWS, as_cell_text
from trainprobe.store.folder import Folder

_FINDING_COLUMNS = ("severity", "code", "message", "rank", "step", "module", "op", "file", "line", "advice")
_WIDTHS = {"module": 40, "op": 36, "message": 90, "advice": 70, "source": 60, "file": 40, "status": 17, "code": 22}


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
    """The files are made aside, so that a failure leaves an earlier report as it was. Their `names` are then copied."""
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
        with contextlib.closing(TableFiles(scratch, name, columns)) as table:
            yield table
        for file in table.names:
            output.write(file, table.folder.read(file))
