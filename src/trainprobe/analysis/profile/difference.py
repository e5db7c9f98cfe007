"""Why one profile's step takes longer than another's."""

from __future__ import annotations

import collections
from collections.abc import Callable

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.summary import IDLE_CAUSES, Work
from trainprobe.analysis.profile.tables import Row, breakdown
from trainprobe.common.module_paths import in_any_layer
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.findings import Finding, Severity

_PARTS = {"compute": "compute", "exposed": "exposed communication", "copies": "copies"}
_PARTS |= {f"idle_{cause}": f"idle ({cause})" for cause in IDLE_CAUSES}
_SLOWER: dict[Severity, float] = {"error": 0.10, "warning": 0.03}
Amounts = dict[tuple[str, ...], tuple[float, float]]  # calls and nanoseconds in a step


def _work(job: Job, key: Callable[[Work], tuple[str, ...]]) -> Amounts:
    totals: Amounts = collections.defaultdict(lambda: (0, 0))
    for work in job.work.values():
        calls, time = totals[key(work)]
        totals[key(work)] = (calls + work.calls / job.detailed_steps, time + work.time / job.detailed_steps)
    return totals


def _families(job: Job) -> Amounts:
    count = max(job.detailed_steps, 1)
    return {(name,): (total.calls / count, total.time / count) for name, total in job.families.items()}


def _compared(titles: tuple[str, ...], ours: Amounts, theirs: Amounts) -> list[Row]:
    rows = []
    for key in ours | theirs:
        (calls, time), (other_calls, other_time) = ours.get(key, (0, 0)), theirs.get(key, (0, 0))
        rows.append(
            dict(zip(titles, key, strict=True))
            | {"change_ms": milliseconds(time - other_time), "time_ms": milliseconds(time)}
            | {"against_ms": milliseconds(other_time), "calls": round(calls, 2), "against_calls": round(other_calls, 2)}
        )
    return sorted((row for row in rows if row["time_ms"] or row["against_ms"]), key=lambda row: -abs(row["change_ms"]))


def _module(work: Work) -> str:
    return in_any_layer(work.module) or f"({work.phase})"


def differences(job: Job, other: Job) -> dict[str, list[Row]]:
    """Operators are those that the script called, whose names do not depend on the device."""
    ours, theirs = breakdown(job.steps), breakdown(other.steps)
    parts = [
        {"part": title, "change_ms": round(ours[key] - theirs[key], 6), "time_ms": ours[key], "against_ms": theirs[key]}
        for key, title in ((f"{part}_ms", title) for part, title in _PARTS.items())
        if ours[key] or theirs[key]
    ]
    keys: dict[str, tuple[tuple[str, ...], Callable[[Work], tuple[str, ...]]]] = {
        "changed_modules": (("module",), lambda work: (_module(work),)),
        "changed_operators": (("operator",), lambda work: (work.op,)),
        "changed_calls": (("module", "operator"), lambda work: (_module(work), work.op)),
    }
    tables = {
        name: _compared(titles, _work(job, key), _work(other, key)) if job.work and other.work else []
        for name, (titles, key) in keys.items()
    }
    if not all(any(work.module for work in one.work.values()) for one in (job, other)):
        tables["changed_modules"] = tables["changed_calls"] = []
    return {
        "changed_parts": sorted(parts, key=lambda row: -abs(row["change_ms"])),
        **tables,
        "changed_families": _compared(("family",), _families(job), _families(other)),
    }


def verdict(job: Job, other: Job, tables: dict[str, list[Row]]) -> Finding:
    change = job.step_time - other.step_time
    ratio = job.step_time / max(other.step_time, 1)
    times = f"a step takes {duration_text(job.step_time)} against {duration_text(other.step_time)} ({ratio:.2f}×)"
    evidence = {"change_ms": milliseconds(change), "ratio": round(ratio, 4)}
    # A change that is no larger than the steps' own scatter may be chance.
    if min(step.duration for step in job.steps) <= max(step.duration for step in other.steps):
        allowed = ["warning"]
    else:
        allowed = list(_SLOWER)
    severity = next((name for name, least in _SLOWER.items() if name in allowed and ratio - 1 >= least), None)
    if severity is None and ratio > 1 - _SLOWER["warning"]:
        return Finding("info", "same-speed", times, evidence=evidence)

    def largest(name: str) -> Row:
        return max(tables[name], key=lambda row: row["change_ms"] * change, default={})

    part = largest("changed_parts")
    message = f"{times}; {part['part']} changed by {part['change_ms']:+.3g} ms"
    finding = Finding(severity or "info", "slower" if severity else "faster", message, evidence=evidence)
    if part["part"] != "compute":
        finding.advice = "The other findings say where that time goes." if severity else ""
        return finding
    finding.module, finding.op = largest("changed_modules").get("module"), largest("changed_operators").get("operator")
    if inside := [row for row in tables["changed_calls"] if row["module"] == finding.module]:
        finding.op = max(inside, key=lambda row: row["change_ms"] * change)["operator"]
    if where := " of ".join(filter(None, (finding.op, finding.module))) or largest("changed_families").get("family"):
        finding.message += f", mostly in {where[:160]}"
    sites = (work.site for work in job.work.values() if _module(work) == finding.module and work.site)
    if site := next(sites, ""):
        finding.file, finding.line = site.rpartition(":")[0], int(site.rpartition(":")[2])
    finding.advice = "Compare that operator's shapes, data types and kernels in the two profiles." if severity else ""
    return finding
