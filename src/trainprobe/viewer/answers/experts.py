"""The tokens that each expert gets, from a profile."""

from __future__ import annotations

from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.viewer.answers.profiles import analysis
from trainprobe.viewer.site import Site


def has_experts(site: Site) -> bool:
    try:
        return bool(analysis(site).tables["expert_layers"])
    except TrainprobeError:
        return False


def experts(site: Site, side: str = "target") -> dict[str, Any]:
    tables = analysis(site, side).tables
    return {name: tables[name] for name in ("expert_layers", "experts", "expert_ranks")}
