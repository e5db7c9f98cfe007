"""The result of every kind of comparison, and the one rule that gives its verdict."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any, Literal

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.options import Marks
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.restoring import Part
from trainprobe.findings import Finding, strict_json, worst_first
from trainprobe.report.result import Result
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import Phase

Verdict = Literal["match", "diverged", "inconclusive"]
RUN_NAMES = ("benchmark", "target")


@dataclasses.dataclass
class Bits:
    """Where two runs stop being bit-identical."""

    first: Origin | None = None
    unknown: int = 0  # the pairs of tensors before it that have no digests to compare

    def add(self, other: Bits) -> None:
        """Another rank's. What a collective returns may have come from any rank, so it counts last."""
        self.unknown += other.unknown
        found = (origin for origin in (self.first, other.first) if origin is not None)
        self.first = min(found, key=lambda own: (own.step, own.phase == Phase.COMMUNICATION, own.order), default=None)


@dataclasses.dataclass
class Comparison(Result):
    """`verdict`, `origin`, `findings` and `to_json()` are what `trainprobe compare --json` prints.

    A check gives no verdict of its own. It files each finding under `faults`, `doubts` or `remarks`.
    """

    compared: dict[str, Any]
    runs: tuple[Run, ...] = dataclasses.field(default=(), repr=False)  # only recorded runs
    faults: list[Finding] = dataclasses.field(default_factory=list)  # the headline comes first
    doubts: list[Finding] = dataclasses.field(default_factory=list)  # each forbids `match`
    remarks: list[Finding] = dataclasses.field(default_factory=list)
    first_origin: Origin | None = None  # of the first fault
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    spread: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    coverage: list[str] = dataclasses.field(default_factory=list)  # in words, where it is not pairs of calls
    mapping: Mapping | None = dataclasses.field(default=None, repr=False)
    # By rank and step, if they were asked for. Only the rank where it began is kept.
    marks: dict[int, dict[int, Marks]] = dataclasses.field(default_factory=dict, repr=False)
    # Between two layouts: the largest error at a module's boundary, by step, phase and module.
    boundaries: dict[tuple[int, str, str], float] = dataclasses.field(default_factory=dict, repr=False)
    floors: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)  # by module; see `sharpness`
    origins: list[Origin] = dataclasses.field(default_factory=list, repr=False)  # of the faults that have one
    bits: Bits = dataclasses.field(default_factory=Bits, repr=False)
    unrestored: dict[Part, Origin] = dataclasses.field(default_factory=dict, repr=False)  # by a resume
    has_drifted: bool = False  # at a resume, all weights differ a little

    @property
    def verdict(self) -> Verdict:
        return "diverged" if self.faults else "inconclusive" if self.doubts else "match"

    @property
    def is_followed(self) -> bool:
        return len(self.runs) == 2 and self.runs[1].is_follower

    @property
    def sharpness(self) -> dict[str, Any] | None:
        """The smallest relative errors that would have been seen."""
        if not self.floors:
            return None
        worst = max(self.floors, key=self.floors.__getitem__)
        return {"median": statistics.median(self.floors.values()), "worst": self.floors[worst], "worst_module": worst}

    @property
    def findings(self) -> list[Finding]:
        return worst_first([*self.faults, *self.doubts, *self.remarks])

    @property
    def origin(self) -> dict[str, Any] | None:
        return self.first_origin.summary() if self.first_origin is not None else None

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        extras = {"compared": self.compared, "losses": self.losses, "spread": self.spread, "sharpness": self.sharpness}
        return {"verdict": self.verdict, "origin": self.origin, "findings": findings, **strict_json(extras)}

    def add_origin(self, origin: Origin, **changes: Any) -> None:
        """A fault, or a doubt if no call is to blame for it. `changes` replace fields of its finding."""
        finding = dataclasses.replace(origin.finding("error" if origin.is_fault else "warning"), **changes)
        (self.faults if origin.is_fault else self.doubts).append(finding)
        self.origins += [origin] if origin.is_fault else []
        self.first_origin = self.first_origin or (origin if origin.is_fault else None)

    def warn(self, code: str, message: str, advice: str = "", *, is_doubt: bool = False) -> None:
        (self.doubts if is_doubt else self.remarks).append(Finding("warning", code, message, advice))
