"""The commands that would tell more about a comparison."""

from __future__ import annotations

import shlex

from trainprobe.accuracy.comparison import Comparison
from trainprobe.accuracy.distance import GROSS
from trainprobe.accuracy.origins import Cause


def next_commands(comparison: Comparison, *, wrote_report: bool) -> list[str]:
    origin, runs = comparison._first, comparison._runs
    paths = [run.folder.path.rstrip("/") for run in runs]

    def record_again(suffix: str, *options: str) -> list[str]:
        commands = []
        for run, path in zip(runs, paths, strict=True):
            kept = ["--seed", str(run.manifest["seed"])] if run.manifest.get("seed") is not None else []
            kept += ["--no-dropout"] if run.manifest.get("dropout") is False and "--no-dropout" not in options else []
            command = run.manifest.get("command")
            if not isinstance(command, list):
                return []  # recorded from Python
            words = ["trainprobe", "record", "-o", f"{path}-{suffix}", *options, *kept, "--", *map(str, command)]
            commands.append(shlex.join(words))
        compare = ["trainprobe", "compare", *(f"{path}-{suffix}" for path in paths)]
        return [*commands, shlex.join([*compare, *(["-o", "report"] if suffix == "whole" else [])])]

    if origin is None:
        drew = any(finding.code == Cause.RANDOM.value for finding in comparison.findings)
        return record_again("nodropout", "--no-dropout", "--deterministic") if drew else []
    if origin.cause in (Cause.WEIGHT, Cause.INPUT) and origin.error > GROSS and None in (r.manifest.get("seed") for r in runs):
        return record_again("seeded", "--deterministic")
    if "module" in (run.manifest.get("level") for run in runs):
        return record_again("api", "--steps", f"0-{origin.step}", "--level", "api")
    if "elements" not in origin.evidence and origin.tensors is not None:
        if commands := record_again("whole", "--steps", f"0-{origin.step}", "--tensors", origin.module or "*"):
            return commands
    return [] if wrote_report else [shlex.join(["trainprobe", "compare", *paths, "-o", "report"])]
