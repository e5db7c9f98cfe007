"""Many steps in few enough points or columns to draw, with no spike lost."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.monitor.layers import aligned
from trainprobe.formats.curves.scalars import Values
from trainprobe.store.run.metrics import Series

_POINTS, _COLUMNS, _CELLS = 1500, 400, 300_000
MISSING = -np.inf


def extremes(*curves: NDArray[Any]) -> list[int]:
    """The points to draw: the ends, and the lowest and the highest of each stretch. NaN counts as both."""
    if not (count := len(curves[0])):
        return []
    stretches = np.array_split(np.arange(count), min(count, _POINTS))
    picked = (int(own[pick(curve[own])]) for curve in curves for own in stretches for pick in (np.argmin, np.argmax))
    return sorted({0, count - 1, *picked})


class Columns:
    """Steps are merged as a run grows. A column keeps its largest values, so that no spike is lost."""

    def __init__(self, most: int = _COLUMNS) -> None:
        self.most, self.width = most, 1
        self.columns: dict[int, tuple[int, int, Series]] = {}  # the first step, the last, and the values

    def add(self, first: int, last: int, series: Series) -> None:
        if (known := self.columns.get(first // self.width)) is not None:
            names = known[2].names
            names = names if names == series.names else tuple(dict.fromkeys(names + series.names))
            first = known[0]
            series = Series(names, np.maximum(*(aligned(own, names, MISSING) for own in (known[2], series))))
        self.columns[first // self.width] = first, last, Series(series.names, series.values.copy())
        if len(self.columns) > max(min(self.most, _CELLS // len(series.names)), 16):
            columns, self.columns, self.width = self.columns, {}, self.width * 2
            for column in columns.values():
                self.add(*column)

    def names(self) -> tuple[str, ...]:
        layouts = dict.fromkeys(own.names for *_, own in self.columns.values())
        return tuple(dict.fromkeys(name for layout in layouts for name in layout))

    def steps(self) -> list[tuple[int, int]]:
        return [(first, last) for first, last, _ in self.columns.values()]

    def grid(self, names: tuple[str, ...]) -> Values:
        """A row for each name."""
        return np.stack([aligned(series, names, MISSING) for *_, series in self.columns.values()], axis=1)


def cells(grid: Values) -> list[list[Any]]:
    """For JSON: what is missing is null, and what is not finite is "NaN"."""
    return [
        [None if value == MISSING else float(f"{value:.4g}") if value < np.inf else "NaN" for value in row]
        for row in grid.tolist()
    ]
