"""trainprobe.analyze"""

from __future__ import annotations

from trainprobe.api.block import Location, Selection
from trainprobe.profiling.analysis import Analysis, analyze_profile
from trainprobe.spans import parse_spans


def analyze(traces: Location, *, against: Location | None = None, steps: Selection | None = None) -> Analysis:
    """Say where a profile's time goes, and what to fix first.

    The result has `findings`, `device`, `step`, `tables`, `to_json()`, `write_tables(folder)` and
    `write_perfetto(file)`.
    """
    return analyze_profile(traces, against, None if steps is None else parse_spans(steps, "steps"))
