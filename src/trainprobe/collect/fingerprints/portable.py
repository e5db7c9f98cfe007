"""A fingerprint from a framework's common operators, with no value read on the host and no float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.collect.fingerprints import weights
from trainprobe.collect.fingerprints.arrays import Arrays, Tensor
from trainprobe.collect.fingerprints.outbox import Outbox
from trainprobe.collect.fingerprints.table import FingerprintTable
from trainprobe.collect.fingerprints.tiles import Cost, stripes
from trainprobe.numerics import dtypes, fingerprint, marginals, onebit
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, EXTREMES, INFS, NANS, NORM, PATTERN, ROWS, SKETCH, WIDTH
from trainprobe.numerics.placement import Placement

_NARROW = ("bfloat16", "float16")
_FEW_ROWS = 8
_BY_ROW = WIDTH + 3  # what is found for each row: its squares, its 9 products, and its special values' pattern
Product = Callable[[Tensor, Tensor], Tensor]


def word_dtype(tensor: Tensor) -> str:
    """The integers as which a float tensor's bits are read."""
    return "int16" if tensor.itemsize > 1 else "int8"


def _by_elements(first: Tensor, second: Tensor) -> Tensor:
    """A matrix product that stays off the matrix unit."""
    return (first[..., None] * second[..., None, :, :]).sum(-2)


def _by_matrices(first: Tensor, second: Tensor) -> Tensor:
    return first @ second


class _Totals:
    """Adds up the tiles of a stack of matrices on the host, and puts the results in the table."""

    def __init__(self, table: FingerprintTable, indices: Sequence[int], height: int, width: int) -> None:
        self._table, self._indices, self._height, self._width = table, indices, height, width
        self._tiles: list[tuple[range, range, NDArray[Any]]] = []
        self._elements_left = height * width

    def add(self, rows: range, columns: range, size: int, values: NDArray[Any]) -> None:
        """`rows` and `columns` are the first indices of the tile's sums."""
        self._tiles.append((rows, columns, values.reshape(len(self._indices), -1).astype(np.float64)))
        self._elements_left -= size
        if not self._elements_left:
            with np.errstate(all="ignore"):
                self._finish()

    def _finish(self) -> None:
        count, lengths = len(self._indices), (self._height, self._width)
        by_row, by_column = (np.zeros((count, k, marginals.cells(n))) for k, n in zip((3, 2), lengths, strict=True))
        products, counts, absmax = np.zeros((count, WIDTH, _BY_ROW)), np.zeros((count, 3)), np.zeros(count)
        for rows, columns, values in self._tiles:
            ends = np.cumsum([1, 1, 3, WIDTH * _BY_ROW, 3 * len(rows)])
            largest, unit, special, product, row_sums, column_sums = np.split(values, ends, 1)
            row_sums = row_sums.reshape(count, 3, -1)
            row_sums[:, 0] = np.where(np.isfinite(row_sums[:, 0]), row_sums[:, 0], 0) * unit**2  # 0/0 for all zeros
            marginals.add_to_cells(by_row, row_sums, rows, self._height)
            marginals.add_to_cells(by_column, column_sums.reshape(count, 2, -1), columns, self._width)
            products, counts = products + product.reshape(products.shape), counts + special
            absmax = np.maximum(absmax, largest[:, 0])
        found = np.zeros((count, fingerprint.ROW))
        found[:, :SKETCH] = products[:, :, 2:-1].reshape(count, -1) * weights.SCALE**2
        found[:, NORM], found[:, ABSMAX] = np.sqrt(by_row[:, 0].sum(1)), absmax
        found[:, NANS], found[:, INFS], found[:, EXTREMES] = *counts.T[:2], counts[:, 2] - counts[:, :2].sum(1)
        found[:, PATTERN] = products[:, 0, -1] * weights.SCALE**2
        self._table.rows[list(self._indices)] = found
        three = weights.marginal(by_row[:, 1], by_row[:, 2]), np.sqrt(by_row[:, 0])
        joined = np.concatenate([*three, weights.marginal(by_column[:, 0], by_column[:, 1])], 1).astype(np.float32)
        self._table.marginals.update(zip(self._indices, joined, strict=True))


class Portable:
    """For tensors of more than 64 elements, on one stream."""

    def __init__(self, arrays: Arrays, table: FingerprintTable, outbox: Outbox) -> None:
        self._arrays, self._table, self._outbox = arrays, table, outbox
        self._weights = weights.Weights(arrays)

    def _plan(self, dtype: str, height: int) -> tuple[Cost, Product, Product]:
        """With the product for the tensor's own values, and that for sums of them, which have all of float32's bits."""
        kept, is_float = self._arrays.kept_bits(), dtypes.is_float(dtype)
        needed = 1 - math.log2(dtypes.facts(dtype).spacing) if is_float else 1
        # A matrix unit would add up a few long rows one element after the other: slowly, and with more rounding.
        suits = kept >= needed and height >= _FEW_ROWS
        keeps_sums = kept > -math.log2(dtypes.facts("float32").spacing)
        element = (9 if dtype in (*_NARROW, "float32") else 24 if is_float else 34) + (0 if suits else 4 * (WIDTH + 1))
        cost = Cost(element) if keeps_sums else Cost(element, row=Cost(0).row + 4 * WIDTH * _BY_ROW)
        return cost, _by_matrices if suits else _by_elements, _by_matrices if keeps_sums else _by_elements

    def bytes_needed(self, dtype: str, height: int, width: int) -> int:
        return self._plan(dtype, height)[0].of(height, width)

    def read(self, index: int, tensor: Tensor, limit: float) -> None:
        """`limit` is where extreme values begin."""
        height, width = math.prod(tensor.shape[:-1]), tensor.shape[-1]
        cost, *products = self._plan(self._arrays.dtype(tensor), height)
        totals = _Totals(self._table, [index], height, width)
        for column, count, tiles in stripes(tensor, cost):
            right = self._weights.floats(COLUMNS, column, count)
            for row, tile in tiles:
                self._read_tile(totals, [index], tile[None], (row, column), (height, width), right, limit, products)
            del right

    def read_bits(self, index: int, tensor: Tensor) -> None:
        """Of a float tensor, the digest alone."""
        if self._arrays.wraps_around("int32"):
            for column, _, tiles in stripes(tensor, Cost(3 * tensor.itemsize + 4)):
                for row, tile in tiles:
                    self._add_bit_digests([index], tile[None], row, column)

    def read_stack(self, indices: Sequence[int], stack: Tensor, limit: float) -> None:
        """Matrices that together are no more than a tile."""
        _, height, width = stack.shape
        _, *products = self._plan(self._arrays.dtype(stack), height)
        totals, right = _Totals(self._table, indices, height, width), self._weights.floats(COLUMNS, 0, width)
        self._read_tile(totals, indices, stack, (0, 0), (height, width), right, limit, products)

    def _read_tile(
        self,
        totals: _Totals,
        indices: Sequence[int],
        tile: Tensor,
        corner: tuple[int, int],
        whole: tuple[int, int],
        right: Tensor,
        limit: float,
        products: Sequence[Product],
    ) -> None:
        arrays, (count, height, width), (of_values, of_sums) = self._arrays, tile.shape, products
        left = self._weights.floats(ROWS, corner[0], height).swapaxes(0, 1)
        if dtypes.is_float(arrays.dtype(tile)):
            if indices[0] not in self._table.checksums and arrays.wraps_around("int32"):
                self._add_bit_digests(indices, tile, *corner)
            values, special, pattern = self._set_special_aside(tile, limit, right, of_values)
            largest = unit = arrays.absmax(values)
        else:
            wide = arrays.cast(tile, "int64")
            by_row = arrays.weighted_sums(wide, self._weights.integers(COLUMNS, corner[1], width))
            self._add_digests(indices, by_row, corner[0])
            largest = arrays.absmax(arrays.cast(wide, "float32"))
            bits = arrays.cast(wide * onebit.MULTIPLIER < 0, "int64")
            values = arrays.cast(arrays.select(abs(wide) <= 1, wide, bits), "float32")
            unit = arrays.absmax(values)
            special, pattern = [unit * 0] * 3, values[:, :, :1] * 0
        across, down = of_values(values, right), of_values(left[:2], values)
        # Scaled, so that no square overflows or vanishes.
        by_row = arrays.join([arrays.row_squares(values / unit[:, None, None])[:, :, None], across, pattern])
        del values, across
        rows, row_sums = self._sums(by_row[:, :, :3].swapaxes(1, 2), corner[0], whole[0])
        columns, column_sums = self._sums(down, corner[1], whole[1])
        results = largest, unit, *special, of_sums(left[1:], by_row), row_sums, column_sums
        joined = arrays.join([result.reshape(count, -1) for result in results])
        self._outbox.send(joined, functools.partial(totals.add, rows, columns, height * width))

    def _set_special_aside(
        self, tile: Tensor, limit: float, right: Tensor, product: Product
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The ordinary values; the counts of NaN, infinite and all special ones; and each row's pattern of these."""
        arrays = self._arrays
        if (dtype := arrays.dtype(tile)) in _NARROW:  # the comparison would round the limit, maybe downward
            step = dtypes.facts(dtype).spacing * 2.0 ** (math.frexp(limit)[1] - 1)
            limit = math.ceil(limit / step) * step
        else:
            tile = arrays.cast(tile, "float32")
        sizes = abs(tile)
        counts = [arrays.count(sizes != sizes), arrays.count(sizes == math.inf)]
        special = ~(sizes < limit)
        del sizes
        marks = arrays.cast(special, "float32")
        counts.append(arrays.count(marks))
        pattern = product(marks, right[:, 1:2])
        del marks
        return arrays.zeroed(tile, special), counts, pattern

    def _sums(self, values: Tensor, start: int, whole: int) -> tuple[range, Tensor]:
        """Along the last axis, in the longest runs that lie within the cells of a marginal of length `whole`."""
        length = values.shape[-1]
        by = min(math.gcd(start, marginals.stretch(whole)), 1 << (length - 1).bit_length())
        if by > 1:
            values = self._arrays.pad(values, -length % by) if length % by else values
            values = values.reshape(*values.shape[:-1], -1, by).sum(-1)
        return range(start, start + length, by), values

    def _add_digests(self, indices: Sequence[int], by_row: Tensor, row: int) -> None:
        arrays, height = self._arrays, by_row.shape[-1]
        is_exact = arrays.wraps_around("int64")

        def add(values: NDArray[np.int64]) -> None:
            parts = (
                values
                if is_exact
                else values.reshape(-1, height) @ fingerprint.integer_weights(ROWS, row, row + height)
            )
            for index, part in zip(indices, parts.tolist(), strict=True):
                self._table.digests[index] = weights.signed(self._table.digests.get(index, 0) + part)

        self._outbox.send(
            arrays.weighted_sums(by_row, self._weights.integers(ROWS, row, height)) if is_exact else by_row, add
        )

    def _add_bit_digests(self, indices: Sequence[int], tile: Tensor, row: int, column: int) -> None:
        def add(parts: NDArray[np.int32]) -> None:
            for index, part in zip(indices, parts.tolist(), strict=True):
                self._table.bits[index] = (self._table.bits.get(index, 0) + part) % fingerprint.BIT_DIGESTS

        arrays, each, (_, height, width) = self._arrays, max(1, tile.itemsize // 2), tile.shape
        right = self._weights.words(COLUMNS, column * each, width * each)
        by_row = arrays.weighted_sums(arrays.viewed(tile, word_dtype(tile)), right)
        self._outbox.send(arrays.weighted_sums(by_row, self._weights.words(ROWS, row, height)), add)

    def read_signs(self, index: int, tensor: Tensor) -> None:
        """As `fingerprint.digest_of_signs`."""
        for column, _, tiles in stripes(tensor, Cost(9)):
            for row, tile in tiles:
                counts = (tile > 0).sum(-1)
                self._add_digests([index], (counts if column else counts + 1)[None], row)

    def placed_sketch(self, shard: Tensor, placement: Placement) -> Tensor:
        """Added to those of the other shards, it is the sketch of the whole."""
        arrays, rows, total = self._arrays, placement.rows(), 0
        cost, of_values, of_sums = self._plan(arrays.dtype(shard), len(rows))
        for column, count, tiles in stripes(shard, cost):
            right = self._weights.floats(COLUMNS, placement.start[-1] + column, count)[:, 1:]
            for row, tile in tiles:
                own = rows[row : row + tile.shape[0]]
                if own[-1] - own[0] == len(own) - 1:
                    left = self._weights.floats(ROWS, int(own[0]), len(own))
                else:
                    left = self._weights.floats_at(ROWS, own)
                total = total + of_sums(left[:, 1:].swapaxes(0, 1), of_values(arrays.cast(tile, "float32"), right))
        sketch: Tensor = total * weights.SCALE**2
        return sketch.reshape(-1)
