"""A tensor's fingerprint: the definition, and its NumPy implementation.

A tensor is viewed as a matrix X whose columns are its last axis. Its sketch is A·X·B, where A and B
are fixed pseudo-random matrices with 8 rows and 8 columns. The map is linear, so the distance between
two sketches estimates the distance between the tensors, and the sketches of shards add up.

Everything here is part of the stored format: a change needs a new format version.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import onebit

WIDTH = 8
SKETCH = WIDTH * WIDTH  # also the largest tensor that is stored whole
# A fingerprint is one row of floats: the sketch, then these.
NORM, ABSMAX, NANS, INFS, EXTREMES, PATTERN = range(SKETCH, SKETCH + 6)
ROW = SKETCH + 6
ROWS, COLUMNS, SAMPLES = 0, 1, 2  # the hash's streams
# Between these magnitudes a float32 sum of squares neither overflows nor underflows.
SAFE_MAGNITUDES = (1e-15, 1e15)
# SplitMix64: an index times the first is mixed by each shift and multiplier in turn, and by a last shift.
GOLDEN, MIXING, LAST_SHIFT = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31
MIDDLE_LEVEL, LEVEL = 127.5, math.sqrt(12 / (256**2 - 1))  # a weight is a byte's distance from the one, times the other
INTEGER_STREAMS = 8  # added to a stream's number for the digest's weights
BIT_DIGESTS = 1 << 32
# How a float tensor's bits were digested: by `bit_digest`, or by a CRC-32 of its bytes. Only like ones can be compared.
WEIGHTED_SUM, CHECKSUM, DIGEST_KINDS = 1, 2, 4
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Fingerprinted(NamedTuple):
    """A step's tensors, by their numbers."""

    rows: NDArray[np.float32]
    digests: NDArray[np.int64]  # of integers, and of the signs of a ReLU's result
    bits: NDArray[np.int64]  # the digest of a float tensor's bits, plus its kind times `BIT_DIGESTS`; or 0
    marginals: dict[int, NDArray[np.float32]]


def extreme_limit(dtype_max: float) -> float:
    """Values this large are what masks are filled with; they would drown everything else."""
    return min(dtype_max, _FLOAT32_MAX) * 0.9


def reordering(length: int) -> float:
    """The share of its terms' norm by which a float32 sum of that length may change with its order."""
    return 2.0**-25 * math.sqrt(64 + length)


def first_counter(stream: int) -> int:
    return (stream << 56) + 1


def hashed(counters: NDArray[np.uint64], stream: int) -> NDArray[np.uint64]:
    """The SplitMix64 output function, so that weights never depend on a library's generator."""
    mixed: NDArray[np.uint64] = (counters + np.uint64(first_counter(stream))) * np.uint64(GOLDEN)
    for shift, multiplier in MIXING:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(LAST_SHIFT)
    return mixed


def weights(stream: int, start: int, stop: int) -> NDArray[np.float32]:
    """The 8 weights of each index from `start` to `stop`: 256 even levels, mean 0, variance 1."""
    return (level_bytes(stream, start, stop).astype(np.float32) - np.float32(MIDDLE_LEVEL)) * np.float32(LEVEL)


def level_bytes(stream: int, start: int, stop: int) -> NDArray[np.uint8]:
    words = hashed(np.arange(start, stop, dtype=np.uint64), stream).astype("<u8", copy=False)
    return words.view(np.uint8).reshape(-1, WIDTH)


def integer_weights(stream: int, start: int, stop: int) -> NDArray[np.int64]:
    """Odd multipliers for the exact digest: modulo 2^64, no change of one element can cancel."""
    return (hashed(np.arange(start, stop, dtype=np.uint64), stream + INTEGER_STREAMS) | np.uint64(1)).view(np.int64)


def sample_indices(size: int) -> NDArray[np.int64]:
    """Fixed flat positions, one in each of 64 equal stretches of a tensor."""
    if size <= SKETCH:
        return np.arange(size, dtype=np.int64)
    starts = np.arange(SKETCH + 1, dtype=np.int64) * size // SKETCH
    offsets = hashed(np.arange(SKETCH, dtype=np.uint64), SAMPLES) % np.diff(starts).astype(np.uint64)
    return starts[:-1] + offsets.astype(np.int64)


@functools.lru_cache(maxsize=256)
def _leading_weights(stream: int, count: int) -> NDArray[np.float32]:
    return weights(stream, 0, count)


def _sketch_into(matrix: NDArray[np.float32], row: NDArray[np.float32]) -> None:
    if matrix.size <= SKETCH:
        row[: matrix.size] = matrix.reshape(-1)
        return
    left, right = _leading_weights(ROWS, matrix.shape[0]), _leading_weights(COLUMNS, matrix.shape[1])
    row[:SKETCH] = (left.T @ (matrix @ right)).reshape(-1)


def is_sketched_by_bits(values: NDArray[Any]) -> bool:
    """A smaller integer tensor keeps its values until it is known whether it holds data."""
    return values.dtype.kind in "iu" and values.size > SKETCH


def code_row(row: NDArray[np.float32], size: int) -> None:
    """Leaves no value of an integer tensor in its fingerprint. A large one was sketched by its bits already."""
    if size <= SKETCH:
        row[:SKETCH] = onebit.code(row[:SKETCH])
        row[NORM] = np.linalg.norm(row[:SKETCH])
    row[ABSMAX] = onebit.coarse(row[ABSMAX], 1 if size <= SKETCH else 4)


def fingerprint_into(values: NDArray[Any], limit: float, row: NDArray[np.float32]) -> int:
    """Fill a zeroed row with the fingerprint of `values`. Returns the digest, 0 for floats."""
    if values.size == 0:
        return 0
    original = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    # The job may have asked NumPy to raise on overflow.
    with np.errstate(all="ignore"):
        matrix = original.astype(np.float32, copy=False)
        absmax = max(float(matrix.max()), -float(matrix.min()))
        if not absmax < limit:
            matrix = _set_aside_special(matrix, limit, row)
            absmax = float(np.abs(matrix).max())
        if is_sketched_by_bits(original):
            matrix = onebit.code(original).astype(np.float32)
        flat = matrix.reshape(-1)
        if not SAFE_MAGNITUDES[0] < absmax < SAFE_MAGNITUDES[1]:
            flat = flat.astype(np.float64)
        row[NORM] = math.sqrt(flat @ flat)
        row[ABSMAX] = absmax
        _sketch_into(matrix, row)
    return 0 if original.dtype.kind == "f" else digest(original)


def digest(matrix: NDArray[Any]) -> int:
    by_row = matrix.astype(np.int64, copy=False) @ integer_weights(COLUMNS, 0, matrix.shape[1])
    return int(by_row @ integer_weights(ROWS, 0, matrix.shape[0]))


def word_weights(stream: int, start: int, stop: int) -> NDArray[np.int32]:
    """The halves of `integer_weights`, made odd."""
    halves: NDArray[np.int32] = integer_weights(stream, start // 2, (stop + 1) // 2).astype("<i8").view("<i4")
    return halves[start % 2 : start % 2 + stop - start] | np.int32(1)


def bit_digest(words: NDArray[np.int16]) -> int:
    """Of a float matrix whose rows are read as 16-bit words. It needs no integers wider than 32 bits."""
    by_row = words.astype(np.int32) @ word_weights(COLUMNS, 0, words.shape[1])
    return int(by_row.astype(np.int64) @ word_weights(ROWS, 0, len(by_row))) % BIT_DIGESTS


def digest_of_signs(values: NDArray[Any]) -> int:
    """Of which elements are positive: how many, in each row."""
    counts = (values > 0).sum(-1).reshape(-1)
    return int((counts + 1) @ integer_weights(ROWS, 0, len(counts)))


def of_ordinary(stack: NDArray[np.float32], limit: float) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The fingerprints of many matrices at once, and which of them hold: the others need `fingerprint_into`."""
    count, height, width = stack.shape
    flat, rows = stack.reshape(count, 1, -1), np.zeros((count, ROW), np.float32)
    with np.errstate(all="ignore"):
        rows[:, ABSMAX] = absmax = np.abs(flat).max((1, 2))
        rows[:, NORM] = np.sqrt(flat @ flat.swapaxes(1, 2)).reshape(-1)
        if height * width <= SKETCH:
            rows[:, : height * width] = flat[:, 0]
        else:
            sketches = _leading_weights(ROWS, height).T @ (stack @ _leading_weights(COLUMNS, width))
            rows[:, :SKETCH] = sketches.reshape(count, -1)
    return rows, (absmax < min(limit, SAFE_MAGNITUDES[1])) & ((absmax > SAFE_MAGNITUDES[0]) | (absmax == 0))


def _set_aside_special(matrix: NDArray[np.float32], limit: float, row: NDArray[np.float32]) -> NDArray[np.float32]:
    """Count NaN, infinite and extreme values, sketch where they lie, and zero them."""
    special = ~(np.abs(matrix) < limit)
    nans, infs = np.count_nonzero(np.isnan(matrix)), np.count_nonzero(np.isinf(matrix))
    row[NANS], row[INFS], row[EXTREMES] = nans, infs, np.count_nonzero(special) - nans - infs
    left, right = _leading_weights(ROWS, matrix.shape[0]), _leading_weights(COLUMNS, matrix.shape[1])
    row[PATTERN] = left[:, 0] @ (special.astype(np.float32) @ right[:, 0])
    return np.where(special, np.float32(0), matrix)
