"""The marginals of PyTorch tensors, computed where the tensor lives."""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints import CHUNK, NUMPY_SIZE, chunks, from_numpy, sketched, to_numpy
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_autocast
from trainprobe.numerics import marginals
from trainprobe.numerics.fingerprint import COLUMNS, ROWS, SKETCH


@functools.lru_cache(maxsize=128)
def _weights(stream: int, count: int, device: torch.device) -> torch.Tensor:
    return from_numpy(marginals.weights(stream, count), device)


def _added_up(values: torch.Tensor) -> torch.Tensor:
    by = marginals.stretch(len(values))
    return values if by == 1 else torch.nn.functional.pad(values, (0, -len(values) % by)).view(-1, by).sum(1)


def on_device(tensor: torch.Tensor, chunk: int, by_row: NDArray[np.float32] | None = None) -> torch.Tensor:
    """The three marginals, end to end. Never reads a value on the host. The fingerprint may have left the first two."""
    width = tensor.shape[-1]
    height = tensor.numel() // width
    left, right = _weights(ROWS, height, tensor.device), _weights(COLUMNS, width, tensor.device)
    rows, squares, columns = torch.zeros(2 * height + width, dtype=torch.float32, device=tensor.device).split(
        [height, height, width]
    )
    if by_row is not None:
        rows, squares = from_numpy(by_row, tensor.device)
    for row, column, piece in chunks(tensor, chunk):
        matrix = sketched(piece, torch.float32)
        down, across = slice(row, row + matrix.shape[0]), slice(column, column + matrix.shape[1])
        if by_row is None:
            rows[down] += torch.mv(matrix, right[across])
            squares[down] += torch.linalg.vector_norm(matrix, dim=1).square()
        columns[across] += torch.mv(matrix.t(), left[down])
    return torch.cat([_added_up(rows), _added_up(squares).sqrt(), _added_up(columns)])


class StepMarginals:
    """By fingerprint. Those on an accelerator stay there until `collect`."""

    def __init__(self) -> None:
        self._found: dict[int, NDArray[np.float32] | torch.Tensor] = {}

    def add(self, fingerprint: int, tensor: torch.Tensor, by_row: NDArray[np.float32] | None = None) -> None:
        if fingerprint in self._found or tensor.numel() <= SKETCH or tensor.is_complex():
            return  # a small tensor is stored whole
        with undisturbed():
            tensor = tensor.detach().resolve_neg()
            if tensor.is_cpu and tensor.numel() <= NUMPY_SIZE:
                self._found[fingerprint] = np.concatenate(
                    marginals.marginals_of(to_numpy(sketched(tensor, torch.float32).clone()))
                )
                return
            with without_autocast():
                self._found[fingerprint] = on_device(tensor, CHUNK, by_row)

    def collect(self) -> dict[int, NDArray[np.float32]]:
        by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
        found = {}
        for fingerprint, values in self._found.items():
            if isinstance(values, torch.Tensor):
                by_device.setdefault(values.device, {})[fingerprint] = values
            else:
                found[fingerprint] = values
        for waiting in by_device.values():
            with undisturbed():
                joined = to_numpy(torch.cat(list(waiting.values())).cpu())
            found |= zip(waiting, np.split(joined, np.cumsum([len(v) for v in waiting.values()])), strict=False)
        return found
