"""Which checkpoints may go. One goes only if the settings that it was written under would remove it too."""

from __future__ import annotations

import contextlib
import dataclasses

from trainprobe.errors import TrainprobeError
from trainprobe.store.checkpoint import Checkpoint, Index, checkpoints_in
from trainprobe.train.plan import Plan


class Rotation:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[str, Index] = {}

    def expired(self) -> list[str]:
        own = self._own()
        indices = list(own.values())
        return [
            path
            for place, (path, index) in enumerate(own.items())
            if place < len(own) - 1 and self._is_expired(index, indices[place + 1 :])
        ]

    def _own(self) -> dict[str, Index]:
        """Oldest first. What is damaged, another experiment's or the training's origin is left alone."""
        plan, own = self._plan, {}
        for path in checkpoints_in(plan.config.save_path, plan.config.checkpoint.prefix):
            with contextlib.suppress(TrainprobeError):
                if path not in self._known:
                    self._known[path] = dataclasses.replace(Checkpoint(path).index, tensors={})
                if not plan.start.is_origin(path) and not plan.experiment.changes_since(self._known[path]):
                    own[path] = self._known[path]
        self._known = {path: self._known[path] for path in own}
        return own

    def _is_expired(self, index: Index, newer: list[Index]) -> bool:
        rule = index.retention
        newer = [other for other in newer if other.has_optimizer or not index.has_optimizer]
        if rule is None or not newer:  # format version 1 does not say how many were to be kept
            return False
        if rule.reason == "signal":
            return len(newer) >= max(rule.save_max, self._plan.save_max)
        # A save on a signal, or a shorter interval, must not push it out sooner.
        reasons = {other.step: other.retention.reason for other in newer if other.retention}
        last_steps = [step for step, reason in reasons.items() if reason == "end" and step % rule.interval]
        by_its_rule = newer[-1].step // rule.interval - index.step // rule.interval + len(last_steps)
        scheduled = sum(reason != "signal" for reason in reasons.values())
        return by_its_rule >= rule.save_max and scheduled >= self._plan.save_max
