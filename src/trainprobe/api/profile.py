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

    Steps count from the start of the block. `options` go to the vendor's profiler as they are.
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
    """A named range in the profile, around a `with` block or a function. Does nothing in other steps."""
    end = profiler.user_range(f"{SPAN}{name}")
    try:
        yield
    finally:
        end()


def mark(name: str) -> None:
    """A named moment in the profile. Does nothing in steps that are not profiled."""
    profiler.user_range(f"{MARK}{name}")()
