"""A tensor's marginals: a weighted sum and a norm for each row, and a weighted sum for each column.

A sketch says how far two tensors are apart, but only if they are cut alike. Marginals also say where: those of a shard
are a part of those of the whole, wherever it was cut. Everything here is part of the stored format.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint, onebit

CELLS = 256  # a longer marginal is added up in stretches
SPREAD = 1.932  # of a sketch's weight plus its sign: over it, the variance is 1
Vector = NDArray[np.floating[Any]]


class Marginals(NamedTuple):
    rows: Vector
    row_norms: Vector
    columns: Vector


def stretch(length: int) -> int:
    """How many rows, or columns, share a cell. A power of two, so that a shard's cells add up to the whole's."""
    return 1 << (max(1, -(-length // CELLS)) - 1).bit_length()


def cells(length: int) -> int:
    return -(-length // stretch(length))


@functools.lru_cache(maxsize=256)
def weights(stream: int, count: int) -> NDArray[np.float32]:
    return weights_from(fingerprint.weights(stream, 0, count)[:, 0])


def weights_from(drawn: NDArray[np.float32]) -> NDArray[np.float32]:
    """From the sketch's first weights. None is near zero, since a marginal has only one for each element."""
    return (drawn + np.sign(drawn)) / np.float32(SPREAD)


def added_up(values: Vector, by: int) -> Vector:
    return values if by == 1 else np.add.reduceat(values, np.arange(0, values.shape[-1], by), -1)


def add_to_cells(cells: Vector, values: NDArray[Any], firsts: range, length: int) -> None:
    """For a marginal that is found piece by piece. `firsts` has the index at which each value's sum begins."""
    each, first = stretch(length) // firsts.step, firsts.start // firsts.step
    sums = np.add.reduceat(values, np.maximum(0, np.arange(-(first % each), len(firsts), each)), -1, cells.dtype)
    cells[..., first // each : first // each + sums.shape[-1]] += sums


def marginals_of(values: NDArray[Any]) -> Marginals:
    values = onebit.code(values) if fingerprint.is_sketched_by_bits(values) else values
    return of_matrices(values.reshape(-1, values.shape[-1] if values.ndim else 1))


def of_matrices(values: NDArray[Any]) -> Marginals:
    """Of one matrix, or of a stack of them."""
    height, width = values.shape[-2:]
    with np.errstate(all="ignore"):
        values = values.astype(np.float32, copy=False)
        return Marginals(
            added_up(values @ weights(fingerprint.COLUMNS, width), stretch(height)),
            np.sqrt(added_up(np.einsum("...j,...j->...", values, values), stretch(height))),
            added_up(weights(fingerprint.ROWS, height) @ values, stretch(width)),
        )
