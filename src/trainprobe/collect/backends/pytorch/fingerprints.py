"""Fingerprints of PyTorch tensors, computed where the tensor lives."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe import devices
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_autocast
from trainprobe.numerics import fingerprint, marginals, onebit
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, NORM, ROW, ROWS, SKETCH

NUMPY_SIZE = 1 << 15  # below this, the cost of a call into PyTorch outweighs its speed
CHUNK = 1 << 23  # bounds the copies that a cast or a mask needs; smaller pieces only add calls
_CACHED_WEIGHTS = 1 << 18
_SHORTEST_ROW = 256  # so that what is kept of each row stays under a hundredth of the tensor
_BLOCK_ROWS = 4096
_NUMPY_FLOATS = (torch.float32, torch.float64)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Never for the job's own tensors: it forbids resizing their storage for good, which FSDP does."""
    try:
        return tensor.numpy()
    except RuntimeError:  # a PyTorch built for NumPy 1 beside NumPy 2
        return np.from_dlpack(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor)


def from_numpy(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        dtype = getattr(torch, values.dtype.name)
        host = torch.frombuffer(bytearray(values.tobytes()), dtype=dtype).reshape(values.shape)
        return host.to(device, non_blocking=True)


def reduced_precision(device: str, family: str = "matmul") -> str | None:
    """The narrower type in which this device multiplies float32, if the job allows one."""
    return devices.by_type(device).reduced_precision(torch, family)


@functools.cache
def _limit(dtype: torch.dtype) -> float:
    # An 8-bit float is scaled to fill its range, so its largest values are ordinary ones.
    masks_use_it = dtype.is_floating_point and torch.finfo(dtype).bits > 8
    return fingerprint.extreme_limit(torch.finfo(dtype).max if masks_use_it else math.inf)


def _weights(stream: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """With a column for each index: the BLAS kernels are twice as quick in that order."""
    return from_numpy(fingerprint.weights(stream, start, start + count).T, device)


_cached_weights = functools.lru_cache(maxsize=128)(_weights)


def chunks(tensor: torch.Tensor, limit: int, row: int = 0) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Pieces of the tensor's matrix with their first row and column. Only a piece is ever copied."""
    columns = tensor.shape[-1] if tensor.dim() else 1
    if tensor.numel() <= limit:
        yield row, 0, tensor.reshape(-1, columns)
    elif tensor.dim() == 1:
        for column in range(0, columns, limit):
            yield row, column, tensor[None, column : column + limit]
    else:
        if tensor.is_contiguous():
            tensor = tensor.view(-1, columns)
        slab = tensor.numel() // len(tensor)
        count = max(1, limit // slab)
        for index in range(0, len(tensor), count):
            piece = tensor[index : index + count] if count > 1 else tensor[index]
            yield from chunks(piece, limit, row + index * (slab // columns))


def sketched(piece: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A piece of a tensor that is too large to be stored whole, as floats. Of integers, that is `onebit.code`."""
    if piece.is_floating_point() or piece.dtype == torch.bool:
        return piece.to(dtype)
    wide = piece.long()
    return torch.where(wide.abs() <= 1, wide, wide * onebit.MULTIPLIER < 0).to(dtype)


def _sketch(matrix: torch.Tensor, row: int, column: int) -> torch.Tensor:
    weights = _cached_weights if max(matrix.shape) <= _CACHED_WEIGHTS else _weights
    left = weights(ROWS, row, matrix.shape[0], matrix.device)
    right = weights(COLUMNS, column, matrix.shape[1], matrix.device)
    if matrix.dtype != torch.float32:
        left, right = left.to(matrix.dtype), right.to(matrix.dtype)
    return left @ torch.nn.functional.linear(matrix, right)


@functools.lru_cache(maxsize=128)
def _weights_with_marginal(count: int) -> torch.Tensor:
    """A ninth row costs the product nothing, since it is bound by memory."""
    host = torch.device("cpu")
    return torch.cat([_weights(COLUMNS, 0, count, host), from_numpy(marginals.weights(COLUMNS, count), host)[None]])


def _ordinary_into(tensor: torch.Tensor, out: NDArray[np.float32], by_row: list[NDArray[np.float32]]) -> bool:
    """The quick way for floats in host memory, where a look at a value costs nothing. False if it cannot.

    If the rows lie in order, `by_row` gets each piece's two marginals of rows, which fall out on the way.
    """
    sketch, squares, absmax = np.zeros(SKETCH), 0.0, 0.0
    limit = min(_limit(tensor.dtype), fingerprint.SAFE_MAGNITUDES[1])
    has_rows = tensor.is_contiguous() and _SHORTEST_ROW <= tensor.shape[-1] <= _CACHED_WEIGHTS
    for row, column, piece in chunks(tensor, CHUNK):
        matrix = piece.float()
        dense = matrix.t() if matrix.stride(0) == 1 else matrix
        flat = dense.reshape(-1)
        low, high = torch.aminmax(flat)
        absmax = max(-low.item(), high.item(), absmax)
        if not absmax < limit:
            return False
        if has_rows:
            product = torch.nn.functional.linear(matrix, _weights_with_marginal(matrix.shape[1]))
            norms = to_numpy(torch.linalg.vector_norm(matrix, dim=1))
            by_row.append(np.stack([to_numpy(product)[:, -1], norms * norms]))
            squares += float(by_row[-1][1].sum(dtype=np.float64))
            sketch += to_numpy(_cached_weights(ROWS, row, len(matrix), matrix.device) @ product[:, :-1]).reshape(-1)
        else:
            squares += torch.dot(flat, flat).item()
            sketch += to_numpy(_sketch(matrix, row, column)).reshape(-1)
    if 0 < absmax < fingerprint.SAFE_MAGNITUDES[0]:
        return False
    out[:SKETCH], out[NORM], out[ABSMAX] = sketch, math.sqrt(squares), absmax
    return True


def without_synchronising(tensor: torch.Tensor, chunk: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The fingerprint and digest as tensors on the device. Never reads a value on the host."""
    limit, exact = _limit(tensor.dtype), not tensor.dtype.is_floating_point
    # Under TF32 a float32 product would round the tensor to 10 bits before we saw it.
    dtype = torch.float64 if reduced_precision(tensor.device.type) else torch.float32
    sums, norms, peaks, digests = [], [], [], []
    for row, column, piece in chunks(tensor, chunk):
        matrix = piece.to(dtype)
        special = ~(matrix.abs() < limit)
        nans, infs = matrix.isnan().sum(), matrix.isinf().sum()
        counts = torch.stack([nans, infs, special.sum() - nans - infs]).to(dtype)
        pattern = _sketch(special.to(dtype), row, column)[0, :1]
        matrix = matrix.masked_fill(special, 0)
        peaks.append(matrix.abs().amax())
        if tensor.numel() <= SKETCH:
            sketch = torch.nn.functional.pad(matrix.reshape(-1), (0, SKETCH - tensor.numel()))
        else:
            matrix = sketched(piece, dtype) if exact else matrix
            sketch = _sketch(matrix, row, column).reshape(-1)
        sums.append(torch.cat([sketch, counts, pattern]))
        norms.append(_safe_norm(matrix, peaks[-1]))
        if exact:
            left = from_numpy(fingerprint.integer_weights(ROWS, row, row + len(piece)), piece.device)
            right = fingerprint.integer_weights(COLUMNS, column, column + piece.shape[1])
            digests.append(((piece.long() * from_numpy(right, piece.device)).sum(1) * left).sum())
    total, absmax = torch.stack(sums).sum(0), torch.stack(peaks).amax()
    magnitudes = torch.stack([_safe_norm(torch.stack(norms), absmax), absmax])
    result = torch.cat([total[:SKETCH], magnitudes, total[SKETCH:]]).float()
    return result, torch.stack(digests).sum() if exact else None


def _safe_norm(values: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
    scale = absmax.clamp_min(1e-37)
    return (values / scale).square().sum().sqrt() * scale


class Fingerprints:
    """The fingerprints of one step. Those on an accelerator stay there until `collect`."""

    def __init__(self) -> None:
        # In blocks: small arrays that outlive the big ones around them would fragment the heap.
        self._blocks: list[NDArray[np.float32]] = []
        self._digests: list[int] = []
        self.by_row: dict[int, NDArray[np.float32]] = {}
        self._rows_on_device: dict[torch.device, dict[int, torch.Tensor]] = {}
        self._digests_on_device: dict[torch.device, dict[int, torch.Tensor]] = {}

    def add(self, tensor: torch.Tensor) -> int:
        index = len(self._digests)
        if index == len(self._blocks) * _BLOCK_ROWS:
            self._blocks.append(np.zeros((_BLOCK_ROWS, ROW), np.float32))
        self._digests.append(0)
        if tensor.numel():
            with undisturbed():
                self._compute(tensor.detach() if tensor.requires_grad else tensor, index)
        return index

    def _compute(self, tensor: torch.Tensor, index: int) -> None:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        tensor, out = tensor.resolve_neg(), self._blocks[-1][index % _BLOCK_ROWS]
        dtype = tensor.dtype
        if tensor.is_cpu and tensor.numel() <= NUMPY_SIZE:
            is_narrow = dtype.is_floating_point and dtype not in _NUMPY_FLOATS
            tensor = tensor.float() if is_narrow else tensor.clone()
            self._digests[index] = fingerprint.fingerprint_into(to_numpy(tensor), _limit(dtype), out)
            return
        with without_autocast():
            is_quick = tensor.is_cpu and dtype.is_floating_point and not reduced_precision("cpu")
            by_row: list[NDArray[np.float32]] = []
            if is_quick and _ordinary_into(tensor, out, by_row):
                if by_row:
                    self.by_row[index] = np.concatenate(by_row, 1)
            else:
                row, digest = without_synchronising(tensor, CHUNK)
                self._rows_on_device.setdefault(tensor.device, {})[index] = row
                if digest is not None:
                    self._digests_on_device.setdefault(tensor.device, {})[index] = digest

    def add_signs(self, index: int, tensor: torch.Tensor) -> None:
        """Give a float tensor a digest of which elements are positive: how many, in each row."""
        with undisturbed():
            counts = (tensor.detach() > 0).sum(-1).reshape(-1)
            weights = from_numpy(fingerprint.integer_weights(ROWS, 0, len(counts)), tensor.device)
            self._digests_on_device.setdefault(tensor.device, {})[index] = ((counts + 1) * weights).sum()

    def collect(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """All rows, then one of zeros for tensors that have none. This is the step's one synchronisation."""
        count = len(self._digests)
        rows = np.concatenate([*self._blocks, np.zeros((1, ROW), np.float32)])[: count + 1]
        digests = np.array([*self._digests, 0], np.int64)
        for device in self._rows_on_device:
            if device.type != "cpu":
                getattr(torch, device.type).synchronize(device)  # the rows come from many streams
        pending: list[tuple[NDArray[Any], Any]] = [(rows, self._rows_on_device), (digests, self._digests_on_device)]
        for results, on_device in pending:
            for waiting in on_device.values():
                with undisturbed():
                    results[list(waiting)] = to_numpy(torch.stack(list(waiting.values())).cpu())
        return rows, digests
