"""trainprobe.analyze"""

from __future__ import annotations

from collections.abc import Sequence

from trainprobe.analysis.profile.analysis import Analysis, analyze_profile
from trainprobe.api.block import Location, Selection
from trainprobe.common.spans import parse_spans


def analyze(
    traces: Location,
    *,
    against: Location | None = None,
    steps: Selection | None = None,
    communication: str | Sequence[str] = (),
) -> Analysis:
    """Say where a profile's time goes, and what to fix first.

    `communication` holds parts of the names of your own kernels that communicate.

    The result has `findings`, `device`, `step`, `tables`, `to_json()`, `write_tables(folder)` and
    `write_perfetto(file)`.
    """
    chosen = None if steps is None else parse_spans(steps, "steps")
    names = [communication] if isinstance(communication, str) else list(communication)
    return analyze_profile(traces, against, chosen, communication=names)
