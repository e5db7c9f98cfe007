"""The part of a session that the hooks ask: whether forward passes still have to be noticed."""

from __future__ import annotations

import threading

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.losses import LossWatch
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.backends.pytorch.record.updates import parameters_of
from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.session import BaseSession
from trainprobe.store.run import schema
from trainprobe.store.run.writer import write_json

_TRIALS = 4  # a script that builds graphs in more passes than these without a backward pass only infers


class PassSession(BaseSession[Recorder]):
    def __init__(self, plan: CollectorPlan) -> None:
        super().__init__(plan, parameters_of, internals.unhooked)
        self._trials = 0
        self._calls_models = self._is_loader_worker = False
        self._has_bare_start = False  # a bare weight has begun the recording, and nothing has trained since
        self._has_replayed = False
        self.losses = LossWatch(self.note_loss)

    @property
    def counts_passes(self) -> bool:
        if self._finished or self.thread is None or self._restart_is_due:
            return not self._finished
        return not self._clock.has_optimizer and (self._has_steps_left or self.recorder is not None)

    @property
    def awaits_training(self) -> bool:
        """The chosen steps are used up, and none of them has trained."""
        return not (self._finished or self._clock.is_training) and self._records(0) and self._trials < _TRIALS

    @property
    def is_recording_job(self) -> bool:
        return self._plan.record is not None

    @property
    def looks_for_bare_weights(self) -> bool:
        """Until a model is called. Once it has an optimizer, a script needs no forward pass to end its steps."""
        if self._finished or self._calls_models or self._is_loader_worker or not self.is_recording_job:
            return False
        return self.thread is None or (not self._clock.has_optimizer and self._has_steps_left)

    @property
    def awaits_forward_pass(self) -> bool:
        is_due = self.thread is None or (self._clock.has_gradients and self.thread == threading.get_ident())
        return is_due and self.looks_for_bare_weights

    def bare_weight_used(self) -> None:
        if self.thread is None:
            self._has_bare_start = True
            self.start()
        else:
            self._next_step()

    def note_replay(self) -> None:
        """The script runs a device's graph. A step that lacks the calls inside it would seem to have skipped them."""
        if self.recorder is not None:
            self.recorder.abandon()
            self.recorder, self._is_on_trial = None, False
            self.refresh_hooks()
        if self._folders and not self._has_replayed:
            self._has_replayed = True
            for folder in self._folders.values():
                write_json(folder, schema.REPLAYS, {"first_step": self.step})

    def backward_ended(self) -> None:
        """After the chosen steps no hook sees forward passes, so without an optimizer this ends the step."""
        if not (self._finished or self._clock.has_optimizer or self.counts_passes or self.thread is None):
            self._step_is_over = True
            self.end_step_if_due()
