"""What `trainprobe migrate` prints."""

from __future__ import annotations

import argparse
import os
import shlex

from trainprobe.common.units import counted
from trainprobe.findings import Finding
from trainprobe.migrate.project import Migration
from trainprobe.migrate.writing import copy_of
from trainprobe.report.terminal import SEVERITY_STYLES, Screen, short_path

_KINDS_SHOWN = {"error": 30, "warning": 12, "info": 6}
_PLACES_SHOWN = 3
_UNDECIDED = ("unsure", "cuda-branch", "cuda-option", "cuda-library", "gpu-request")
_SUMMED_UP = {
    "limited-api": "supported with limits",
    "unknown-api": "not in the support table",
    "cuda-variable": "without effect on an NPU",
}


def show_migration(migration: Migration, arguments: argparse.Namespace) -> None:
    screen, findings = Screen(stderr=arguments.json or arguments.diff), migration.findings
    errors = sum(finding.severity == "error" for finding in findings)
    rewritable, changed = len(migration.rewritable), counted(len(migration.changed), "file")
    doubts = sum(finding.severity == "warning" and finding.code in _UNDECIDED for finding in findings)
    if migration.is_rewritten:
        title = "TO REWRITE" if arguments.diff else "REWRITTEN"
        summary = f"{counted(rewritable, 'place')} in {changed}; {counted(errors, 'error')} left"
    else:
        title = "NOT READY" if errors else "UNSURE" if doubts else "READY"
        summary = counted(errors, "error") + f"; {counted(rewritable, 'place')} can be rewritten" * bool(rewritable)
    summary += f"; {counted(doubts, 'place')} to check by hand" * bool(doubts)
    screen.line((title, "bold red" if errors else "bold yellow" if doubts else "bold green"), f"  {summary}")
    screen.line()
    for severity, limit in _KINDS_SHOWN.items():
        own = [found for found in findings if found.severity == severity]
        is_brief = severity == "info" and not arguments.all
        listed = [found for found in own if not (is_brief and found.code in _SUMMED_UP)]
        _show_kinds(screen, listed, None if arguments.all else limit)
        for code, words in _SUMMED_UP.items() if is_brief else ():
            if names := list(dict.fromkeys(found.op or "" for found in own if found.code == code)):
                more = f" and {len(names) - _PLACES_SHOWN:,} more; --all lists them" * (len(names) > _PLACES_SHOWN)
                screen.line((f"  {'info':<11}", "dim"), f"{words}: {', '.join(names[:_PLACES_SHOWN])}{more}")
    if findings:
        screen.line()
    if migration.files:
        lines = sum(file.lines for file in migration.files)
        screen.field("read", f"{counted(len(migration.files), 'file')}, {counted(lines, 'line')}")
    screen.field("table", f"torch_npu {migration.goal.release.tag}, for Atlas A2 and A3", migration.goal.release.source)
    if arguments.output is not None or arguments.in_place:
        screen.field("verify", *_proof(migration, arguments.output))
    elif rewritable:
        path, to = shlex.quote(migration.root), migration.goal.to
        name = os.path.splitext(os.path.basename(os.path.abspath(migration.root)))[0]
        screen.field("next", f"trainprobe migrate {path} --to {to} -o {shlex.quote(f'{name}-{to}')}")


def _show_kinds(screen: Screen, findings: list[Finding], limit: int | None) -> None:
    kinds: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.message, bool(finding.evidence.get("rewritable"))), []).append(finding)
    # What needs a person comes first.
    order = sorted(kinds, key=lambda kind: (kind[1], -len(kinds[kind])))
    for kind in order[:limit]:
        first, places = kinds[kind][0], list(dict.fromkeys(map(_place, kinds[kind])))
        shown = places if limit is None else places[:_PLACES_SHOWN]
        label = (f"  {first.severity:<11}", SEVERITY_STYLES[first.severity])
        screen.line(label, first.message, (f" [{first.code}]" + " (can be rewritten)" * kind[1], "dim"))
        more = f"  and {len(places) - len(shown):,} more" * (places != shown)
        screen.field("", *(shown if limit is None else ["  ".join(shown) + more]))
        if not kind[1]:
            screen.field("", first.advice, style="dim")
    if limit is not None and len(order) > limit:
        screen.field("", f"and {len(order) - limit:,} more kinds; --all lists everything")


def _place(finding: Finding) -> str:
    cell = f":cell {finding.evidence['cell']}" if "cell" in finding.evidence else ""
    return short_path(finding.file or "") + cell + (f":{finding.line}" if finding.line else "")


def _proof(migration: Migration, output: str | None) -> list[str]:
    scripts = sorted(
        (file.path for file in migration.files if file.is_script), key=lambda p: ("train" not in p, len(p))
    )
    script = scripts[0] if scripts else os.path.join(migration.root, "train.py")
    if not os.path.isdir(migration.root):
        script = migration.root
    ported = script if output is None else copy_of(script, migration.root, output)
    record = "trainprobe record --deterministic --no-dropout -o"
    return [
        f"{record} runs/gpu {shlex.quote(script)}    # on the GPU{', from the old source' * (output is None)}",
        f"{record} runs/ported {shlex.quote(ported)}    # on the new device",
        "trainprobe compare runs/gpu runs/ported",
    ]
