"""Recording the suite's jobs with trainprobe, and checking its answers."""

import dataclasses
import itertools
import linecache
import math

import trainprobe
from tests.suite.training import prepare, train
from trainprobe.analysis.compare.engine import compare_paths
from trainprobe.analysis.compare.options import COLUMNS, Options


class Recordings:
    """Many cases share a benchmark, so each job is recorded once."""

    def __init__(self, folder):
        self._folder = folder
        self._runs = {}
        self._numbers = itertools.count()

    def of(self, job, **options):
        key = repr(job), repr(options)
        if key not in self._runs:
            path = self._folder / str(next(self._numbers))
            model = prepare(job)
            with trainprobe.record(path, steps="all", **options):
                train(job, model)
            self._runs[key] = path, job  # the job is held so that the addresses in its repr stay its own
        return self._runs[key][0]


def table(bench, target):
    rows = []
    compare_paths(bench, target, Options(on_row=rows.append))
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def errors_at(fault, rows):
    place = fault.step, fault.phase, fault.module, fault.op
    found = [row for row in rows if (row["step"], row["phase"], row["module"], row["op"]) == place]
    return [row["error"] for row in found if fault.source in row["source"] and row["error"] is not None]


def healthy_error(fault, recordings):
    """The healthy pair's error at the fault's place; the largest, where the line runs several times."""
    return max(errors_at(fault, table(recordings.of(fault.bench), recordings.of(fault.healthy()))), default=0.0)


@dataclasses.dataclass
class Outcome:
    comparison: object
    wrong: list  # the fields of the origin that are not the fault's
    ratio: float  # of the origin's error to the healthy pair's


def score(fault, recordings):
    healthy = healthy_error(fault, recordings)
    comparison = trainprobe.compare(recordings.of(fault.bench), recordings.of(fault.target(healthy)))
    origin = comparison.origin
    if origin is None:
        return Outcome(comparison, ["verdict"], math.nan)
    wrong = [name for name in ("phase", "step", "module", "op") if origin[name] != getattr(fault, name)]
    if fault.source not in linecache.getline(origin["file"], origin["line"]):
        wrong.append("line")
    return Outcome(comparison, wrong, origin["error"] / healthy if healthy and origin["error"] else math.inf)
