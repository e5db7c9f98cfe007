"""trainprobe.profile, and the ranges and marks of the script's own"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from trainprobe.api.block import Location, Selection, collecting
from trainprobe.collect.profile import profiler
from trainprobe.collect.settings import ProfileOptions, Settings
from trainprobe.common.spans import parse_spans
from trainprobe.store.run.profile import MARK, SPAN


@contextlib.contextmanager
def profile(
    run: Location,
    *,
    steps: Selection = "5-9",
    ranks: Selection | None = None,
    shapes: bool = True,
    stacks: bool = False,
    memory: bool = False,
    level: int | None = None,
    aic_metrics: str | None = None,
    options: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Profile the training inside the `with` block, as `trainprobe profile` would.

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps to profile, counted from the start of the block.
        ranks: The ranks to profile. The default is all, or only rank 0 in a job of over 64 ranks.
        shapes: Record the operators' input shapes.
        stacks: Also trace every Python call, which slows the host down.
        memory: Also trace memory allocations.
        level: The level of Ascend's profiler: 0, 1 or 2. The default is 1.
        aic_metrics: Ascend's AI Core metrics. The default is "PipeUtilization".
        options: Further arguments, which are passed to the vendor's profiler unchanged.
        overwrite: Replace `run` if it exists.
    """
    settings = Settings(
        os.fspath(run),
        parse_spans(steps, "steps"),
        None if ranks is None else parse_spans(ranks, "ranks"),
        profile=ProfileOptions(shapes, stacks, memory, level, aic_metrics, dict(options or {})),
    )
    with collecting("profile", settings, overwrite=overwrite):
        yield


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Show a `with` block or a function in the profile, as a range called `name`. Only profiled steps are affected."""
    end = profiler.user_range(f"{SPAN}{name}")
    try:
        yield
    finally:
        end()


def mark(name: str) -> None:
    """Show this moment in the profile under `name`. Does nothing in steps that are not profiled."""
    profiler.user_range(f"{MARK}{name}")()
