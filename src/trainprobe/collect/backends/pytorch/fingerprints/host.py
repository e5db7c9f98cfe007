"""The quick way for large float tensors in host memory, where a look at a value costs nothing."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints.arrays import extreme_limit, to_numpy
from trainprobe.collect.fingerprints.table import matrix_shape
from trainprobe.collect.fingerprints.tiles import row_tiles
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, NORM, ROWS, SAFE_MAGNITUDES, SKETCH, WIDTH

TILE = 1 << 17  # elements for each thread: the passes after the first find them in the cache
LONGEST = 1 << 18  # a longer side has too many weights to keep, and is read in blocks
BLOCK = 1 << 15
_MEMORY = ctypes.c_char * (1 << 48)  # one type for every size: ctypes keeps each that is made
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


def _float_tiles(tensor: torch.Tensor, *, is_one_pass: bool = False) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each as a matrix in float32, and as it was."""
    width = tensor.shape[-1]
    most_rows = max(_LEAST_ROWS, TILE * torch.get_num_threads() // width)
    if tensor.is_contiguous() and tensor.dtype == torch.float32:
        matrix = tensor.view(-1, width)
        for tile in [matrix] if is_one_pass or len(matrix) <= most_rows else matrix.split(most_rows):
            yield tile, tile
        return
    buffer = torch.empty(min(most_rows, tensor.numel() // width), width, dtype=torch.float32, device="cpu")
    for _, piece in row_tiles(tensor.view(-1, width) if tensor.is_contiguous() else tensor, most_rows):
        yield buffer[: piece.numel() // width].view(piece.shape).copy_(piece).view(-1, width), piece


def read(tensor: torch.Tensor, out: NDArray[np.float32]) -> tuple[NDArray[np.float32], int] | None:
    """Fills the fingerprint, and returns the two marginals of rows and the `checksum`.

    None if a value is special, or far from 1.
    """
    height = tensor.numel() // tensor.shape[-1]
    limit = min(extreme_limit(tensor.dtype), SAFE_MAGNITUDES[1])
    sketch, (sums, squares), absmax = np.zeros(SKETCH), np.zeros((2, marginals.cells(height))), 0.0
    is_in_order, total = tensor.shape[-1] <= LONGEST or height == 1, 0
    for row, column, block in _blocks(tensor):
        right, products, norms, bounds = _weights(COLUMNS, column, block.shape[-1]), [], [], []
        for tile, piece in _float_tiles(block):
            if is_in_order:  # while the tile is in the cache
                own = tile if piece.dtype == torch.float32 else piece.contiguous()
                total = crc32(bytes_of(own), total)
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
    return np.concatenate([sums, np.sqrt(squares)], dtype=np.float32), total if is_in_order else checksum(tensor)


def bytes_of(tensor: torch.Tensor) -> Any:
    """Of a contiguous tensor. NumPy's view of it would forbid resizing its storage."""
    address, size = tensor.data_ptr(), tensor.numel() * tensor.element_size()
    return memoryview(_MEMORY.from_address(address))[:size] if address else bytes(size)  # autograd's zeros have no data


def checksum(tensor: torch.Tensor) -> int:
    """The CRC-32 of its elements' bytes, in the order of their indices."""
    if tensor.is_contiguous():
        return crc32(bytes_of(tensor))
    total = 0
    for _, piece in row_tiles(tensor, max(_LEAST_ROWS, TILE * torch.get_num_threads() // tensor.shape[-1])):
        copy = piece.contiguous()
        total = crc32(bytes_of(copy), total)
    return total


def column_marginal(tensor: torch.Tensor) -> NDArray[np.float32]:
    width = tensor.shape[-1]
    cells = np.zeros(marginals.cells(width))
    for row, column, block in _blocks(tensor):
        height, count = matrix_shape(block.shape, block.numel())
        left, total = _weights(ROWS, row, height)[-1], torch.zeros(count, dtype=torch.float32, device="cpu")
        for tile, _ in _float_tiles(block, is_one_pass=True):
            total.addmv_(tile.t(), left[: len(tile)])
            left = left[len(tile) :]
        marginals.add_to_cells(cells, to_numpy(total), range(column, column + count), width)
    return cells.astype(np.float32)
