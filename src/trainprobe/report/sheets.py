"""Findings and small tables as one workbook, and a CSV for each."""

from __future__ import annotations

import csv
import io
import os
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.report.tables import csv_text
from trainprobe.report.workbook import Sheet, workbook_bytes
from trainprobe.store.folder import open_folder

Tables = dict[str, list[dict[str, Any]]]
_FINDING_COLUMNS = ("severity", "code", "message", "advice", "rank", "step", "module", "op", "file", "line")


def _sheets(findings: list[Finding], tables: Tables, figure: str) -> list[Sheet]:
    listed = [
        [*(getattr(finding, column) for column in _FINDING_COLUMNS), finding.evidence.get(figure)]
        for finding in findings
    ]
    sheets = [Sheet(name, [*rows[0]], [[*row.values()] for row in rows]) for name, rows in tables.items() if rows]
    return [Sheet("findings", [*_FINDING_COLUMNS, figure], listed), *sheets]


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
    try:
        folder.write(workbook, workbook_bytes(sheets))
        for sheet in sheets:
            folder.write(f"{sheet.name}.csv", _csv_bytes(sheet))
    except OSError as error:
        reason = error.strerror or error
        raise TrainprobeError(f"cannot write to {folder.path}: {reason}; choose another folder") from error
