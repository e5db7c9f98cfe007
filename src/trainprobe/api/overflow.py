"""trainprobe.overflow"""

from __future__ import annotations

import os

from trainprobe.analysis.overflow.tracing import Trace, trace_run


def overflow(run: str | os.PathLike[str]) -> Trace:
    """Name the call that first made a NaN or an infinity in a recorded run.

    The result has `verdict`, `origin`, `findings` and `to_json()`.
    """
    return trace_run(run)
