"""The configuration differences that `compare` lists beside its verdict."""

from __future__ import annotations

import dataclasses

from trainprobe.analysis.config.compare_configs import compare_configs
from trainprobe.analysis.config.loading import load_run
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Run

# `compare` itself judges weights and batches, call by call.
_ITEMS = ("env", "pip", "hyperparameters", "random")
_LISTED = 50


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
        for finding in compare_configs(*ranks, _ITEMS).findings
        if finding.code not in ("not-collected", "setting-unread")
    ][:_LISTED]
