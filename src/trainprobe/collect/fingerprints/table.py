"""The fingerprints of one step, in host memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import ABSMAX, BIT_DIGESTS, CHECKSUM, ROW, SKETCH, WEIGHTED_SUM, Fingerprinted

SMALL = 1 << 15  # up to this many elements, the cost of a call outweighs that of a copy, so host tensors are batched
_BATCHED = 1 << 19  # elements that wait at most


def matrix_shape(shape: Sequence[int], size: int) -> tuple[int, int]:
    width = shape[-1] if shape else 1
    return size // width, width


class FingerprintTable:
    """A fingerprint has its index at once, and its values by the next `settle`."""

    def __init__(self) -> None:
        self.rows = np.zeros((1024, ROW), np.float32)
        self.digests: dict[int, int] = {}
        self.bits: dict[int, int] = {}  # as `fingerprint.bit_digest`, of floats that an accelerator has read
        self.checksums: dict[int, int] = {}  # of the bytes of floats that the host has read
        self.stands_for: dict[int, int] = {}  # a sample takes the digest of its whole tensor
        self.marginals: dict[int, NDArray[np.float32]] = {}  # the three, end to end
        self.wanted: set[int] = set()  # those whose marginals are kept
        self._count = 0
        self._batches: dict[tuple[tuple[int, ...], float], dict[int, NDArray[Any]]] = {}
        self._batched: set[int] = set()
        self._elements = 0

    def new(self) -> int:
        self._count += 1
        if self._count == len(self.rows):
            self.rows = np.concatenate([self.rows, np.zeros_like(self.rows)])
        return self._count - 1

    def add_values(self, index: int, values: NDArray[Any], limit: float) -> None:
        """A small array is read later, so nothing may change it. `limit` is where extreme values begin."""
        if 0 < values.size <= SMALL and values.dtype.kind == "f":
            self._batches.setdefault((values.shape, limit), {})[index] = values
            self._batched.add(index)
            self._elements += values.size + SKETCH
            if self._elements > _BATCHED:
                self._read_batches()
        elif digest := fingerprint.fingerprint_into(values, limit, self.rows[index]):
            self.digests[index] = digest

    def add_checksum(self, index: int, values: NDArray[Any]) -> None:
        """`values` have the bytes of a float tensor."""
        self.checksums[index] = crc32(np.ascontiguousarray(values).data)

    def digest_of_bits(self, index: int) -> int:
        """With its kind, or 0 if none was taken."""
        index = self.stands_for.get(index, index)
        if index in self.checksums:
            return self.checksums[index] + CHECKSUM * BIT_DIGESTS
        return self.bits[index] + WEIGHTED_SUM * BIT_DIGESTS if index in self.bits else 0

    def needs_marginals(self, index: int, size: int) -> bool:
        """Asks for a host tensor's. True if its values have to be read again for them."""
        is_new = index not in self.wanted
        self.wanted.add(index)
        return is_new and size > SKETCH and index not in self._batched

    def _read_batches(self) -> None:
        batches, self._batches, self._batched, self._elements = self._batches, {}, set(), 0
        for (shape, limit), arrays in batches.items():
            indices = list(arrays)
            with np.errstate(all="ignore"):  # the job may have asked NumPy to raise on overflow
                stack = np.array(list(arrays.values()), np.float32)
            stack = stack.reshape(len(indices), *matrix_shape(shape, stack.size // len(indices)))
            rows, are_ordinary = fingerprint.of_ordinary(stack, limit)
            self.rows[indices] = rows
            for place in np.flatnonzero(~are_ordinary):
                self.rows[indices[place]] = 0
                fingerprint.fingerprint_into(stack[place], limit, self.rows[indices[place]])
            wanted = [place for place, index in enumerate(indices) if index in self.wanted]
            if wanted and stack[0].size > SKETCH:
                found = np.concatenate(marginals.of_matrices(stack[wanted]), 1)
                self.marginals.update(zip((indices[place] for place in wanted), found, strict=True))

    def settle(self) -> None:
        """Completes every fingerprint. On an accelerator this waits for it."""
        self._read_batches()

    def largest(self, index: int) -> float:
        """A tensor's largest ordinary magnitude, before the step ends."""
        self.settle()
        return float(self.rows[index, ABSMAX])

    def collect(
        self, indices: Sequence[int], boundaries: Iterable[int] = (), scales: Mapping[int, float] | None = None
    ) -> Fingerprinted:
        """Of each tensor, by its index or -1. `boundaries` keep their marginals, and loss `scales` are taken out."""
        self.settle()
        digests = np.array([self.digests.get(n, 0) for n in indices], np.int64)
        bits = np.array(list(map(self.digest_of_bits, indices)), np.int64)
        rows = self.rows[list(indices)]  # the last is never used, so -1 gives zeros
        kept = {n: self.marginals[indices[n]] for n in sorted(boundaries) if indices[n] in self.marginals}
        for number, scale in (scales or {}).items():
            rows[number, : ABSMAX + 1] /= scale
            if number in kept:
                kept[number] = kept[number] / np.float32(scale)
            if bits[number] and scale != 1:  # the same bits under another scale are another gradient
                bits[number] ^= int(np.float32(scale).view(np.uint32))
        return Fingerprinted(rows, digests, bits, kept)
