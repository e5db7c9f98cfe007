"""A pre-check's result in the terminal."""

from __future__ import annotations

import collections
import shlex

from trainprobe.analysis.precheck.check import Precheck
from trainprobe.report.terminal import Screen, short_path

_SHOWN = 12


def show_precheck(result: Precheck, written: list[str], *, can_tell: bool, stderr: bool) -> None:
    screen, findings, apis = Screen(stderr=stderr), result.findings, result.apis
    counts = collections.Counter(api.status for api in apis)
    if wrong := [api.op for api in apis if api.status == "error"]:
        named = ", ".join(wrong[:3]) + (f" and {len(wrong) - 3} more" if len(wrong) > 3 else "")
        screen.line(("WRONG", "bold red"), "  ", (named, "bold"))
    elif can_tell:
        screen.line(("PASS", "bold green"), "  ", ("no checked call is wrong", "bold"))
    else:
        cause = "the job failed" if result.checked else "no call could be checked"
        screen.line(("INCONCLUSIVE", "bold yellow"), "  ", (cause, "bold"))
    screen.line()
    screen.findings(findings, _SHOWN)
    if findings:
        screen.line()
    judged = [(case, verdict) for case, verdict in result.checks if verdict.status != "skipped"]
    backward = sum(verdict.has_backward for _, verdict in judged)
    generated = sum(not case.is_stored for case, _ in judged)
    screen.field("APIs", ", ".join(f"{counts[status]} {status}" for status in ("pass", "warning", "error", "skipped")))
    screen.field(
        "checked",
        f"{result.checked} of {result.signatures} signatures, in {len(judged)} calls, {backward} of them backward too",
        *([f"{generated} calls ran here on generated inputs, without the job's own patches"] if generated else []),
    )
    screen.field("wrote", *map(short_path, written))
    scripts = [finding.evidence.get("reproducer") for finding in findings]
    screen.field("next", *(shlex.join(["python", short_path(script)]) for script in scripts[:_SHOWN] if script))
