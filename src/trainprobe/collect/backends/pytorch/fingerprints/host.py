"""The quick way for large float tensors in host memory, where a look at a value costs nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints.arrays import extreme_limit, from_numpy, to_numpy
from trainprobe.collect.fingerprints.tiles import row_tiles
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, NORM, ROWS, SAFE_MAGNITUDES, SKETCH

TILE = 1 << 17  # elements for each thread: the passes after the first find them in its cache
LONGEST = 1 << 18  # a longer side has too many weights to keep
_LEAST_ROWS = 32  # with fewer, reading the weights costs more than reading the tile


@functools.lru_cache(maxsize=128)
def _weights(stream: int, count: int) -> torch.Tensor:
    """A column for each index. The ninth row is the marginal's, and costs the product next to nothing."""
    return from_numpy(np.concatenate([fingerprint.weights(stream, 0, count).T, marginals.weights(stream, count)[None]]))


def _float_tiles(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    width = tensor.shape[-1]
    most_rows = max(_LEAST_ROWS, TILE * torch.get_num_threads() // width)
    if tensor.is_contiguous() and tensor.dtype == torch.float32:
        yield from tensor.view(-1, width).split(most_rows)
        return
    buffer = torch.empty(min(most_rows, tensor.numel() // width), width, dtype=torch.float32, device="cpu")
    for _, piece in row_tiles(tensor.view(-1, width) if tensor.is_contiguous() else tensor, most_rows):
        yield buffer[: piece.numel() // width].view(piece.shape).copy_(piece).view(-1, width)


def read(tensor: torch.Tensor, out: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """Fills the fingerprint, and returns the two marginals of rows. None if a value is special, or far from 1."""
    width = tensor.shape[-1]
    height = tensor.numel() // width
    right, products, norms, bounds = _weights(COLUMNS, width), [], [], []
    for tile in _float_tiles(tensor):
        bounds += torch.aminmax(tile)
        products.append(right @ tile.t())
        norms.append(torch.linalg.vector_norm(tile, dim=1))
    absmax = float(np.abs(to_numpy(torch.stack(bounds))).max())
    if not absmax < min(extreme_limit(tensor.dtype), SAFE_MAGNITUDES[1]) or 0 < absmax < SAFE_MAGNITUDES[0]:
        return None
    by_row, squares = torch.cat(products, 1), np.square(to_numpy(torch.cat(norms)), dtype=np.float64)
    out[:SKETCH] = to_numpy(_weights(ROWS, height)[:-1] @ by_row[:-1].t()).reshape(-1)
    out[NORM], out[ABSMAX] = math.sqrt(squares.sum()), absmax
    sums = [marginals.added_up(values, marginals.stretch(height)) for values in (to_numpy(by_row)[-1], squares)]
    return np.concatenate([sums[0], np.sqrt(sums[1])]).astype(np.float32)


def column_marginal(tensor: torch.Tensor) -> NDArray[np.float32]:
    width = tensor.shape[-1]
    left, total, row = (
        _weights(ROWS, tensor.numel() // width)[-1],
        torch.zeros(width, dtype=torch.float32, device="cpu"),
        0,
    )
    for tile in _float_tiles(tensor):
        total.addmv_(tile.t(), left[row : row + len(tile)])
        row += len(tile)
    return marginals.added_up(to_numpy(total), marginals.stretch(width)).astype(np.float32)
