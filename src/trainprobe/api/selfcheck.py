"""trainprobe.selfcheck and trainprobe.explain_selfcheck"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainprobe.api.collecting import Location, collecting
from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.analysis.selfcheck.verdict import Selfcheck


def selfcheck_settings(run: Location, steps: int, *, dropout: bool) -> Settings:
    """The first step is recorded too, which checks compiled and recomputed calls."""
    if not isinstance(steps, int) or steps < 1:
        raise TrainprobeError(f"steps {steps!r} is not a number of steps; give 1 or more")
    return Settings(os.fspath(run), [(0, 0)], [(0, sys.maxsize)], "api", dropout=dropout, selfcheck=steps)


@contextlib.contextmanager
def selfcheck(run: Location, *, steps: int = 2, dropout: bool = True, overwrite: bool = False) -> Iterator[None]:
    """Check the training inside the `with` block, as `trainprobe selfcheck -o` would. The block is left early.

    Args:
        run: A new folder or URL to write the run to.
        steps: How many steps to watch before the checks.
        dropout: False turns dropout off, so that compiled code can be checked.
        overwrite: Replace `run` if it exists.
    """
    with collecting("selfcheck", selfcheck_settings(run, steps, dropout=dropout), overwrite=overwrite):
        yield


def explain_selfcheck(run: Location) -> Selfcheck:
    """Tell what a self-check found.

    Args:
        run: The folder or URL of a run from `trainprobe selfcheck`.

    Returns:
        A result with `verdict` ("match", "diverged" or "inconclusive"), `origin`, `findings`, `checks` and `to_json()`.
    """
    from trainprobe.analysis.selfcheck.verdict import judge_run

    return judge_run(run)
