"""The quick way for large float tensors in host memory, where a look at a value costs nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints.arrays import extreme_limit, to_numpy
from trainprobe.collect.fingerprints.table import matrix_shape
from trainprobe.collect.fingerprints.tiles import row_tiles
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, NORM, ROWS, SAFE_MAGNITUDES, SKETCH, WIDTH

TILE = 1 << 19  # elements for each thread: the passes after the first find them in the cache
LONGEST = 1 << 18  # a longer side has too many weights to keep, and is read in blocks
BLOCK = 1 << 15
_LEAST_ROWS = 32  # with fewer, reading the weights costs more than reading the tile


def _new_weights(stream: int, start: int, count: int) -> torch.Tensor:
    """A column for each index. The ninth row is the marginal's, and costs the product next to nothing."""
    weights = torch.empty(WIDTH + 1, count, dtype=torch.float32, device="cpu")
    values = to_numpy(weights)
    values[:-1] = fingerprint.level_bytes(stream, start, start + count).T
    values[:-1] -= np.float32(fingerprint.MIDDLE_LEVEL)
    values[:-1] *= np.float32(fingerprint.LEVEL)
    values[-1] = marginals.weights_from(values[0])
    return weights


_first_weights = functools.lru_cache(maxsize=128)(_new_weights)


def _weights(stream: int, start: int, count: int) -> torch.Tensor:
    return (_new_weights if start else _first_weights)(stream, start, count)


def _blocks(tensor: torch.Tensor) -> Iterator[tuple[int, int, torch.Tensor]]:
    """With their first row and column. Most tensors are one block."""
    height, width = matrix_shape(tensor.shape, tensor.numel())
    if max(height, width) <= LONGEST:
        yield 0, 0, tensor
        return
    tensor, step = tensor.view(height, width) if tensor.is_contiguous() else tensor, BLOCK if width > LONGEST else width
    for column in range(0, width, step):
        for row, block in row_tiles(tensor[..., column : column + step], BLOCK):
            yield row, column, block


def _float_tiles(tensor: torch.Tensor, *, is_one_pass: bool = False) -> Iterator[torch.Tensor]:
    width = tensor.shape[-1]
    most_rows = max(_LEAST_ROWS, TILE * torch.get_num_threads() // width)
    if tensor.is_contiguous() and tensor.dtype == torch.float32:
        matrix = tensor.view(-1, width)
        yield from [matrix] if is_one_pass or len(matrix) <= most_rows else matrix.split(most_rows)
        return
    buffer = torch.empty(min(most_rows, tensor.numel() // width), width, dtype=torch.float32, device="cpu")
    for _, piece in row_tiles(tensor.view(-1, width) if tensor.is_contiguous() else tensor, most_rows):
        yield buffer[: piece.numel() // width].view(piece.shape).copy_(piece).view(-1, width)


def read(tensor: torch.Tensor, out: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """Fills the fingerprint, and returns the two marginals of rows. None if a value is special, or far from 1."""
    height = tensor.numel() // tensor.shape[-1]
    limit = min(extreme_limit(tensor.dtype), SAFE_MAGNITUDES[1])
    sketch, (sums, squares), absmax = np.zeros(SKETCH), np.zeros((2, marginals.cells(height))), 0.0
    for row, column, block in _blocks(tensor):
        right, products, norms, bounds = _weights(COLUMNS, column, block.shape[-1]), [], [], []
        for tile in _float_tiles(block):
            bounds += torch.aminmax(tile)
            products.append(right @ tile.t())
            norms.append(torch.linalg.vector_norm(tile, dim=1))
        if not (absmax := float(np.abs(to_numpy(torch.stack(bounds))).max(initial=absmax))) < limit:
            return None
        by_row = torch.cat(products, 1)
        sketch += to_numpy(_weights(ROWS, row, by_row.shape[1])[:-1] @ by_row[:-1].t()).reshape(-1)
        rows = range(row, row + by_row.shape[1])
        marginals.add_to_cells(sums, to_numpy(by_row)[-1], rows, height)
        marginals.add_to_cells(squares, np.square(to_numpy(torch.cat(norms)), dtype=np.float64), rows, height)
    if 0 < absmax < SAFE_MAGNITUDES[0]:
        return None
    out[:SKETCH], out[NORM], out[ABSMAX] = sketch, math.sqrt(squares.sum()), absmax
    return np.concatenate([sums, np.sqrt(squares)], dtype=np.float32)


def has_row_marginals(tensor: torch.Tensor, known: NDArray[np.float32]) -> bool:
    """Whether it still gives what `read` returned. That takes one pass, where a new fingerprint takes three."""
    height, width = matrix_shape(tensor.shape, tensor.numel())
    sums, (expected, norms) = np.zeros(marginals.cells(height)), known.reshape(2, -1)
    for row, column, block in _blocks(tensor):
        right = _weights(COLUMNS, column, block.shape[-1])[-1]
        by_row = torch.cat([torch.mv(tile, right) for tile in _float_tiles(block, is_one_pass=True)])
        marginals.add_to_cells(sums, to_numpy(by_row), range(row, row + len(by_row)), height)
    return bool((abs(sums - expected) <= 2 * fingerprint.reordering(width) * norms).all())


def column_marginal(tensor: torch.Tensor) -> NDArray[np.float32]:
    width = tensor.shape[-1]
    cells = np.zeros(marginals.cells(width))
    for row, column, block in _blocks(tensor):
        height, count = matrix_shape(block.shape, block.numel())
        left, total = _weights(ROWS, row, height)[-1], torch.zeros(count, dtype=torch.float32, device="cpu")
        for tile in _float_tiles(block, is_one_pass=True):
            total.addmv_(tile.t(), left[: len(tile)])
            left = left[len(tile) :]
        marginals.add_to_cells(cells, to_numpy(total), range(column, column + count), width)
    return cells.astype(np.float32)
