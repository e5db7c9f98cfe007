"""A traced run on one screen: the call, how the values grew, where they went, and what to type next."""

from __future__ import annotations

import math
from typing import Any

from trainprobe.analysis.overflow.tracing import Trace
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.report.terminal import Screen, short_path

_STYLES = {"finite": "bold green", "non-finite": "bold red", "inconclusive": "bold yellow"}
_LISTED = 5


def show_trace(trace: Trace, *, stderr: bool) -> None:
    screen, findings = Screen(stderr=stderr), trace.findings
    headline = "in the recorded steps, no NaN or Inf reaches a loss or a weight"
    if trace.verdict == "non-finite":
        headline, findings = findings[0].message, findings[1:]
    screen.line((trace.verdict.upper(), _STYLES[trace.verdict]), "  ", (headline, "bold"))
    screen.line()
    if trace.verdict == "non-finite":
        _show_origin(screen, trace.findings[0])
    screen.field("read", *_coverage(trace.read))
    if findings:
        screen.line()
        screen.line(("Also", "bold"))
        screen.findings(findings, _LISTED)
    if command := next(filter(None, (finding.evidence.get("command") for finding in trace.findings)), None):
        screen.line()
        screen.field("next", command, style="cyan")


def _show_origin(screen: Screen, finding: Finding) -> None:
    evidence = finding.evidence
    if "phase" in evidence:
        micro_step = f", micro-step {evidence['micro_step']}" if evidence["micro_step"] else ""
        when = f"{evidence['phase']}, step {finding.step}{micro_step}, rank {format_spans(evidence['ranks'])}"
        screen.field("when" if evidence["located"] else "first seen", when)
        screen.field("module", finding.module or "(top level)")
        screen.field("source", *([f"{short_path(finding.file)}:{finding.line}"] if finding.file else []))
        screen.field("", *filter(None, [evidence["source"]]), style="cyan")
        if "shape" in evidence:
            size = math.prod(evidence["shape"])
            screen.field("values", f"{evidence['nans']:,} NaN and {evidence['infs']:,} Inf among {size:,}")
        limit = f"{evidence['limit']:>9.3g}  is the limit of {evidence['dtype']}"
        screen.field("growth", *([*map(_point, evidence["growth"]), limit] if evidence["growth"] else []))
        if len(evidence["steps"]) > 1:
            points = ", ".join(f"{point['largest']:.3g} in step {point['step']}" for point in evidence["steps"])
            screen.field("its input", points)
        screen.field("then", *_way(evidence))
    screen.field("scaler", *filter(None, [evidence.get("scaler")]))
    screen.field("advice", finding.advice)


def _point(point: dict[str, Any]) -> str:
    if "tensor" in point:
        return f"{point['largest']:>9.3g}  in {point['tensor']}"
    op = f"the backward pass of {point['op']}" if point["phase"] == "backward" else point["op"]
    return f"{point['largest']:>9.3g}  after {op}" + (f" in {point['module']}" if point["module"] else "")


def _way(evidence: dict[str, Any]) -> list[str]:
    lines, reached = [], evidence["reached"]
    if evidence["came_back"]:
        lines.append(f"it is masked out before the loss, but {evidence['came_back']} reads it")
        lines.append("(a gradient of 0 times NaN is NaN: mask a call's input, not only its result)")
    elif evidence["became_nan"]:
        lines.append(f"it becomes NaN in {evidence['became_nan']}")
    if evidence["crossed"]:
        lines.append(f"it goes to other ranks through {', '.join(evidence['crossed'])}")
    return [*lines, f"it reaches {reached['what']} in step {reached['step']}, on rank {reached['rank']}"]


def _coverage(read: dict[str, Any]) -> list[str]:
    of_job = f" (of {read['world_size']})" if len(read["ranks"]) < read["world_size"] else ""
    lines = [
        f"{read['calls']:,} calls, in step {format_spans(read['steps'])} of rank {format_spans(read['ranks'])}{of_job}"
    ]
    if read["harmless"]:
        lines.append(f"{read['harmless']:,} of them made masks, or values that were masked out")
    if skipped := read["skipped"]:
        scale = f", last at a scale of {skipped[-1]['scale']:g}" if skipped[-1]["scale"] else ""
        lines.append(
            f"the loss scaler skipped an update in step {format_spans({one['step'] for one in skipped})}{scale}"
        )
    return lines
