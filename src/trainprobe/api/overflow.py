"""trainprobe.overflow"""

from __future__ import annotations

import os

from trainprobe.analysis.overflow.tracing import Trace, trace_run


def overflow(run: str | os.PathLike[str]) -> Trace:
    """Name the call that first made a NaN or an infinity in a recorded run.

    Args:
        run: The folder or URL of a run from `trainprobe record` or `trainprobe monitor`.

    Returns:
        A result with `verdict` ("finite", "non-finite" or "inconclusive"), `origin`, `findings` and `to_json()`.
    """
    return trace_run(run)
