"""Ascend's memory_record.csv and operator_memory.csv."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.memory.usage import Usage
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.formats.spreadsheet import Table
from trainprobe.formats.trace_files import File
from trainprobe.store.run.memory import MAX_ROWS, Block, Facts, Timeline

_UNITS = {"(b)": 1, "(kb)": 1 << 10, "(mb)": 1 << 20}  # its KB and MB are powers of two
_ROUNDED = re.compile(r"(?i)\d[.,]\d{0,9}e\+1\d")


class _Total(NamedTuple):
    time_ns: int
    allocated: int
    reserved: int


class _Device:
    def __init__(self) -> None:
        self.records: dict[str, list[_Total]] = collections.defaultdict(list)  # by component
        self.totals: list[_Total] = []  # from the operators' rows
        self.blocks: list[tuple[str, int, int, int]] = []
        self.is_rounded = False


def is_ascend_table(file: File) -> bool:
    return bool(re.fullmatch(r"(memory_record|operator_memory).*\.csv", file.name)) and file.size > 0


class _Rows:
    def __init__(self, table: Table, devices: dict[int, _Device]) -> None:
        self.table, self._devices = table, devices
        self.unreadable = ""  # the first cell that is no number

    def amount(self, row: list[str], name: str) -> int | None:
        for unit, scale in _UNITS.items():
            if (column := self.table.column(name + unit)) is not None:
                number = self.table.number(row[column])
                if number is None and row[column].upper() not in ("", "N/A"):
                    self.unreadable = self.unreadable or row[column]
                return None if number is None or abs(number * scale) >= 2**53 else round(abs(number) * scale)
        return None

    def total(self, row: list[str], time_column: int | None, prefix: str) -> _Total:
        allocated, reserved = (self.amount(row, f"{prefix}total{name}") for name in ("allocated", "reserved"))
        time_ns = -1 if time_column is None else self.table.time(row[time_column])
        return _Total(time_ns, -1 if allocated is None else allocated, reserved or 0)

    def each(self, time_column: int, last_needed: int) -> Iterator[tuple[_Device, list[str]]]:
        column = self.table.column("devicetype", "device", "deviceid")
        for count, row in enumerate(self.table.rows(last_needed)):
            if count > MAX_ROWS:
                raise TrainprobeError(f"{self.table.path} has over {MAX_ROWS:,} rows; profile fewer steps")
            name = "" if column is None else row[column]
            if not name.lower().startswith(("cpu", "host")):
                device = self._devices.setdefault(int(m[0]) if (m := re.search(r"\d{1,6}", name)) else 0, _Device())
                device.is_rounded |= bool(_ROUNDED.fullmatch(row[time_column]))
                yield device, row


def _read_records(rows: _Rows, component: int) -> None:
    table = rows.table
    time = table.required("Timestamp(us)", "timestamp(us)")
    last = table.required("Total Reserved(MB)", *(f"totalreserved{unit}" for unit in _UNITS))
    for device, row in rows.each(time, max(component, time, last)):
        device.records[row[component].upper()].append(rows.total(row, time, ""))


def _read_operators(rows: _Rows) -> None:
    table = rows.table
    name, born = table.required("Name", "name"), table.required("Allocation Time(us)", "allocationtime(us)")
    size, died = table.required("Size(KB)", *(f"size{unit}" for unit in _UNITS)), table.column("releasetime(us)")
    for device, row in rows.each(born, max(name, born, size)):
        totals = rows.total(row, born, "allocation"), rows.total(row, died, "release")
        if max(total.time_ns for total in totals) < 0 or re.fullmatch(r"(?i)(grand )?total:?|sum", row[name]):
            continue  # a row of sums
        if (amount := rows.amount(row, "size")) is not None:
            device.blocks.append((row[name], amount, totals[0].time_ns, totals[1].time_ns))
        if not row[name].startswith("cann::"):  # their totals are of the graph engine's own pool
            device.totals += totals


def read_ascend(files: list[File]) -> list[Usage]:
    devices: dict[int, _Device] = {}
    flaws = []
    for file in files:
        rows = _Rows(Table(file.path), devices)
        if (component := rows.table.column("component")) is not None:
            _read_records(rows, component)
        else:
            _read_operators(rows)
        if not rows.table.is_whole:
            flaws.append(Finding("warning", "file-cut-off", f"{file.path} has a short row, which is left out"))
        if rows.unreadable:
            message = f"{file.path} has cells that are not numbers, such as {rows.unreadable[:40]!r}; they are left out"
            flaws.append(Finding("warning", "unreadable-cells", message))
    usages = [usage for number, device in sorted(devices.items()) if (usage := _usage(number, device))]
    if not usages:
        raise TrainprobeError(f"{files[0].path} holds no allocator's totals; profile with profile_memory=True")
    usages[0].findings += flaws
    return usages


def _usage(number: int, device: _Device) -> Usage | None:
    process = device.records.pop("APP", [])
    # PTA+GE is the framework's pool and the graph engine's together.
    whole = min(device.records, key=lambda name: ("+" not in name, name == "GE"), default="")
    totals = [total for total in device.records.get(whole) or device.totals if total.allocated >= 0]
    if not totals:
        return None
    totals.sort(key=lambda total: total.time_ns)
    times, allocated, reserved = np.array(totals[:1] + totals, np.int64).T
    ticks, blocks = len(times), []
    for op, size, born, died in () if device.is_rounded else device.blocks:
        if (whole and ("+" in whole or (whole == "GE") == op.startswith("cann::"))) or not op.startswith("cann::"):
            first = 0 if born < 0 else int(np.searchsorted(times[1:], born)) + 1
            last = ticks if died < 0 else int(np.searchsorted(times[1:], died)) + 1
            blocks.append(Block(0, size, op=op, born=min(first, ticks), died=min(max(first, last), ticks)))
    blocks.sort(key=lambda block: block.born)
    timeline = Timeline(Facts(f"npu:{number}"), times, allocated, reserved, [""] * ticks, blocks)
    usage = Usage(number, {None: lambda: timeline})
    if process:
        usage.figures["process"] = max(total.reserved for total in process)
    if device.is_rounded:
        message = "a spreadsheet has rounded the times, so the operators at the peak cannot be identified"
        usage.findings.append(Finding("warning", "rounded-times", message, "Use the files as the profiler wrote them."))
    return usage
