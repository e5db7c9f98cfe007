"""What a pre-check found: by call, by API, and as findings."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.precheck.cases import Case
from trainprobe.analysis.precheck.judge import Status, Verdict
from trainprobe.analysis.precheck.reproducers import failure_of
from trainprobe.findings import Finding, strict_json, worst_first

COLUMNS = (
    *("status", "op", "inputs", "phase", "error", "score", "message", "backward checked", "input values"),
    *("rank", "step", "module", "file", "line", "reproducer"),
)
_WORST_FIRST: tuple[Status, ...] = ("error", "warning", "pass", "skipped")
_REPLACE = "Replace the call, or run it in a wider dtype or on the CPU, and send the reproducer to the kernel's owner."
_ADVICE = {
    "doubtful-result": "This is more error than correct kernels usually have. If the loss is wrong, use a wider dtype.",
    "imprecise-dtype": "The dtype causes this error, not the device. Consider float32 for this call.",
}


@dataclasses.dataclass
class Api:
    """An API has the worst status of its calls, and is skipped only if all of them were."""

    op: str
    status: Status
    signatures: int
    checked: int
    reason: str


@dataclasses.dataclass
class Precheck:
    checks: list[tuple[Case, Verdict]] = dataclasses.field(default_factory=list)
    notes: list[Finding] = dataclasses.field(default_factory=list)

    def _worst_first(self) -> list[tuple[Case, Verdict]]:
        return sorted(self.checks, key=lambda check: _WORST_FIRST.index(check[1].status))

    @property
    def apis(self) -> list[Api]:
        by_op: dict[str, list[tuple[Case, Verdict]]] = {}
        for case, verdict in self._worst_first():
            by_op.setdefault(case.call.op, []).append((case, verdict))
        apis = []
        for op, checks in by_op.items():
            checked = {case.signature for case, verdict in checks if verdict.status != "skipped"}
            reasons = (v.reason for case, v in checks if v.status != "skipped" or case.signature not in checked)
            count = len({case.signature for case, _ in checks})
            apis.append(Api(op, checks[0][1].status, count, len(checked), next(filter(None, reasons), "")))
        return apis

    @property
    def signatures(self) -> int:
        return sum(api.signatures for api in self.apis)

    @property
    def checked(self) -> int:
        return sum(api.checked for api in self.apis)

    @property
    def findings(self) -> list[Finding]:
        groups = collections.defaultdict(list)
        for case, verdict in self._worst_first():
            if verdict.status in ("error", "warning"):
                groups[failure_of(case, verdict)].append((case, verdict))
        findings = [_finding(checks) for checks in groups.values()]
        for api in self.apis:
            if api.checked < api.signatures:
                share = f"{api.signatures - api.checked} of {api.signatures} signatures"
                advice = (
                    "Use `--no-dropout` to check attention."
                    if "random" in api.reason and "att" in api.op.lower()
                    else ""
                )
                findings.append(Finding("info", "not-checked", f"{api.op}, {share}: {api.reason}", advice, op=api.op))
        return worst_first([*self.notes, *findings])

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for case, verdict in self._worst_first():
            outcome = verdict.phase, verdict.error, verdict.score, verdict.reason
            how = "yes" if verdict.has_backward else "no", "stored" if case.is_stored else "generated"
            place = case.rank, case.step, case.module, case.file, case.line
            yield verdict.status, case.call.op, case.describe_inputs(), *outcome, *how, *place, verdict.reproducer

    def to_json(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "signatures": self.signatures,
            "checked": self.checked,
            "apis": [strict_json(vars(api)) for api in self.apis],
        }


def _finding(checks: list[tuple[Case, Verdict]]) -> Finding:
    case, verdict = checks[0]
    alike = sum(other.status == verdict.status for _, other in checks)
    message = f"{case.call.op} ({verdict.phase}) on {case.describe_inputs() or 'no tensor'}: {verdict.reason}"
    evidence = {
        "phase": verdict.phase,
        "tensor": verdict.tensor,
        "dtype": verdict.dtype,
        "error": verdict.error,
        "score": verdict.score,
        "calls": alike,
        "inputs": "stored" if case.is_stored else "generated",
        "largest_inputs": [tensor.largest for tensor in case.inputs[:6]],
        "reproducer": verdict.reproducer or None,
    }
    return Finding(
        "error" if verdict.status == "error" else "warning",
        verdict.code,
        message + (f" (and {alike - 1} more of its calls)" if alike > 1 else ""),
        _ADVICE.get(verdict.code, _REPLACE),
        case.rank,
        case.step,
        case.module,
        case.call.op,
        case.file,
        case.line,
        evidence,
    )
