"""What `compare` was given: runs, msprobe's dumps or checkpoints."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Sequence

from trainprobe.analysis.compare import table
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.calls.compare_runs import DEFAULT_TOLERANCE, compare_runs
from trainprobe.analysis.compare.checks.dumps.compare_dumps import compare_dumps
from trainprobe.analysis.compare.checks.tensors import compare_checkpoints as checkpoints
from trainprobe.analysis.compare.coverage import judge_whole_job
from trainprobe.analysis.compare.result import Comparison
from trainprobe.common.pools import OpenPool, no_pool
from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.detection import is_checkpoint
from trainprobe.formats.msprobe_dump import is_dump
from trainprobe.store.run.schema import MANIFEST

Location = str | os.PathLike[str]


class Subject(enum.Enum):
    RUN = "a trainprobe run"
    DUMP = "an msprobe dump"
    CHECKPOINT = "a checkpoint"


def compare_paths(
    bench: Location,
    target: Location | None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    mapping: Mapping | None = None,
    executor: OpenPool | None = None,
    on_row: Callable[[table.Row], None] | None = None,
    keeps_marks: bool = False,
) -> Comparison:
    """With no `target`, the ranks of one run are checked against each other."""
    subject = subject_of(bench, target)
    if subject is Subject.RUN:
        comparison = compare_runs(
            bench,
            target,
            tolerance=tolerance,
            mapping=mapping,
            executor=executor,
            on_row=on_row,
            keeps_marks=keeps_marks,
        )
        return judge_whole_job(comparison)
    if target is None:
        raise TrainprobeError(f"{bench} is {subject.value}, and only a run can be checked alone; name a second one")
    if not 0 <= tolerance < math.inf:
        raise TrainprobeError(f"tolerance {tolerance} is not a relative error; give one such as 1e-4")
    paths = os.path.expanduser(bench), os.path.expanduser(target)
    if subject is Subject.DUMP:
        return compare_dumps(*paths, tolerance, mapping, executor or no_pool, on_row)
    return checkpoints.compare_checkpoints(*paths, tolerance, mapping, on_row)


def table_of(subject: Subject) -> tuple[str, Sequence[str]]:
    """The name and the columns of the rows that `on_row` is given."""
    return ("tensors", checkpoints.COLUMNS) if subject is Subject.CHECKPOINT else ("calls", table.COLUMNS)


def subject_of(bench: Location, target: Location | None) -> Subject:
    """What is none of them counts as the other's kind, whose reader then says what is wrong."""
    ours, theirs = recognise(bench), None if target is None else recognise(target)
    if ours and theirs and ours is not theirs:
        raise TrainprobeError(f"{bench} is {ours.value}, and {target} is {theirs.value}; name two of one kind")
    subject = ours or theirs or Subject.RUN
    for location in (bench, target):
        if subject is not Subject.RUN and "://" in os.fspath(location or ""):
            raise TrainprobeError(f"{subject.value} cannot be read from a URL; download {location}")
    return subject


def recognise(location: Location) -> Subject | None:
    path = os.path.expanduser(location)
    if "://" in path:
        return None
    if os.path.isfile(os.path.join(path, MANIFEST)):
        return Subject.RUN
    if is_dump(path):
        return Subject.DUMP
    return Subject.CHECKPOINT if is_checkpoint(path) else None
