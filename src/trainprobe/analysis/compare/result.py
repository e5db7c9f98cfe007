"""What a comparison gives, whatever it compared."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

from trainprobe.analysis.compare.origins import Origin
from trainprobe.findings import Finding, strict_json
from trainprobe.store.run.reader import Run

if TYPE_CHECKING:
    from trainprobe.analysis.compare.align.mapping import Mapping
    from trainprobe.analysis.compare.marks import Marks

Verdict = Literal["match", "diverged", "inconclusive"]


@dataclasses.dataclass
class Comparison:
    """`verdict`, `origin`, `findings` and `to_json()` are what `trainprobe compare --json` prints."""

    verdict: Verdict
    findings: list[Finding]
    compared: dict[str, Any]
    losses: list[dict[str, Any]]
    spread: list[dict[str, Any]]
    first_origin: Origin | None
    runs: tuple[Run, ...] = dataclasses.field(repr=False)  # none for dumps and checkpoints
    coverage: list[str] = dataclasses.field(default_factory=list)  # in words, where it is not pairs of calls
    mapping: Mapping | None = dataclasses.field(default=None, repr=False)
    # By rank and step, if they were asked for. Only the rank where it began is kept.
    marks: dict[int, dict[int, Marks]] = dataclasses.field(default_factory=dict, repr=False)
    sharpness: dict[str, Any] | None = None  # the smallest relative errors that would have been seen

    @property
    def origin(self) -> dict[str, Any] | None:
        return self.first_origin.summary() if self.first_origin is not None else None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        extras = {"compared": self.compared, "losses": self.losses, "spread": self.spread, "sharpness": self.sharpness}
        return {"verdict": self.verdict, "origin": self.origin, "findings": findings, **strict_json(extras)}
