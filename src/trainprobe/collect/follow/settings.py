"""A follower's settings, which it takes from its leader before the job starts."""

from __future__ import annotations

import os

from trainprobe.collect.settings import FollowOptions, Settings
from trainprobe.common.spans import Spans, covers, format_spans, parse_spans
from trainprobe.errors import TrainprobeError, notify
from trainprobe.store.folder import open_folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.reader import Run, open_run
from trainprobe.store.steps.lead import LEAD, LeadReader


def follow(settings: Settings, options: FollowOptions, steps: Spans | None) -> None:
    """Makes `settings` those of a follower. Without `steps`, it follows all that the leader has."""
    run = open_run(options.run)
    if not run.manifest.get("lead"):
        raise TrainprobeError(f"{run.folder.path} keeps nothing for a follower; record it again with --lead")
    options.run = _absolute(run.folder.path)
    if _absolute(open_folder(settings.run).path) == options.run:
        raise TrainprobeError(f"{run.folder.path} is the leader; record the follower into another folder")
    led = _led_steps(run)
    chosen = led if steps is None else [step for step in led if covers(steps, step)]
    is_missing = steps is not None and any(
        not {first, min(last, led[-1])} <= {*led} or (last < 2**53 and last > led[-1]) for first, last in steps
    )
    if is_missing or chosen != led[: len(chosen)]:
        raise TrainprobeError(
            f"{run.folder.path} has led step {format_spans(led)}; follow those from the first on, or lead other --steps"
        )
    settings.follow, settings.steps = options, parse_spans(chosen, "steps")
    settings.dropout &= run.manifest.get("dropout") is not False
    settings.budget = settings.budget or run.manifest.get("budget")
    settings.check()
    notify(f"following {run.folder.path}: this is no valid training, and it ends after step {chosen[-1]}")


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def _led_steps(run: Run) -> list[int]:
    """An evaluation after the last update is left out: the script may save a checkpoint before it."""
    worker = run.workers[min(run.workers)]
    steps = {
        number: LeadReader(folder).index.has_gradients
        for number, folder in worker.steps.items()
        if folder.child(LEAD).exists() and read_json(folder, schema.MARKER).get("complete")
    }
    if not steps or any(not worker.steps[n].child(LEAD).exists() for n in worker.steps):
        raise TrainprobeError(f"{run.folder.path} lacks the files of a leader's step; copy or record it again")
    return [number for number, trains in steps.items() if trains] or list(steps)
