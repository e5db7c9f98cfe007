"""Giving the page a comparison that `compare` has just made, so that it is not made again."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.compare.checks.by_token.result import TokenComparison
from trainprobe.analysis.compare.checks.curves.compare_curves import CurveComparison
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.viewer.answers import accuracy
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def site_with(made: Comparison, paths: list[str], **options: Any) -> Site:
    """`options` are those of `Site` under which it was made. A comparison of recorded runs also goes into the cache."""
    site = Site(paths, known=Data.CURVES if isinstance(made, CurveComparison) else Data.TENSORS, **options)
    if isinstance(made, TokenComparison):
        site.remember("tokens", None, lambda: made)
    elif isinstance(made, CurveComparison):
        site.remember("logged" if site.having(Data.CURVES) else "curves", None, lambda: made)
    else:
        accuracy.compared(site, made)
    return site
