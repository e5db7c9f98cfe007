"""An analysis as files: a workbook, a CSV for each table, and a timeline."""

from __future__ import annotations

import csv
import io
import os
import tempfile

from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.profiling.job import Job
from trainprobe.profiling.tables import Row
from trainprobe.report.tables import csv_text
from trainprobe.report.workbook import Sheet, workbook_bytes
from trainprobe.store.folder import RemoteFolder, open_folder

Location = str | os.PathLike[str]
WORKBOOK = "analysis.xlsx"
_FINDING_COLUMNS = ("severity", "code", "message", "advice", "rank", "step", "module", "op", "file", "line")


def _sheets(findings: list[Finding], tables: dict[str, list[Row]]) -> list[Sheet]:
    listed = [
        [*(getattr(finding, column) for column in _FINDING_COLUMNS), finding.evidence.get("saving_ms")]
        for finding in findings
    ]
    sheets = [Sheet(name, [*rows[0]], [[*row.values()] for row in rows]) for name, rows in tables.items() if rows]
    return [Sheet("findings", [*_FINDING_COLUMNS, "saving_ms"], listed), *sheets]


def _csv_bytes(sheet: Sheet) -> bytes:
    text = io.StringIO()
    rows = [sheet.columns, *sheet.rows]
    csv.writer(text).writerows([csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")  # the BOM is how Excel knows UTF-8


def write_tables(findings: list[Finding], tables: dict[str, list[Row]], location: Location) -> None:
    folder, sheets = open_folder(location), _sheets(findings, tables)
    try:
        folder.write(WORKBOOK, workbook_bytes(sheets))
        for sheet in sheets:
            folder.write(f"{sheet.name}.csv", _csv_bytes(sheet))
    except OSError as error:
        reason = error.strerror or error
        raise TrainprobeError(f"cannot write to {folder.path}: {reason}; choose another folder") from error


def write_timeline(job: Job, location: Location) -> None:
    from trainprobe.profiling.perfetto import write_perfetto

    path = os.fspath(location)
    above, name = os.path.split(path if "://" in path else os.path.abspath(os.path.expanduser(path)))
    if name.lower().endswith((".json", ".gz", ".csv", ".db")):
        raise TrainprobeError(f"{path} could be a profile's own file; name one that ends in .pftrace")
    folder = open_folder(above)
    try:
        if isinstance(folder, RemoteFolder):
            with tempfile.TemporaryFile() as file:
                write_perfetto(job, file)
                size = file.tell()
                file.seek(0)
                folder.upload(name, file, size, lambda: None)
        else:
            os.makedirs(above, exist_ok=True)
            with open(os.path.join(above, name), "wb") as file:
                write_perfetto(job, file)
    except OSError as error:
        raise TrainprobeError(f"cannot write {path}: {error.strerror or error}; choose another file") from error
