"""The part of a session that the hooks tell of forward and backward passes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.hooks.gate import Gate
from trainprobe.collect.backends.mindspore.hooks.losses import LossWatch
from trainprobe.collect.backends.mindspore.hooks.scaler_hooks import ScalerHooks
from trainprobe.collect.backends.mindspore.names import Names
from trainprobe.collect.backends.mindspore.optimizers import parameters_of
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.hooks import Run
from trainprobe.collect.session import BaseSession


class PassSession(BaseSession[Recorder]):
    batch_of_graph: Callable[[], AbstractContextManager[None]]

    def __init__(self, plan: CollectorPlan) -> None:
        super().__init__(plan, parameters_of, internals.unhooked)
        self._names = Names()
        self.gate = Gate(self)
        self.losses = LossWatch(self, self.gate)
        self._has_differentiated = False
        self.scalers = ScalerHooks(self, self.gate, self.losses)

    def is_part_of_model(self, cell: Any) -> bool:
        return self.recorder is not None and self._names.path(cell, search=False) is not None

    @property
    def has_gradients(self) -> bool:
        return self._clock.has_gradients

    def gradient_pass_starts(self) -> None:
        """Unlike in PyTorch, a pass is known to be differentiated before it runs, so none is recorded on trial."""
        is_first, self._has_differentiated = not self._has_differentiated, True
        if self._restart_is_due or (is_first and self.step and not self._clock.is_training):
            self.gate.safely(functools.partial(self._restart, keeps_step=False))
        self.losses.read_if_due()

    def in_phase(self, name: str, run: Run) -> Any:
        return self.around([collector.around_phase for collector in self.collectors.values()], name, run)
