"""Giving the page a comparison that `compare` has just made, so that it is not made again."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.viewer.answers import accuracy
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def site_with(made: Comparison, paths: list[str], **options: Any) -> Site:
    """`options` are those of `Site` under which it was made. A comparison of recorded runs also goes into the cache."""
    kind = made.compared.get("kind")
    site = Site(paths, known=Data.CURVES if kind == "curves" else Data.TENSORS, **options)
    if kind == "tokens":
        site.remember("tokens", None, lambda: made)
    elif kind == "curves":
        site.remember("logged" if site.having(Data.CURVES) else "curves", None, lambda: made)
    else:
        accuracy.compared(site, made)
    return site
