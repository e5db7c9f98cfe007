"""Comparing two configurations, item by item and rank by rank: for `config_check`, and beside `compare`'s verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from trainprobe.analysis.config.items import packages, randomness, settings, tensors, variables
from trainprobe.analysis.config.loading import load_run
from trainprobe.analysis.config.rows import LEVELS, Row, worst
from trainprobe.common.module_paths import owner_of
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding, Severity, strict_json, worst_first
from trainprobe.store.config import Config
from trainprobe.store.run.reader import Run

NOT_COLLECTED = "not collected"

Ranks = dict[int, Config]
# `compare` itself judges weights and batches, call by call.
_ITEMS_BESIDE_RUNS = ("env", "pip", "hyperparameters", "random")
_LISTED = 50


class Check(NamedTuple):
    columns: tuple[str, ...]
    is_collected: Callable[[Config], bool]
    compare: Callable[[Config, Config], list[Row]]


def _in_a_step(*fields: str) -> Callable[[Config], bool]:
    return lambda config: any(getattr(step, field) is not None for step in config.micro_steps for field in fields)


CHECKS = {
    "env": Check(variables.COLUMNS, lambda config: config.variables is not None, variables.compare_variables),
    "pip": Check(packages.COLUMNS, lambda config: config.packages is not None, packages.compare_packages),
    "dataset": Check(tensors.BATCH_COLUMNS, _in_a_step("batch"), tensors.compare_batches),
    "weights": Check(tensors.WEIGHT_COLUMNS, _in_a_step("weights"), tensors.compare_weights),
    "hyperparameters": Check(settings.COLUMNS, lambda config: bool(config.settings), settings.compare_settings),
    "random": Check(randomness.COLUMNS, _in_a_step("draws", "generators"), randomness.compare_randomness),
}


@dataclasses.dataclass
class ConfigComparison:
    items: dict[str, list[Row] | None]  # None where neither side has the item
    compared: dict[str, Any]

    @property
    def summary(self) -> dict[str, str]:
        return {
            name: NOT_COLLECTED if rows is None else worst(row.level for row in rows)
            for name, rows in self.items.items()
        }

    @property
    def findings(self) -> list[Finding]:
        return worst_first(
            finding_of(row, name) for name, rows in self.items.items() for row in rows or () if row.level != "pass"
        )

    @property
    def verdict(self) -> str:
        """`pass` only if all that was named was read, and nothing is left in doubt."""
        rows = [row for found in self.items.values() for row in found or ()]
        level = worst(row.level for row in rows)
        return "inconclusive" if level != "error" and any(row.code == settings.UNREAD for row in rows) else level

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {
            "verdict": self.verdict,
            "summary": self.summary,
            "findings": findings,
            "compared": strict_json(self.compared),
        }


def finding_of(row: Row, item: str) -> Finding:
    severity: Severity = "info" if row.level == "pass" else row.level
    weight = row.cells.get("weight_name")
    return Finding(
        severity,
        row.code,
        row.message,
        row.why,
        rank=row.ranks[0] if row.ranks else None,
        step=row.step,
        module=weight and owner_of(weight),
        op=row.cells.get("op"),
        file=row.file,
        line=row.line,
        evidence={"item": item, "ranks": row.ranks, **row.cells},
    )


def compare_configs(bench: Ranks, cmp: Ranks, names: Collection[str] = tuple(CHECKS)) -> ConfigComparison:
    """Compare the configurations `bench` and `cmp`, each given by rank. `names` chooses among the `CHECKS`."""
    items = {name: _compare_item(name, bench, cmp) for name in CHECKS if name in names}
    _discount_trained_weights(items)
    shared = sorted(bench.keys() & cmp.keys())
    counts = [min(len(bench[rank].micro_steps), len(cmp[rank].micro_steps)) for rank in shared]
    return ConfigComparison(items, {"ranks": shared, "micro_steps": max(counts, default=0)})


def _compare_item(name: str, bench: Ranks, cmp: Ranks) -> list[Row] | None:
    check = CHECKS[name]
    ours, theirs = ({rank for rank, config in side.items() if check.is_collected(config)} for side in (bench, cmp))
    if not (ours or theirs):
        return None
    advice = "Collect both in the same way, with every rank."
    if not (ours and theirs):
        message = f"only {'bench' if ours else 'cmp'} has {name}, so it was not compared"
        may_be_unread = name == "hyperparameters" and bench and cmp  # a run may have no configuration at all
        unread = settings.unread_rows(bench[min(bench)], cmp[min(cmp)]) if may_be_unread else []
        return [*unread, Row("warning", "not-collected", message, advice)]
    distinct: dict[object, Row] = {}
    for rank in sorted(ours & theirs):
        for row in check.compare(bench[rank], cmp[rank]):
            if not row.ranks:  # the ranks of one job mostly say the same
                distinct.setdefault((row.message, row.level), row).ranks.append(rank)
            else:
                distinct[id(row)] = row
    rows = list(distinct.values())
    if name in ("dataset", "weights", "random") or not ours & theirs:
        for side, alone in (("bench", ours - theirs), ("cmp", theirs - ours)):
            if alone:
                message = f"only {side} has rank {format_spans(alone)}, which was not compared"
                rows.append(Row("warning", "not-collected", message, advice))
        expected = set(range(min(max(config.world_size for config in [*bench.values(), *cmp.values()]), 1 << 20)))
        if missing := expected - ours - theirs:
            rows.append(Row("warning", "not-collected", f"neither side has rank {format_spans(missing)}", advice))
    return sorted(rows, key=lambda row: (LEVELS.index(row.level), row.step or 0))


def _discount_trained_weights(items: dict[str, list[Row] | None]) -> None:
    """After the first micro-step, weights are a result of training. Any other difference reaches them."""
    rows = [(name, row) for name, found in items.items() for row in found or ()]
    is_explained = any(
        row.level == "error" or (row.level == "warning" and name in ("dataset", "weights", "random"))
        for name, row in rows
        if not (name == "weights" and row.step)
    )
    for row in (row for name, row in rows if name == "weights" and row.step and row.level != "pass"):
        if is_explained:
            row.level, row.why = "pass", "It follows from a difference that is reported elsewhere."
        else:
            row.level = "warning"
            row.why = (
                "The weights started the same and diverged in training; `trainprobe record` and `compare` show where."
            )
    if items.get("weights"):
        items["weights"] = sorted(items["weights"] or (), key=lambda row: (LEVELS.index(row.level), row.step or 0))


def about_target(message: str) -> str:
    """`config_check` calls it cmp, as msprobe does."""
    return message.replace(" in cmp", " in target").replace("only cmp", "only target")


def configuration_findings(bench: Run, target: Run) -> list[Finding]:
    """Worst first, but all as information: the calls decide the verdict, and healthy ports differ in settings."""
    ranks = load_run(bench).ranks, load_run(target).ranks
    return [
        dataclasses.replace(
            finding,
            severity="info",
            evidence={**finding.evidence, "level": finding.severity},
            message=about_target(finding.message),
        )
        for finding in compare_configs(*ranks, _ITEMS_BESIDE_RUNS).findings
        if finding.code not in ("not-collected", "setting-unread")
    ][:_LISTED]
