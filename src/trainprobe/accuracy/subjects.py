"""What `compare` was given: runs, msprobe's dumps or checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from trainprobe.accuracy.comparison import DEFAULT_TOLERANCE, Comparison, compare_runs
from trainprobe.accuracy.table import Row

Location = str | os.PathLike[str]


def compare_paths(
    bench: Location,
    target: Location | None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    mapping: Any = None,
    executor: Callable[[int], Executor] | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> Comparison:
    """With no `target`, the ranks of one run are checked against each other."""
    options: dict[str, Any] = {} if mapping is None else {"mapping": mapping}
    other: Any = target
    return compare_runs(bench, other, tolerance=tolerance, executor=executor, on_row=on_row, **options)
