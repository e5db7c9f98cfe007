"""The result type of every analysis."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES = ("error", "warning", "info")  # the worst first


@dataclasses.dataclass
class Finding:
    """One thing that an analysis found: what, where, on which evidence, and what to do next.

    Attributes:
        severity: "error", "warning" or "info".
        code: A stable name for the kind of finding, such as "leak".
        message: What was found.
        advice: What to do about it.
        rank: The rank on which it was found. This and the next five are None where they do not apply.
        step: The training step.
        module: The module's path, as `named_modules()` gives it.
        op: The operator's name.
        file: The source file.
        line: The line in that file.
        evidence: The measurements behind the message. Its keys depend on the code.
    """

    severity: Severity
    code: str
    message: str
    advice: str = ""
    rank: int | None = None
    step: int | None = None
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    evidence: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """The finding as `--json` prints it."""
        return {name: strict_json(value) for name, value in vars(self).items()}


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value
