"""The collectors of one job. Commands nest, as in `monitor -o A -- trainprobe profile -o B train.py`."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from trainprobe.collect.settings import Settings
from trainprobe.common.variables import ENVIRONMENT_VARIABLE
from trainprobe.errors import TrainprobeError


class Registration(NamedTuple):
    activity: str  # for messages
    collector: str  # a `Collector`, as module:name


_BACK_END = "trainprobe.collect.backends.{framework}"
# By the kind of their settings. Each one's events run around those of the ones above it.
COLLECTORS = {
    "profile": Registration("profiling", f"{_BACK_END}.profiler:Profiler"),
    "record": Registration("recording", f"{_BACK_END}.record.hooks:RecordingHooks"),
    "selfcheck": Registration("self-checking", f"{_BACK_END}.selfcheck.collector:Selfcheck"),
    "memory": Registration("memory tracking", f"{_BACK_END}.memory.tracker:Tracker"),
    "monitor": Registration("monitoring", f"{_BACK_END}.monitor.monitor:Monitor"),
}


_FOLLOWING = f"{_BACK_END}.follow.hooks:FollowingHooks"


def collector_of(settings: Settings, framework: str) -> str:
    return (_FOLLOWING if settings.is_paired else COLLECTORS[settings.kind].collector).format(framework=framework)


class CollectorPlan:
    """Each writes a run of its own. None may measure another, so they take turns, but for the monitor."""

    def __init__(self, parts: Iterable[Settings]) -> None:
        self.parts = list(parts)
        by_kind = {part.kind: part for part in self.parts}
        self.record, self.monitor = by_kind.get("record"), by_kind.get("monitor")
        self.profile, self.memory = by_kind.get("profile"), by_kind.get("memory")
        self.first = self.record or self.monitor or self.parts[0]  # whose options a recorded step has

    @classmethod
    def from_text(cls, text: str) -> CollectorPlan:
        return cls(map(Settings.from_fields, json.loads(text)))

    @classmethod
    def joined_by(cls, settings: Settings) -> CollectorPlan:
        """Those of the commands around this one, and one more."""
        text = os.environ.get(ENVIRONMENT_VARIABLE)
        outer = cls.from_text(text).parts if text else []
        if any(part.kind == settings.kind for part in outer):
            raise TrainprobeError(f"this command runs inside another `{settings.kind}` already; remove one of them")
        joined = cls([*outer, settings])
        joined._check_turns()
        return joined

    def _check_turns(self) -> None:
        recorded, profiled = (part.steps if part else [] for part in (self.record, self.profile))
        if any(first <= end and start <= last for first, last in recorded for start, end in profiled):
            raise TrainprobeError(
                "a profile of a recorded step would time the recorder; choose different --steps for the two"
            )
        if self.memory and self.first_tracked_step > sys.maxsize:
            raise TrainprobeError(
                "memory is tracked after the recorded and profiled steps; give their --steps a last step"
            )

    @property
    def first_tracked_step(self) -> int:
        """The tracker would count a recorder's tensors, and on the host it needs PyTorch's one profiler."""
        recorded, profiled = (part.steps if part else [] for part in (self.record, self.profile))
        # A profiler stops only once the step after its last has begun.
        return max([0, *(last + 1 for _, last in recorded), *(last + 2 for _, last in profiled)])

    def to_text(self) -> str:
        return json.dumps([dataclasses.asdict(part) for part in self.parts])
