"""How far the weights may drift from one step to the next."""

from __future__ import annotations

import dataclasses
import math


@dataclasses.dataclass
class _Weight:
    step: int
    error: float
    norm: float  # in the benchmark: tells whether anything has changed the weight since
    update: float = math.inf  # a bound on one update's norm


class WeightHistory:
    """How far apart each weight may have drifted.

    Adam turns a gradient of pure noise into a full-size update, so a step can add as much error as the
    update is large. Whether the update was right is judged when it is made.
    """

    def __init__(self) -> None:
        self._weights: dict[str, _Weight] = {}
        self._states: dict[str, tuple[int, float]] = {}  # the step, and the relative errors that went into the state

    def state_allowance(self, name: str, step: int) -> float:
        seen, error = self._states.get(name, (-1, 0.0))
        return error if seen == step - 1 else math.inf

    def observe_state(self, name: str, step: int, error: float) -> None:
        self._states[name] = step, error

    def allowance(self, name: str, step: int, norm: float) -> float:
        seen = self._weights.get(name)
        if seen is None:
            return 0.0 if step == 0 else math.inf
        if seen.norm == norm and seen.update == math.inf:
            return seen.error
        return seen.error + seen.update * max(1, step - seen.step)

    def has_seen(self, name: str) -> bool:
        return name in self._weights

    def observe(self, name: str, step: int, error: float, norm: float) -> None:
        self._weights[name] = _Weight(step, error, norm)

    def updated(self, name: str, bound: float) -> None:
        if name in self._weights:
            self._weights[name].update = bound

    def written(self, name: str) -> None:
        """By a call, which is judged like any other."""
        if name in self._weights:
            self._weights[name].error = math.inf
