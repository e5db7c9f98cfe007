"""Several sets of samples as one, in Megatron's order: each turn goes to the set furthest behind its weight."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainprobe.train.data.cache import Cache, new_array, stored_array
from trainprobe.train.data.indexed import Array, chunks
from trainprobe.train.data.samples import Samples

_LANE = 512
_LANES = 1024


def normalized(weights: Sequence[float]) -> Array:
    shares = np.array(weights, np.float64)
    return np.asarray(shares / shares.sum())


class Blend:
    def __init__(self, parts: list[Samples], weights: Sequence[float], size: int, cache: Cache) -> None:
        def build(folder: str) -> None:
            fill_turns(
                normalized(weights), new_array(folder, "parts", "<i2", size), new_array(folder, "samples", "<u4", size)
            )

        folder = cache.entry("blend", [list(weights), size], build)
        self._parts, self._part_of, self._sample_of = (
            parts,
            stored_array(folder, "parts"),
            stored_array(folder, "samples"),
        )

    def __len__(self) -> int:
        return len(self._part_of)

    def __getitem__(self, index: int) -> Array:
        part = self._parts[int(self._part_of[index])]
        # A part that is used up starts over. Megatron fails there.
        return part[int(self._sample_of[index]) % len(part)]


def fill_turns(weights: Array, parts: Array, samples: Array, lane: int = _LANE) -> None:
    """Whose turn each place is, and how many turns that part has had.

    A turn depends on all before it, and a loop in Python would take minutes. But the rule forgets a wrong start. So
    stretches run side by side from guessed counts, and one runs again until it starts as the one before it ended.
    """
    counts = np.zeros(len(weights))
    for window in chunks(0, len(parts), lane * _LANES):
        firsts = np.arange(window.start, window.stop, lane, dtype=np.float64)
        starts = np.vstack([counts, _guessed_counts(weights, firsts[1:])])
        ends = np.empty_like(starts)
        chosen, earlier = np.empty((2, len(firsts), lane), np.int64)
        stale = np.arange(len(firsts))
        while len(stale):
            chosen[stale], earlier[stale], ends[stale] = _take_turns(weights, firsts[stale], starts[stale], lane)
            stale = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
            starts[stale] = ends[stale - 1]
        size, counts = window.stop - window.start, ends[-1]
        parts[window], samples[window] = chosen.ravel()[:size], earlier.ravel()[:size]


def _guessed_counts(weights: Array, places: Array) -> Array:
    fractions, counts = np.modf(places[:, None] * weights)
    ranking = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1)
    return np.asarray(counts + (ranking < (places - counts.sum(axis=1))[:, None]))


def _take_turns(weights: Array, firsts: Array, counts: Array, lane: int) -> tuple[Array, Array, Array]:
    rows = np.arange(len(firsts))
    chosen, earlier = np.empty((2, lane, len(firsts)), np.int64)
    for turn in range(lane):
        chosen[turn] = (np.maximum(firsts + turn, 1)[:, None] * weights - counts).argmax(axis=1)
        earlier[turn] = counts[rows, chosen[turn]]
        counts[rows, chosen[turn]] = earlier[turn] + 1
    return chosen.T, earlier.T, counts
