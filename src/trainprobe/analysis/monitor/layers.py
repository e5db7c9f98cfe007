"""Layers and weights, in the order in which the forward pass meets them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.metrics import Frame, Series, Values


def some_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Order:
    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def learn(self, frame: Frame) -> None:
        if names := frame.series("activation.rms").names:
            self._places = {name: place for place, name in enumerate(names)}

    def place(self, module: str) -> int:
        """A module that is never called, as in compiled code, counts as its parent."""
        while module and module not in self._places:
            module = owner_of(module)
        return self._places.get(module, len(self._places))

    def of_weights(self, weights: Iterable[str]) -> list[str]:
        return sorted(weights, key=lambda weight: self.place(owner_of(weight)))


def aligned(kept: Series, names: tuple[str, ...], default: float) -> Values:
    """The kept values in the order of `names`, which is seldom another one."""
    if kept.names == names:
        return kept.values
    known = dict(zip(kept.names, kept.values.tolist(), strict=True))
    return np.array([known.get(name, default) for name in names], np.float64)
