"""How to compare: what every check is given beside its two inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.table import OnRow, Row
from trainprobe.analysis.compare.thresholds import DEFAULT_TOLERANCE
from trainprobe.common.pools import OpenPool, Pool, no_pool
from trainprobe.errors import TrainprobeError


@dataclasses.dataclass(frozen=True)
class Options:
    tolerance: float = DEFAULT_TOLERANCE  # a relative error up to this is never a fault
    mapping: Mapping | None = None  # pairs of names that the user has stated; the rest is inferred
    executor: OpenPool | None = None  # opens the pool that reads the ranks; with None, this process reads them
    on_row: OnRow = None  # is given each row of the table that `engine.table_of` describes
    keeps_marks: bool = False  # whether to fill the result's `marks`

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < math.inf:
            raise TrainprobeError(f"tolerance {self.tolerance} is not a relative error; give one such as 1e-4")

    def open_pool(self, ranks: int) -> contextlib.AbstractContextManager[Pool]:
        return (self.executor or no_pool)(ranks)

    def give_rows(self, rows: Iterable[Row]) -> None:
        if self.on_row is not None:
            for row in rows:
                self.on_row(row)
