"""Token files as samples of a fixed length, and blends of them, in the order that Megatron gives for a seed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.train.data.cache import Cache, new_array, stored_array
from trainprobe.train.data.indexed import Array, TokenFile, chunks

MAX_SAMPLES = 4_000_000_000
_FULL_EPOCH = 0.8  # a last epoch that is used less than this is shuffled apart, so that no sample comes twice too soon
_LANE = 512
_LANES = 1024


class Samples:
    """The documents are shuffled and joined into a stream, which is cut into samples, which are shuffled."""

    def __init__(
        self, file: TokenFile, documents: range, wanted: int | None, length: int, seed: int, cache: Cache
    ) -> None:
        self._file, self._length = file, length
        tokens = int(file.lengths[documents.start : documents.stop].sum(dtype=np.int64))
        if tokens <= (length if wanted is None else 1):
            raise TrainprobeError(
                f"{file.name} has {tokens} tokens in {len(documents)} documents for one part of the split; "
                "give that part a larger share, or add text"
            )
        epochs = 1 if wanted is None else max(1, -(-(wanted * length + 1) // tokens))
        count = (epochs * tokens - 1) // length
        if max(count, epochs * len(documents)) > MAX_SAMPLES:
            raise TrainprobeError(
                f"{file.name} would give more than {MAX_SAMPLES:,} samples or documents; lower `sizes`"
            )
        before_last = ((epochs - 1) * tokens - 1) // length
        is_apart = epochs > 1 and (wanted or 0) - before_last < int(_FULL_EPOCH * ((tokens - 1) // length))

        def build(folder: str) -> None:
            random = np.random.RandomState(seed)
            order = new_array(folder, "documents", "<i4", epochs * len(documents))
            _fill_shuffled(order, documents, len(order) - len(documents) if is_apart else 0, random)
            ends, total = new_array(folder, "ends", "<i8", len(order)), 0
            for part in chunks(0, len(order)):
                ends[part] = total + np.cumsum(file.lengths[order[part]], dtype=np.int64)
                total = int(ends[part.stop - 1])
            _fill_shuffled(
                new_array(folder, "samples", "<u4", count), range(count), before_last if is_apart else 0, random
            )

        folder = cache.entry(
            "samples", [file.identity, documents.start, documents.stop, epochs, is_apart, length, seed], build
        )
        self._documents, self._ends, self._samples = (
            stored_array(folder, name) for name in ("documents", "ends", "samples")
        )

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Array:
        """One token more than the length: the last label."""
        start = int(self._samples[index]) * self._length
        first, last = np.searchsorted(self._ends, [start, start + self._length], "right")
        pieces = [self._file.document(number) for number in self._documents[first : last + 1]]
        pieces[-1] = pieces[-1][: len(pieces[-1]) - (int(self._ends[last]) - start - self._length - 1)]
        pieces[0] = pieces[0][start - (int(self._ends[first - 1]) if first else 0) :]
        return np.concatenate(pieces, dtype=np.int64)


def _fill_shuffled(array: Array, values: range, cut: int, random: np.random.RandomState) -> None:
    """With the values over and over, shuffled in place before the cut and then after it."""
    for part in chunks(0, len(array)):
        array[part] = values.start + np.arange(part.start, part.stop) % len(values)
    random.shuffle(array[:cut])
    random.shuffle(array[cut:])


def normalized(weights: Sequence[float]) -> Array:
    shares = np.array(weights, np.float64)
    return np.asarray(shares / shares.sum())


class Blend:
    """Several sets of samples as one. Each turn goes to the set that is furthest behind its weight."""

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
