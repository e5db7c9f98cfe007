"""An explanation of memory on the terminal."""

from __future__ import annotations

from collections.abc import Callable

from trainprobe.analysis.memory.analysis import MemoryReport
from trainprobe.analysis.memory.peak import Row
from trainprobe.common.units import memory_text
from trainprobe.report.terminal import Screen, short_path

_FINDINGS = 10
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 40


def _kind(row: Row) -> str:
    return str(row["kind"]).replace("_", " ")


def _module(row: Row) -> str:
    return f"{row['module']}  ({_kind(row)})"


def _place(row: Row) -> str:
    line = row["file"] and f"{short_path(row['file']).rpartition('-packages/')[2]}:{row['line']}"
    return "  ".join(filter(None, (line, row["op"])))


def _line(row: Row) -> str:
    return _place(row) if row["kind"] == "unknown" else f"{_place(row)}  ({_kind(row)})"


_LABELS: dict[str, Callable[[Row], str]] = {"kinds": _kind, "modules": _module, "lines": _line}


def _when(peak: Row) -> str:
    return f"rank {peak['rank']}" + f", step {peak['step']}" * (peak["step"] is not None)


def show_memory(report: MemoryReport, path: str, top: int, *, stderr: bool) -> None:
    screen, peak, tables = Screen(stderr=stderr), report.peak, report.tables
    screen.line((f"The peak is {memory_text(peak['bytes'])}", "bold"), f" on {peak['device']}: {path}, {_when(peak)}")
    if moment := "  ".join(filter(None, (peak["phase"], peak["module"], _place(peak)))):
        screen.field("reached in", moment)
    _show_allocator(screen, peak)
    if report.against is not None:
        change = peak["bytes"] - report.against["bytes"]
        title = (
            f"{memory_text(abs(change))} {'less' if change < 0 else 'more'} than {memory_text(report.against['bytes'])}"
        )
        screen.line((title, "bold"), f" ({_when(report.against)})")
    for name, label in _LABELS.items():
        if report.against is None:
            rows = [
                (row["bytes"], f"{row['bytes'] / max(peak['bytes'], 1):4.0%}  {label(row)}") for row in tables[name]
            ]
        else:
            rows = [(row["change_bytes"], f" {label(row)}") for row in tables[f"changed_{name}"]]
        signed = [("+" * (size > 0 and report.against is not None) + memory_text(size), text) for size, text in rows]
        screen.field(name, *(f"{size:>10} {text}" for size, text in signed[: None if name == "kinds" else top]))
    if len(steps := tables["steps"]) > 1:
        first, last = (memory_text(row["peak_bytes"]) for row in (steps[0], steps[-1]))
        screen.field("steps", f"{_curve([row['peak_bytes'] for row in steps])}  {first} to {last}, in {len(steps):,}")
    if len(ranks := sorted(tables["ranks"], key=lambda row: -row["peak_bytes"])) > 1:
        screen.field("ranks", *(f"{memory_text(row['peak_bytes']):>10}  rank {row['rank']}" for row in ranks[:top]))
    screen.line(("Findings" if report.findings else "Nothing found", "bold"))
    screen.findings(report.findings, _FINDINGS)


def _show_allocator(screen: Screen, peak: Row) -> None:
    if peak["reserved_bytes"] is None:
        return
    process = f"; the whole process has {memory_text(peak['process_bytes'])}" if "process_bytes" in peak else ""
    screen.field("reserved", f"{memory_text(peak['reserved_bytes'])} at most{process}")
    parts = [f"{memory_text(peak['final_bytes'])} used of {memory_text(peak['final_reserved_bytes'])}"]
    for name, text in (
        ("stranded_bytes", "{} free in segments that are in use"),
        ("largest_free_block_bytes", "the largest free block is {}"),
    ):
        if peak.get(name) is not None:
            parts.append(text.format(memory_text(peak[name])))
    screen.field("at the end", "; ".join(parts))


def _curve(values: list[int]) -> str:
    stride = -(-len(values) // _CURVE_WIDTH)
    highs = [max(0, *values[start : start + stride]) for start in range(0, len(values), stride)]
    return "".join(_BARS[high * (len(_BARS) - 1) // max(*highs, 1)] for high in highs)
