"""How sharp a `match` is: the smallest relative error that would have been seen in each module."""

from __future__ import annotations

import dataclasses
import math
import statistics
from typing import Any


@dataclasses.dataclass
class Sharpness:
    """A module counts in the first step that uses it, and by the result of its own calls that is least sharp."""

    floors: dict[str, float] = dataclasses.field(default_factory=dict)
    _steps: dict[str, int] = dataclasses.field(default_factory=dict)

    def wants(self, step: int, module: str) -> bool:
        return self._steps.get(module, step) == step

    def note(self, step: int, module: str, floor: float) -> None:
        if self._steps.setdefault(module, step) == step and math.isfinite(floor):
            self.floors[module] = max(self.floors.get(module, 0.0), floor)

    def add(self, other: Sharpness) -> None:
        for module, floor in other.floors.items():
            self.floors[module] = max(self.floors.get(module, 0.0), floor)

    def summary(self) -> dict[str, Any] | None:
        if not self.floors:
            return None
        worst = max(self.floors, key=self.floors.__getitem__)
        return {"median": statistics.median(self.floors.values()), "worst": self.floors[worst], "worst_module": worst}
