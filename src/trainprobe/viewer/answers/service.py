"""An inference service's requests and batches."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.profile.service.analysis import read_service
from trainprobe.analysis.profile.service.model import Service
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.viewer.answers.profiles import analysis
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_MOMENTS = ("name", "arrived", "prefill_start", "first_token", "finished", "input_tokens", "output_tokens")


def _read(site: Site, side: str = "target") -> Service | None:
    path = site.path_of(Data.SERVICE if site.having(Data.SERVICE) else Data.PROFILE, side)
    return site.remember("service", path, lambda: read_service(path))


def may_be_served(site: Site) -> bool:
    """A profile with a backward pass is one of training, and is not searched."""
    try:
        is_inference = all(row["phase"] != "backward" for row in analysis(site).tables["phases"])
        return is_inference and _read(site) is not None
    except TrainprobeError:
        return False


def findings(site: Site) -> list[Finding]:
    found = _read(site) if site.having(Data.SERVICE) or may_be_served(site) else None
    return found.findings if found else []


def service(site: Site, side: str = "target") -> dict[str, Any] | None:
    if (found := _read(site, side)) is None:
        return None
    return {
        "source": found.source,
        "requests": {name: [getattr(request, name) for request in found.requests] for name in _MOMENTS},
        "batches": {name: [getattr(own, name) for own in found.batches] for name in ("start", "end", "kind", "size")},
        "latencies": found.latencies,
    }
