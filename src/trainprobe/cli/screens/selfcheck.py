"""A self-check's result in the terminal."""

from __future__ import annotations

from trainprobe.analysis.selfcheck.verdict import Selfcheck
from trainprobe.common.spans import format_spans
from trainprobe.report.terminal import Screen

_SHOWN = 12
_STYLES = {"failed": "bold red", "unsure": "yellow", "warned": "yellow", "passed": "green", "skipped": "dim"}


def show_selfcheck(result: Selfcheck, *, stderr: bool) -> None:
    screen = Screen(stderr=stderr)
    names = {status: [own["name"] for own in result.checks if own["status"] == status] for status in _STYLES}
    if result.verdict == "diverged":
        screen.line(("FAIL", "bold red"), "  ", (", ".join(names["failed"]), "bold"))
    elif result.verdict == "match":
        summary = f"{len(names['passed'])} checks hold, and {len(names['skipped'])} are skipped"
        screen.line(("PASS", "bold green"), "  ", (summary, "bold"))
    else:
        screen.line(("INCONCLUSIVE", "bold yellow"), "  ", ("not all that applies could be checked", "bold"))
    screen.line()
    screen.findings(result.findings, _SHOWN)
    if result.findings:
        screen.line()
    for own in result.checks:
        is_measured = own["status"] == "passed" and own["tolerance"]
        size = f" (error {own['error']:.0e}, tolerance {own['tolerance']:.0e})" if is_measured else ""
        status = f"  {own['status']:<9}", _STYLES[own["status"]]
        screen.line(
            status,
            (f"{own['name']:<14}", "bold"),
            (own["message"], "dim" * (own["status"] == "skipped")),
            (size, "dim"),
        )
    screen.line()
    screen.field("reran", f"{result.passes} passes in {result.seconds:.1f} s, on rank {format_spans(result.ranks)}")
