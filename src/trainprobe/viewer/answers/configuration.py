"""How two configurations differ, or what one holds."""

from __future__ import annotations

import dataclasses
from typing import Any

from trainprobe.analysis.config.compare_configs import (
    ConfigComparison,
    about_target,
    compare_configs,
    configuration_findings,
)
from trainprobe.analysis.config.loading import load
from trainprobe.analysis.config.rows import Row, shown
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.viewer.answers.accuracy import runs
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_MAX_ROWS = 2000
_NAMES = ("cmp_env_name", "bench_env_name", "package", "cmp_para", "bench_para", "weight_name", "tag", "op")
_VALUES = (("bench_value", "cmp_value"), ("bench version", "cmp version"))


def _compare(site: Site) -> ConfigComparison:
    bench, target = (load(given.path).ranks for given in site.having(Data.CONFIGURATION))
    return compare_configs(bench, target)


def findings(site: Site) -> list[Finding]:
    if len(site.having(Data.CONFIGURATION)) < 2:
        load(site.path_of(Data.CONFIGURATION))  # so that a damaged one is told at once
        return []
    if len(runs(site)) == 2:
        return configuration_findings(*runs(site))
    return [dataclasses.replace(finding, message=about_target(finding.message)) for finding in _compare(site).findings]


def _difference(row: Row) -> dict[str, Any]:
    name = next((row.cells[key] for key in _NAMES if row.cells.get(key)), "")
    values = next(([shown(row.cells.get(key)) for key in keys] for keys in _VALUES if keys[0] in row.cells), None)
    return {
        "level": row.level,
        "name": name,
        "values": values,
        "message": about_target(row.message),
        "why": row.why,
        "ranks": format_spans(row.ranks),
        "site": row.file and f"{row.file}:{row.line or ''}".rstrip(":"),
    }


def configuration(site: Site) -> dict[str, Any]:
    if len(site.having(Data.CONFIGURATION)) == 2:
        items = _compare(site).items.items()
        return {"differences": {name: rows and [*map(_difference, rows[:_MAX_ROWS])] for name, rows in items}}
    ranks = load(site.path_of(Data.CONFIGURATION)).ranks
    config = ranks[min(ranks)]
    held = {
        "hyperparameters": [(setting.name, setting.value) for setting in config.settings],
        "env": (config.variables or {}).items(),
        "pip": ((config.stack or {}) | (config.packages or {})).items(),
    }
    return {"values": {item: [{"name": n, "value": shown(value)} for n, value in own] for item, own in held.items()}}
