"""One token file as samples of a fixed length, in the order that Megatron's GPTDataset gives for a seed."""

from __future__ import annotations

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.train.data.cache import Cache, new_array, stored_array
from trainprobe.train.data.indexed import Array, TokenFile, chunks

MAX_SAMPLES = 4_000_000_000
_FULL_EPOCH = 0.8  # a last epoch that is used less than this is shuffled apart, so that no sample comes twice too soon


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
            raise TrainprobeError(f"{file.name} would give more than {MAX_SAMPLES:,} samples or documents; lower sizes")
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
