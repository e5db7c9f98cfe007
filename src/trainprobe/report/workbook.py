"""A workbook of several small sheets. Text stays text: no cell can become a formula or a link."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import xlsxwriter

SHEET_ROWS = 1_048_576
_COLOURS = {"error": ("#9C0006", "#FFC7CE"), "warning": ("#9C5700", "#FFEB9C"), "pass": ("#006100", "#C6EFCE")}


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
