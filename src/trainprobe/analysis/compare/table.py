"""What a comparison can give of each call: rows of the per-call table, and marks for a picture of a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

Row = list[Any]
OnRow = Callable[[Row], None] | None
ELEMENT_COLUMNS = ("cosine", "max_abs_error", "max_rel_error", "where")
COLUMNS = (
    "rank", "step", "micro_step", "phase", "kind", "module", "op", "tensor", "status", "error", "inherited",
    "expected", "shape", "bench_dtype", "target_dtype", "bench_norm", "target_norm", "bench_args", "target_args",
    "file", "line", "source", *ELEMENT_COLUMNS,
)  # fmt: skip


@dataclasses.dataclass
class Marks:
    """By the target's call. An error is the largest among the call's results, and NaN if none was compared."""

    partner: Sequence[int]
    errors: Sequence[float]
    expected: Sequence[float]
    bench_origins: Collection[int] = ()
    target_origins: Collection[int] = ()
