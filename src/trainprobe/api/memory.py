"""trainprobe.memory and trainprobe.explain_memory"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainprobe.api.block import Location, Selection, collecting
from trainprobe.collect.settings import MemoryOptions, Settings
from trainprobe.common.spans import parse_spans

if TYPE_CHECKING:
    from trainprobe.analysis.memory.analysis import MemoryReport


def memory_settings(run: Location, steps: Selection, ranks: Selection | None, *, host: bool) -> Settings:
    chosen = None if ranks is None else parse_spans(ranks, "ranks")
    return Settings(os.fspath(run), [], chosen, memory=MemoryOptions(parse_spans(steps, "steps"), host))


@contextlib.contextmanager
def memory(
    run: Location,
    *,
    steps: Selection = "0-9",
    ranks: Selection | None = None,
    host: bool = False,
    overwrite: bool = False,
) -> Iterator[None]:
    """Track the memory of the training inside the `with` block, as `trainprobe memory -o` would."""
    with collecting("memory", memory_settings(run, steps, ranks, host=host), overwrite=overwrite):
        yield


def explain_memory(
    path: Location,
    *,
    rank: int | None = None,
    step: int | None = None,
    against: Location | None = None,
    against_step: int | None = None,
) -> MemoryReport:
    """Explain a tracked run, a memory snapshot or Ascend's memory tables.

    The result has `findings`, `peak`, `against`, `tables`, `to_json()` and `write_tables(folder)`.
    """
    from trainprobe.analysis.memory.analysis import explain

    return explain(path, rank, step, against, against_step)
