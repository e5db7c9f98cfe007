"""The configuration that `record` stores beside a rank's steps."""

from __future__ import annotations

import sys
from typing import Any

from torch.nn import Module

from trainprobe.collect.pytorch.configuration import MAX_MICRO_STEPS, Configuration, device_of
from trainprobe.hyperparameters.files import command_line_settings
from trainprobe.store.config import IN_RUN
from trainprobe.store.folder import Folder


class RunConfiguration:
    """Takes the job's first forward pass, and goes on for as long as steps are recorded without a gap."""

    def __init__(self) -> None:
        self._collector = Configuration()
        self.draws = self._collector.draws
        self._pass: tuple[int, int] | None = None
        self._models: set[int] = set()
        self._is_written = True

    def end_set_up(self) -> None:
        """From here on, the recorder's own mode passes on the random calls."""
        self._collector.mode.place(False)

    def model_called(self, model: object, call: dict[str, Any], when: tuple[int, int], *, sees_calls: bool) -> None:
        collector, models = self._collector, [model] if isinstance(model, Module) else []
        count = len(collector.config.micro_steps)
        if not self.draws.is_open or count == MAX_MICRO_STEPS:
            return
        if not count:
            self.describe(models, device_of(models, call))
        if when != self._pass:
            collector.add_pass(models, call, weights=not count, sees_draws=sees_calls or not count)
        elif count == 1 and models and id(model) not in self._models:
            collector.add_weights(models[0])
        self._models.add(id(model))
        self._pass, self._is_written = when, False

    def describe(self, models: list[Module], device: str) -> None:
        self._collector.describe_process(
            command_line_settings(sys.argv or [""], self._collector.redactor), models, device
        )

    def optimizer_starting(self, optimizer: Any) -> None:
        if self._collector.is_new(optimizer):
            self._collector.add_optimizer(optimizer)
            self._is_written = False

    def write(self, folder: Folder) -> None:
        if not self._is_written:
            self._is_written = True
            if self._collector.config.variables is None:  # the job calls no module
                self.describe([], "cpu")
            folder.write(IN_RUN, self._collector.config.encode())

    def close(self) -> None:
        self._collector.close()
