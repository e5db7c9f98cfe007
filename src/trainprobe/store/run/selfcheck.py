"""What `selfcheck` found on one rank. docs/run-format.md describes the file."""

from __future__ import annotations

import dataclasses
import enum

from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import read_object
from trainprobe.store.run.writer import write_json

_FILE = "selfcheck.json"


class Check(str, enum.Enum):
    """In the order of a report. A fault that breaks several is reported for the first."""

    REPEAT = "repeat"
    SAMPLES = "samples"
    CAUSAL = "causal"
    DOCUMENTS = "documents"
    PADDING = "padding"
    DECODING = "decoding"
    MODES = "modes"
    ANGLES = "angles"
    COMPILED = "compiled"
    RECOMPUTED = "recomputed"
    DERIVATIVES = "derivatives"
    LABELS = "labels"
    ACCUMULATION = "accumulation"
    LOADING = "loading"
    TYING = "tying"
    SAVING = "saving"


class Status(str, enum.Enum):
    """The worst first."""

    FAILED = "failed"
    UNSURE = "unsure"  # it applies, and could not be decided
    WARNED = "warned"  # it does not hold, which may be meant
    PASSED = "passed"
    SKIPPED = "skipped"  # it does not apply


@dataclasses.dataclass
class Outcome:
    check: Check
    status: Status
    message: str
    code: str = ""  # of the finding
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    error: float | None = None
    tolerance: float | None = None
    step: int = 0

    def __post_init__(self) -> None:
        self.file, self.line = self.file or None, self.line or None


@dataclasses.dataclass
class Report:
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    is_complete: bool = False
    passes: int = 0
    seconds: float = 0.0  # of the reruns


def write_report(worker: Folder, report: Report) -> None:
    write_json(worker, _FILE, dataclasses.asdict(report))


def read_report(worker: Folder) -> Report | None:
    return read_object(Report, worker, _FILE) if worker.child(_FILE).exists() else None
