"""Counting steps and micro-steps, for any framework."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class StepClock:
    """A step ends when its optimizers have stepped. Without an optimizer, each forward pass is one until the first
    backward pass, and from then on a step ends at the first forward pass after a backward pass.

    The methods that return a bool say whether the step is over; the caller then calls `advance`.
    """

    def __init__(self, parameters_of: Callable[[Any], set[int]]) -> None:
        self.step = 0
        self.micro_step = 0
        self.has_optimizer = False
        self.saw_optimizer = False  # as `has_optimizer`, which a caller that counts the steps itself also sets
        self.backward_passes = 0  # since step 0
        self.has_gradients = False  # in this step
        self._parameters_of = parameters_of
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._models_called: set[int] = set()

    @property
    def optimizers(self) -> list[Any]:
        return [*self._awaited, *self._stepped]

    @property
    def is_training(self) -> bool:
        return self.has_optimizer or self.backward_passes > 0

    @property
    def has_passes(self) -> bool:
        return bool(self.step or self._models_called)

    @property
    def steps_done(self) -> int:
        """At the job's end. Without an optimizer, nothing has ended the last step."""
        is_whole = self.has_gradients if self.backward_passes else bool(self._models_called)
        return self.step + (is_whole and not self.has_optimizer)

    def backward_called(self) -> None:
        self.backward_passes += 1
        self.has_gradients = True

    def restart(self, *, keeps_passes: bool) -> None:
        """What has run so far came before the training. With `keeps_passes`, the step in progress is its first."""
        self.step = 0
        if not keeps_passes:
            self.micro_step, self.backward_passes, self.has_gradients = 0, 0, False
            self._models_called.clear()

    def optimizer_created(self, optimizer: Any) -> None:
        self.has_optimizer = self.saw_optimizer = True
        self._awaited.add(optimizer)

    def model_called(self, model: int) -> bool:
        """A second pass through one model is the next micro-step, or the next step."""
        repeated = model in self._models_called
        if repeated and not self.has_optimizer and (self.has_gradients or not self.backward_passes):
            return True
        if repeated:
            self.micro_step += 1
            self._models_called.clear()
        self._models_called.add(model)
        return False

    def has_stepped(self, optimizer: Any) -> bool:
        return optimizer in self._stepped

    def optimizer_stepped(self, optimizer: Any) -> bool:
        self.has_optimizer = self.saw_optimizer = True
        self._stepped.add(optimizer)
        if len(self._awaited) == 1 and optimizer in self._awaited:  # the usual case, and cheap to tell
            return True
        others = [other for other in self._awaited if other not in self._stepped]
        if not others:
            return True
        # One that holds the same parameters was replaced, or wraps this one.
        updated = set().union(*map(self._parameters_of, self._stepped))
        return all(self._parameters_of(other) & updated for other in others)

    def advance(self) -> None:
        self.step += 1
        self.micro_step, self.has_gradients = 0, False
        self._models_called.clear()
        # An optimizer that sat this step out is not waited for in the next.
        self._awaited, self._stepped = self._stepped, self._awaited
        self._stepped.clear()
