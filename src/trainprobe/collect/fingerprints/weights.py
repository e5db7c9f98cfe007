"""The fingerprint's weights on a device, in a form that no matrix unit rounds."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.collect.fingerprints.arrays import Arrays, Tensor
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import INTEGER_STREAMS, MIDDLE_LEVEL

_STEP = 1 / 64  # a power of two, so a weight keeps the 8 significant bits of its level
SCALE = fingerprint.LEVEL / _STEP  # of a sketch's weight, over ours
_KEPT = 1 << 15  # the weights of this many first indices serve most tensors, and are kept for the step
Indices = range | NDArray[np.int64]
_ALL_BITS = 1 << 64


def signed(word: int) -> int:
    """Modulo 2^64, as an int64."""
    return (word + _ALL_BITS // 2) % _ALL_BITS - _ALL_BITS // 2


def marginal(by_sign: NDArray[Any], by_first: NDArray[Any]) -> NDArray[Any]:
    """From the products with the first two columns of `Weights.floats`."""
    total: NDArray[Any] = (by_sign / (MIDDLE_LEVEL * _STEP) + by_first * SCALE) / marginals.SPREAD
    return total


def _on_host(stream: int, indices: Indices) -> NDArray[np.int64]:
    counters = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
    return fingerprint.hashed(counters.astype(np.uint64), stream).view(np.int64)


class Weights:
    """For one stream of one device, so that no other stream reads them before they are written."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._kept: dict[int, Tensor] = {}

    def floats(self, stream: int, start: int, count: int) -> Tensor:
        """A row for each index: the extreme weight with the sign of its first, then its 8 weights."""
        if start + count > _KEPT:
            return self.floats_at(stream, range(start, start + count))
        if stop := self._growth(stream, start + count):
            levels = fingerprint.level_bytes(stream, 0, stop).astype(np.float32)
            levels = np.concatenate([levels[:, :1] // 128 * 255, levels], 1)
            self._kept[stream] = self._arrays.upload((levels.T - np.float32(MIDDLE_LEVEL)).copy() * np.float32(_STEP))
        return self._kept[stream][:, start : start + count].swapaxes(0, 1)

    def floats_at(self, stream: int, indices: Indices) -> Tensor:
        arrays = self._arrays
        levels = arrays.viewed(self._hashed(stream, indices)[:, None], "uint8").swapaxes(0, 1).reshape(-1)
        signs = arrays.shift_right(levels[: len(indices)], 7) * 255
        steps = arrays.cast(arrays.join([signs, levels]), "float32")
        steps -= MIDDLE_LEVEL
        steps *= _STEP
        return steps.reshape(-1, len(indices)).swapaxes(0, 1)  # a long row meets each weight's values in order

    def integers(self, stream: int, start: int, count: int) -> Tensor:
        key = stream + INTEGER_STREAMS
        if start + count > _KEPT:
            return self._hashed(key, range(start, start + count)) | 1
        if stop := self._growth(key, start + count):
            self._kept[key] = self._arrays.upload(fingerprint.integer_weights(stream, 0, stop))
        return self._kept[key][start : start + count]

    def words(self, stream: int, start: int, count: int) -> Tensor:
        """As `fingerprint.word_weights`."""
        key = stream + 2 * INTEGER_STREAMS
        if start + count > 2 * _KEPT:
            pairs = self.integers(stream, start // 2, (start % 2 + count + 1) // 2)
            return self._arrays.viewed(pairs, "int32")[start % 2 : start % 2 + count] | 1
        if stop := self._growth(key, start + count):
            self._kept[key] = self._arrays.upload(fingerprint.word_weights(stream, 0, stop))
        return self._kept[key][start : start + count]

    def _growth(self, key: int, stop: int) -> int:
        """The length to which kept weights must grow, or 0."""
        is_enough = key in self._kept and self._kept[key].shape[-1] >= stop
        return 0 if is_enough else max(1024, 1 << (stop - 1).bit_length())

    def _hashed(self, stream: int, indices: Indices) -> Tensor:
        """On the host if the device's 64-bit integers are not up to it."""
        arrays = self._arrays
        if not arrays.tried("hash", lambda: (self._mixed(1, arrays.arange(0, 64)), _on_host(1, range(64)))):
            return arrays.upload(_on_host(stream, indices))
        if isinstance(indices, range):
            return self._mixed(stream, arrays.arange(indices.start, indices.stop))
        return self._mixed(stream, arrays.upload(indices))

    def _mixed(self, stream: int, indices: Tensor) -> Tensor:
        mixed = (indices + fingerprint.first_counter(stream)) * signed(fingerprint.GOLDEN)
        for shift, multiplier in fingerprint.MIXING:
            mixed = self._folded(mixed, shift) * signed(multiplier)
        return self._folded(mixed, fingerprint.LAST_SHIFT)

    def _folded(self, words: Tensor, shift: int) -> Tensor:
        """The mask drops the copies of the sign: few devices have unsigned 64-bit integers."""
        return words ^ (self._arrays.shift_right(words, shift) & ((_ALL_BITS >> shift) - 1))
