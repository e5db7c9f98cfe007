"""Leading or following for a whole job: checking the leader, and starting each step's party."""

from __future__ import annotations

import functools

from trainprobe.collect.follow.follower import Follower, Following
from trainprobe.collect.follow.leader import Leader, Leading
from trainprobe.collect.follow.models import Models
from trainprobe.collect.follow.party import Party, Tensors
from trainprobe.collect.follow.saving import SkippedSaves
from trainprobe.collect.module_tree import ModuleTree
from trainprobe.collect.settings import Settings
from trainprobe.common.module_paths import renamed
from trainprobe.errors import TrainprobeError
from trainprobe.store.run.reader import Worker, open_run
from trainprobe.store.steps.lead import LeadReader


class Parties:
    def __init__(self, settings: Settings, tree: ModuleTree, framework: str, rank: int, world_size: int) -> None:
        self._settings, self._models = settings, Models(tree)
        self._leading = Leading(settings.lead.modules if settings.lead else [], is_silent=rank > 0)
        self._last_step: int | None = None  # of the training
        self._leader_trains = False
        self._saves: SkippedSaves | None = None
        if (follow := settings.follow) is not None:
            self._leader = _open_leader(settings, rank, world_size)
            self._leader_trains = LeadReader(self._leader.steps[settings.steps[0][0]]).index.is_training
            rename = functools.partial(renamed, modules=follow.modules, weights=follow.weights)
            self._following = Following(rename, self._leader.describe().get("framework") != framework)

    def is_over(self, step: int, *, is_training: bool) -> bool:
        """Passes before the training count as steps only until it begins."""
        is_counted = is_training or not self._leader_trains
        return self._settings.follow is not None and is_counted and not self._settings.wants_steps_from(step)

    def begin(self, tensors: Tensors, step: int, *, is_training: bool) -> Party:
        if self._leader_trains and not is_training:
            step = self._settings.steps[0][0]
        is_first, self._last_step = self._last_step != step - 1, step
        if self._settings.follow is None:
            return Leader(tensors, self._models, self._leading, is_first=is_first)
        self._saves = self._saves or SkippedSaves(self._models)
        self._saves.refresh()
        return Follower(tensors, self._models, self._following, self._leader.steps[step], is_first=is_first)

    def close(self) -> None:
        if self._saves is not None:
            self._saves.close()


def _open_leader(settings: Settings, rank: int, world_size: int) -> Worker:
    """All of the rank's files are checked now, and not hours later at the step that needs them."""
    assert settings.follow is not None
    run = open_run(settings.follow.run)
    if run.world_size != world_size:
        raise TrainprobeError(
            f"the leader {run.folder.path} had {run.world_size} ranks, and this job has {world_size}; follow with the "
            "same parallel layout, or record both without --lead and --follow"
        )
    worker = run.workers.get(rank)
    steps = [step for first, last in settings.steps for step in range(first, last + 1)]
    if worker is None or not worker.steps.keys() >= set(steps):
        raise TrainprobeError(f"{run.folder.path} lacks steps of rank {rank}; copy that node's folder into the run")
    for step in steps:
        LeadReader(worker.steps[step]).verify()
    return worker
