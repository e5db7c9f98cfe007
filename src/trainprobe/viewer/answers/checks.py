"""The checks of `selfcheck`."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.selfcheck.verdict import Selfcheck, judge_run
from trainprobe.findings import Finding
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def judged(site: Site, side: str = "target") -> Selfcheck:
    path = site.path_of(Data.CHECKS, side)
    return site.remember("selfcheck", path, lambda: judge_run(path))


def findings(site: Site) -> list[Finding]:
    return judged(site).findings


def checks(site: Site, side: str = "target") -> dict[str, Any]:
    return judged(site, side).to_json()
