"""A comparison by token on one screen: the verdict, the first module and token, and the gap in log-probability."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.compare.checks.by_token.result import TokenComparison
from trainprobe.cli.screens.compare import VERDICT_STYLES, error_text, show_sharpness
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.report.terminal import Screen, short_path

_LISTED = 5
_WHERE = {"decoding": "all of them decoded", "prompt": "all of them in prompts", "both": "in prompts and completions"}


def show_tokens(comparison: TokenComparison, written: list[str], commands: list[str], *, stderr: bool) -> None:
    screen, verdict = Screen(stderr=stderr), comparison.verdict
    findings = [*comparison.faults, *comparison.doubts, *comparison.remarks]
    first = None if verdict == "match" else findings.pop(0)
    headline = first.message if first else "generation and training agree as far as rounding allows"
    screen.line((verdict.upper(), VERDICT_STYLES[verdict]), "  ", (headline, "bold"))
    screen.line()
    if first is not None:
        _show_first(screen, first)
    screen.field("gap", *_gap(comparison))
    screen.field("compared", *_coverage(comparison.compared))
    show_sharpness(screen, comparison.sharpness)
    if findings:
        screen.line()
        screen.line(("Also", "bold"))
        screen.findings(findings, _LISTED)
    if written or commands:
        screen.line()
        screen.field("wrote", *written)
        screen.field("next", *commands, style="cyan")


def _show_first(screen: Screen, finding: Finding) -> None:
    evidence = finding.evidence
    if "phase" in evidence:
        screen.field("when", f"step {finding.step}, rank {finding.rank}")
        screen.field("module", finding.module or "(top level)")
        screen.field("source", *([f"{short_path(finding.file)}:{finding.line}"] if finding.file else []))
    if token := evidence.get("token"):
        count = f"{evidence['tokens']:,} of {evidence['of_tokens']:,} tokens differ, {_WHERE[evidence['where']]}"
        screen.field("token", f"first at index {token['index']} of sequence {token['sequence']}", count)
    if "error" in evidence:
        sizes = f"{error_text(evidence['inherited'])} before, {error_text(evidence['error'])}"
        screen.field("error", f"{sizes} at {evidence['point']}")
    screen.field("advice", finding.advice)


def _gap(comparison: TokenComparison) -> list[str]:
    if (gap := comparison.gap) is None:
        return []
    worst = max(comparison.tokens, key=lambda token: abs(token["gap"] or 0))
    return [
        f"{gap['mean']:.2g} in log-probability on average, over {gap['tokens']:,} drawn tokens; KL {gap['kl']:.1e}",
        f"{gap['largest']:.2g} at most, for the token after index {worst['index']} of sequence {worst['sequence']}",
    ]


def _coverage(compared: dict[str, Any]) -> list[str]:
    if not compared["tokens"]:
        return ["nothing"]
    lines = [
        f"{compared['tokens']:,} tokens of {compared['sequences']:,} sequences at {compared['points']:,} points, "
        f"in step {format_spans(compared['steps'])} of rank {format_spans(compared['ranks'])}"
    ]
    if compared["is_sample"]:
        lines.append("these sequences are a sample of the batch")
    if later := compared["after_update"]:
        lines.append(f"{later:,} drawn tokens are trained on only after an update, and were not compared")
    if (unused := compared["drawn"] - compared["trained"] - later) > 0:
        lines.append(f"{unused:,} of {compared['drawn']:,} drawn tokens are in no recorded training pass")
    return lines
