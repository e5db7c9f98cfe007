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
    """Track the memory of the training inside the `with` block, as `trainprobe memory -o` would.

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps whose every allocation is kept. The step with the highest peak and the last step always are.
        ranks: The ranks to track. The default is all, or only rank 0 in a job of over 64 ranks.
        host: Track CPU tensors, and not the accelerator's.
        overwrite: Replace `run` if it exists.
    """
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

    Args:
        path: The run, the snapshot, or the folder of the tables.
        rank: The rank to explain. The default is the one that ran out of memory, or else has the highest peak.
        step: The step to explain, with the same default.
        against: Another run or file. The result then explains the difference between the two peaks.
        against_step: The step whose peak to compare with, in `against` or else in `path`.

    The result has `findings`, `peak`, `against`, `tables`, `to_json()` and `write_tables(folder)`.
    """
    from trainprobe.analysis.memory.analysis import explain

    return explain(path, rank, step, against, against_step)
