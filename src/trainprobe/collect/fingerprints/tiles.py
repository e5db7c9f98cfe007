"""Cutting a tensor's matrix into tiles, whose arithmetic needs a bounded amount of device memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.collect.fingerprints.arrays import Tensor
from trainprobe.collect.fingerprints.table import matrix_shape

BUDGET = 21 << 20  # bytes
_WIDE = 1 << 14  # columns of a tile, unless all the rows fit beside more


class Cost(NamedTuple):
    """The bytes that the arithmetic on a tile needs."""

    element: int
    row: int = 130
    column: int = 100

    def of(self, height: int, width: int) -> int:
        return self.element * height * width + self.row * height + self.column * width


def _power_of_two(most: int) -> int:
    """Tiles of such sizes end where the marginals' cells do."""
    return 1 << (max(1, most).bit_length() - 1)


def stripes(tensor: Tensor, cost: Cost) -> Iterator[tuple[int, int, Iterator[tuple[int, Tensor]]]]:
    """The first column and the width of each stripe, and its tiles with their first rows."""
    height, width = matrix_shape(tensor.shape, math.prod(tensor.shape))
    if tensor.is_contiguous() or len(tensor.shape) < 2:
        tensor = tensor.reshape(height, width)
    else:  # each tile may be copied
        cost = cost._replace(element=cost.element + tensor.itemsize)
    if cost.of(height, width) <= BUDGET:
        yield 0, width, _matrices(tensor, height)
        return
    beside_all = _power_of_two(BUDGET // (cost.element * height + cost.column))
    step = min(width, max(beside_all, min(_WIDE, _power_of_two(BUDGET // (2 * cost.column)))))
    rows = _power_of_two((BUDGET - cost.column * step) // (cost.element * step + cost.row))
    for column in range(0, width, step):
        stripe = tensor[..., column : column + step]
        yield column, stripe.shape[-1], _matrices(stripe, height if step <= beside_all < width else rows)


def _matrices(tensor: Tensor, most_rows: int) -> Iterator[tuple[int, Tensor]]:
    return ((row, piece.reshape(-1, tensor.shape[-1])) for row, piece in row_tiles(tensor, most_rows))


def row_tiles(tensor: Tensor, most_rows: int, row: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Views of whole rows, with the number of the first."""
    height = math.prod(tensor.shape[:-1])
    if height <= most_rows:
        yield row, tensor
        return
    slab = height // tensor.shape[0]
    count = max(1, most_rows // slab)
    for index in range(0, tensor.shape[0], count):
        piece = tensor[index : index + count] if count > 1 else tensor[index]
        yield from row_tiles(piece, most_rows, row + index * slab)
