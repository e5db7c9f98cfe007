"""Writing checkpoints from all ranks at once, so that each is whole or absent."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from trainprobe.errors import TrainprobeError
from trainprobe.store.checkpoint import (
    Checkpoint,
    Index,
    Region,
    Retention,
    Values,
    checkpoints_in,
    publish,
    write_pieces,
)
from trainprobe.train.data.batches import Position
from trainprobe.train.locks import locked
from trainprobe.train.plan import Plan

Pieces = dict[str, tuple[Region, Values]]
_Result = TypeVar("_Result")
_NETWORK_DISK_SECONDS = 60  # NFS can hide a new file for this long


class Rotation:
    """Which checkpoints may be removed: only those that the settings they were written under would remove too."""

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


class Saver:
    """All ranks call every method. `gather` gives each rank the values of all."""

    def __init__(self, plan: Plan, gather: Callable[[Any], list[Any]]) -> None:
        self._plan, self._gather, self._options = plan, gather, plan.config.checkpoint
        self._folder = plan.config.save_path
        self._rotation, self._lock = Rotation(plan), contextlib.ExitStack()

    def __enter__(self) -> Saver:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            if self._options.enable_save:
                self._check_folder()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def is_due(self, step: int) -> bool:
        is_last = step == self._plan.config.training.steps
        return self._options.enable_save and (is_last or step % self._options.save_interleaved_steps == 0)

    def save(self, step: int, position: Position, weights: Pieces, optimizer: Pieces) -> str:
        plan, name = self._plan, f"{self._options.prefix}-{step:08}"
        partial, final = self._partial(name), os.path.join(self._folder, name)
        is_last = step == plan.config.training.steps
        index = Index(
            step,
            position.epoch,
            position.sample,
            plan.experiment.model,
            plan.experiment.data,
            plan.start.load_path,
            not self._options.no_save_optim,
            plan.experiment.settings,
            Retention(
                "end" if is_last else "interval" if self.is_due(step) else "signal",
                self._options.save_interleaved_steps,
                plan.save_max,
            ),
        )
        written = self._together(
            lambda: (
                write_pieces(partial, f"weights-{plan.rank:05}.safetensors", weights)
                | write_pieces(partial, f"optimizer-{plan.rank:05}.safetensors", optimizer)
            )
        )

        def finish() -> None:
            _wait_for([os.path.join(partial, file) for file in {p.file for pieces in written for p in pieces.values()}])
            publish(partial, final, index, written)
            self._remove_old()

        self._together(finish if plan.rank == 0 else lambda: None)
        return final

    def _partial(self, name: str) -> str:
        return os.path.join(self._folder, f".{name}.partial")

    def _check_folder(self) -> None:
        """A folder that cannot be written, or that a node does not share, should not show only hours later."""

        def prepare() -> str:
            os.makedirs(self._folder, exist_ok=True)
            try:
                self._lock.enter_context(
                    locked(os.path.join(self._folder, f".{self._options.prefix}.lock"), waits=False)
                )
            except BlockingIOError:
                return ""
            ours = re.compile(rf"\.{re.escape(self._options.prefix)}-[0-9a-f]+\.partial")
            for leftover in filter(ours.fullmatch, os.listdir(self._folder)):
                shutil.rmtree(os.path.join(self._folder, leftover))
            os.makedirs(self._partial(name := f"{self._options.prefix}-{uuid.uuid4().hex}"))
            return name

        if not (name := self._together(prepare if self._plan.rank == 0 else str)[0]):
            raise TrainprobeError(
                f"another job is training in {self._folder}; end it, or choose another `--output_dir`"
            )
        probe = self._partial(name)
        self._together(lambda: _wait_for([probe]))
        if self._plan.rank == 0:
            os.rmdir(probe)

    def _remove_old(self) -> None:
        for path in self._rotation.expired():
            os.rename(path, hidden := self._partial(os.path.basename(path)))  # never half of a checkpoint
            shutil.rmtree(hidden, ignore_errors=True)

    def _together(self, work: Callable[[], _Result]) -> list[_Result]:
        """One rank's failure is every rank's, so none waits for another."""
        result, problem = None, None
        try:
            result = work()
        except OSError as error:
            problem = error.strerror or str(error)
        outcomes = self._gather((result, problem))
        for rank, (_, problem) in enumerate(outcomes):
            if problem:
                remedy = "free some disk space, or choose a `save_path` that all nodes share and can write"
                raise TrainprobeError(f"rank {rank} cannot save in {self._folder}: {problem}; {remedy}")
        return [result for result, _ in outcomes]


def _wait_for(paths: list[str]) -> None:
    deadline = time.monotonic() + _NETWORK_DISK_SECONDS
    while not all(map(os.path.exists, paths)):
        if time.monotonic() > deadline:
            raise OSError(0, "it does not see what another rank wrote there")
        time.sleep(0.2)
