"""Every finding, worst first, each with the view that shows it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.findings import SEVERITIES, Finding, worst_first
from trainprobe.version import __version__
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

# Among equally severe findings, the cause comes before what it may have caused.
_SEARCHES: tuple[tuple[str, str, tuple[Data, ...], str], ...] = (
    ("diagnose", "failure", (Data.LOGS,), "failure.findings"),
    ("compare", "graph", (Data.RECORDING, Data.TENSORS), "accuracy.differences"),
    ("by-token", "tokens", (Data.TOKENS,), "tokens.findings"),
    ("selfcheck", "checks", (Data.CHECKS,), "checks.findings"),
    ("overflow", "graph", (Data.RECORDING,), "accuracy.overflows"),
    ("precheck", "graph", (Data.RECORDING,), "accuracy.wrong_operators"),
    ("memory", "memory", (Data.MEMORY,), "memory.findings"),
    ("curves", "health", (Data.METRICS,), "health.curve_differences"),
    ("curves", "health", (Data.CURVES,), "logged.differences"),
    ("monitor", "health", (Data.METRICS,), "health.findings"),
    ("service", "service", (Data.SERVICE, Data.PROFILE), "profiles.service_findings"),
    ("analyze", "timeline", (Data.PROFILE,), "profiles.findings"),
    ("config_check", "configuration", (Data.CONFIGURATION,), "configuration.findings"),
)
_BETWEEN_RANKS = (
    *("straggler", "uneven-ranks", "absent-straggler", "slow-link", "pipeline-bubble", "slow-stage"),
    *("missing-rank", "no-communication"),
)
_VIEW_OF_CODE = {
    **dict.fromkeys(_BETWEEN_RANKS, "cluster"),
    **dict.fromkeys(("slower", "faster", "same-speed"), "operators"),
    "expert-imbalance": "experts",
}
_MAX_FINDINGS = 2000


def _ask(site: Site, function: str, *kinds: Data) -> Any:
    """None if the paths hold none of these `kinds`. The analyses that they do not need would be slow to import."""
    if not any(map(site.having, kinds)):
        return None
    module, name = function.split(".")
    return getattr(importlib.import_module(f"trainprobe.viewer.answers.{module}"), name)(site)


def overview(site: Site) -> dict[str, Any]:
    found: dict[str, Any] = site.ask("analysed")
    return found | findings(site)


def findings(site: Site) -> dict[str, Any]:
    """A rank that has stopped comes first. That is told by the clock, and so is never cached."""
    known = site.ask("analysed")
    state = None if known["failure"] else _ask(site, "live.state", Data.METRICS)
    now = _ask(site, "live.live", Data.METRICS)["findings"] if state in ("running", "failed") else []
    if any(own["code"] == "job-failed" and own["severity"] == "error" for own in known["findings"]):
        # The monitor says all the rest, but not where a rank had stalled.
        now = [own for own in now if own["code"] == "stalled-rank" and own["file"]]
    listed = [*(own | {"source": "watch", "view": "cluster"} for own in now), *known["findings"]]
    listed.sort(key=lambda own: (SEVERITIES.index(own["severity"]), own["source"] != "diagnose"))
    return {"findings": listed, "is_running": state == "running"}


def analysed(site: Site) -> dict[str, Any]:
    """All that the files alone decide."""
    found, failures, names = [], {}, _names(site)
    homes: dict[int, dict[str, Any]] = {}
    for source, view, kinds, search in _SEARCHES:
        if not (holders := [n for n, given in enumerate(site.inputs) if given.data.intersection(kinds)]):
            continue
        try:
            own = _ask(site, search, *kinds)
        except TrainprobeError as error:
            failures[source] = str(error)
            cause, _, remedy = str(error).rpartition("; ")
            own = [Finding("warning", "unreadable", cause or remedy, cause and f"{remedy[:1].upper()}{remedy[1:]}.")]
        found += own
        # Findings are about the last path, unless they say otherwise.
        run = names[0] if holders[-1] < len(names) - 1 and source != "curves" else None
        homes |= {id(f): {"source": source, "view": _VIEW_OF_CODE.get(f.code, view), "run": run} for f in own}
    holders_of = dict(_holders(site, failures))
    listed = [finding.to_json() | homes[id(finding)] for finding in worst_first(found)[:_MAX_FINDINGS]]
    for number, finding in enumerate(listed):
        finding |= {"number": number, "view": finding["view"] if holders_of[finding["view"]] else None}
    held = {data for given in site.inputs for data in given.data} - {Data.CONFIGURATION, Data.TOKENS, Data.CHECKS}
    return {
        "version": __version__,
        "runs": [{"name": name, "path": path} for name, path in zip(names, site.paths, strict=True)],
        "views": {view: len(own) for view, own in holders_of.items()},
        "holders": {view: [names[number] for number in own] for view, own in holders_of.items()},
        "findings": listed,
        "comparison": None if failures.keys() & {"compare", "curves", "by-token", "selfcheck"} else _verdict(site),
        "recorded": _ask(site, "accuracy.recorded", Data.RECORDING) or {},
        # Where that leaves nothing to show, the command ends with it.
        "failure": next(iter(failures.values()), None) if len(held) <= 1 else None,
        "has_metrics": bool(site.having(Data.METRICS)),
        "has_profile": bool(site.having(Data.PROFILE)),
    }


def _verdict(site: Site) -> dict[str, Any] | None:
    """That of the command which takes these paths: `compare`, or else `selfcheck`."""
    is_pair = len(site.having(Data.RECORDING) or site.having(Data.TENSORS)) == 2
    of_calls = _ask(site, "accuracy.compared", Data.RECORDING, Data.TENSORS)
    candidates: tuple[tuple[str, str, Any], ...] = (
        ("runs", "health", _ask(site, "logged.compared", Data.CURVES) or _ask(site, "health.compared", Data.METRICS)),
        ("runs", "graph", is_pair and of_calls),
        ("checks", "checks", not site.by_token and _ask(site, "checks.judged", Data.CHECKS)),
        ("tokens", "tokens", _ask(site, "tokens.compared", Data.TOKENS)),
        ("ranks", "graph", not site.having(Data.METRICS) and of_calls),
    )
    for subject, view, found in candidates:
        if found:
            floors, is_followed = getattr(found, "floors", {}), getattr(found, "is_followed", False)
            return {"verdict": found.verdict, "of": subject, "view": view, "floors": floors, "followed": is_followed}
    return None


def _holders(site: Site, failures: dict[str, str]) -> Iterator[tuple[str, list[int]]]:
    """For each view, the numbers of the paths that have data for it."""
    having = {data: [n for n, given in enumerate(site.inputs) if data in given.data] for data in Data}
    logged = _ask(site, "logged.holders", Data.CURVES) or ()
    by_token = "by-token" not in failures and _ask(site, "tokens.compared", Data.TOKENS)
    is_served = not having[Data.SERVICE] and bool(_ask(site, "profiles.may_be_served", Data.PROFILE))
    yield "graph", having[Data.RECORDING][-1 if site.by_token else 0 :]
    yield "tokens", having[Data.TOKENS][-1:] if by_token and by_token.tokens else []
    yield "checks", having[Data.CHECKS]
    yield "timeline", having[Data.PROFILE]
    yield "operators", having[Data.PROFILE]
    yield "experts", having[Data.PROFILE] * bool(_ask(site, "experts.has_experts", Data.PROFILE))
    yield "health", [n for n, given in enumerate(site.inputs) if given.path in logged] or having[Data.METRICS]
    yield "cluster", having[Data.PROFILE] or having[Data.METRICS]
    yield "service", having[Data.SERVICE] or having[Data.PROFILE] * is_served
    yield "memory", having[Data.MEMORY]
    yield "configuration", having[Data.CONFIGURATION]
    yield "failure", having[Data.LOGS]


def _names(site: Site) -> list[str]:
    """As many of their last parts as tell them apart."""
    parts = [(path if "://" in path else os.path.abspath(path)).rstrip("/").split("/") for path in site.paths]
    for length in (1, 2, 3):
        if len({*(names := ["/".join(own[-length:]) for own in parts])}) == len(parts):
            return names
    return site.paths
