"""What every check is given beside its two inputs, and the rows and marks that it can be asked to give of each call."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.thresholds import DEFAULT_TOLERANCE
from trainprobe.common.pools import OpenPool, Pool, no_pool
from trainprobe.errors import TrainprobeError

Row = list[Any]
OnRow = Callable[[Row], None] | None
ELEMENT_COLUMNS = ("cosine", "max_abs_error", "max_rel_error", "where")
COLUMNS = (
    "rank", "step", "micro_step", "phase", "kind", "module", "op", "tensor", "status", "error", "inherited",
    "expected", "shape", "bench_dtype", "target_dtype", "bench_norm", "target_norm", "bench_args", "target_args",
    "file", "line", "source", *ELEMENT_COLUMNS,
)  # fmt: skip


class Marked(NamedTuple):
    """A call at which the runs part. A finding stands for all those of one code and line."""

    in_benchmark: bool
    call: int
    code: str
    op: str
    file: str
    line: int


@dataclasses.dataclass
class Marks:
    """For a picture of a step, by the target's call. An error is its results' largest, or NaN if none was compared."""

    partner: Sequence[int]
    errors: Sequence[float]
    expected: Sequence[float]
    origins: Sequence[Marked] = ()
    reached: list[int] | None = None  # in a follower, the calls that a fault reaches before a tensor is replaced


@dataclasses.dataclass(frozen=True)
class Options:
    tolerance: float = DEFAULT_TOLERANCE  # a relative error up to this is never a fault
    mapping: Mapping | None = None  # pairs of names that the user has stated; the rest is inferred
    executor: OpenPool | None = None  # opens the pool that reads the ranks; with None, this process reads them
    on_row: OnRow = None  # is given each row of the table that `engine.table_of` describes
    keeps_marks: bool = False  # whether to fill the result's `marks`
    exact: bool = False  # whether one differing bit is a fault
    offset: int | None = None  # the benchmark's number for the target's step 0; with None, it is looked for
    by_token: bool = False  # whether generation is compared with the training pass

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < math.inf:
            raise TrainprobeError(f"tolerance {self.tolerance} is not a relative error; give one such as 1e-4")
        if self.exact and self.tolerance not in (0, DEFAULT_TOLERANCE):
            raise TrainprobeError("an exact comparison tolerates no error; leave out --exact or --tolerance")
        if self.by_token and (self.exact or self.offset is not None):
            option = "--exact" if self.exact else "--offset"
            raise TrainprobeError(f"--by-token pairs passes by their tokens, and takes no {option}; leave that out")
        if self.offset is not None and not (isinstance(self.offset, int) and abs(self.offset) < 2**48):
            raise TrainprobeError(f"offset {self.offset!r} is not a number of steps; give one such as 200")

    def open_pool(self, ranks: int) -> contextlib.AbstractContextManager[Pool]:
        return (self.executor or no_pool)(ranks)

    def give_rows(self, rows: Iterable[Row]) -> None:
        if self.on_row is not None:
            for row in rows:
                self.on_row(row)
