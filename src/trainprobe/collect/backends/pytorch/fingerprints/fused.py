"""Launching the Triton kernels, on a device where they have been seen to give the right answer."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints.arrays import TorchArrays, extreme_limit, stream_getter
from trainprobe.collect.fingerprints.outbox import Outbox
from trainprobe.collect.fingerprints.table import FingerprintTable
from trainprobe.collect.fingerprints.weights import signed
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import SAFE_MAGNITUDES, SKETCH

_DTYPES = {getattr(torch, name) for name in "float32 bfloat16 float16 int64 int32 int16 int8 uint8 bool".split()}
_TILE, _FLAT_TILE, _FEW_ROWS = (4, 256), (1, 1024), 4
_PROGRAMS = 512  # enough to fill a GPU twice
OPTIONS = {"enable_fp_fusion": True}
_AXES = 3  # over which the kernel numbers the rows


class Plan(NamedTuple):
    """The launches for one layout."""

    grids: tuple[tuple[int, int], tuple[int]]
    reading: tuple[int, ...]
    adding: tuple[int, ...]
    tile: tuple[int, int]
    work: int  # floats
    cells: int


@functools.lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], strides: tuple[int, ...], results: int) -> Plan | None:
    """None if the rows lie along too many axes that do not join."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape[:-1], strides, strict=False):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length > 1:
            axes.append((length, stride))
    if len(axes) > _AXES:
        return None
    lengths, row_strides = zip(*[(1, 0)] * (_AXES - len(axes)), *axes, strict=True)
    sides = math.prod(lengths), shape[-1]
    tile = _FLAT_TILE if sides[0] < _FEW_ROWS else _TILE
    band = [max(marginals.stretch(side), own) for side, own in zip(sides, tile, strict=True)]
    runs = [min(marginals.stretch(side), own) for side, own in zip(sides, tile, strict=True)]
    row_bands, column_bands = (-(-side // own) for side, own in zip(sides, band, strict=True))
    bands_each = -(-row_bands // (_PROGRAMS // column_bands))
    groups, cells = -(-row_bands // bands_each), [marginals.cells(side) for side in sides]
    bands = band[0].bit_length() - 1, band[1], row_bands, bands_each * band[0]
    return Plan(
        grids=((column_bands, groups), (max(results, *cells),)),
        reading=(*sides, *lengths[1:], *row_strides, strides[-1], *bands, len(axes) > 1),
        adding=(column_bands, groups, row_bands, *cells, *runs),
        tile=tile,
        work=column_bands * (groups * (results + tile[1]) + 2 * row_bands * tile[0]),
        cells=2 * cells[0] + cells[1],
    )


class Fused:
    """Triton may be missing, may not serve the device, or may fail to compile. Then `read` declines."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.problem = ""  # why it is not used
        self._failed: set[torch.dtype] = set()
        try:
            self._kernels: Any = importlib.import_module(f"{__package__}.kernels")
            self._results: int = self._kernels.RESULTS.value
            self._try()
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"

    def _try(self) -> None:
        values = np.sin(np.arange(9 * 300, dtype=np.float32)).reshape(9, 300)
        values[3, 5], values[8, 299] = np.nan, -np.inf
        # Waiting for the whole device could wait for a receive whose send this rank has yet to make.
        arrays = TorchArrays(self._device, stream_getter(self._device)())
        table, limit = FingerprintTable(), extreme_limit(torch.float32)
        outbox, found, expected = Outbox(arrays), table.new(), table.new()
        self._launch(table, found, arrays.upload(values), outbox)
        outbox.deliver()
        fingerprint.fingerprint_into(values, limit, table.rows[expected])
        is_close = np.allclose(table.rows[found], table.rows[expected], rtol=1e-5, atol=1e-3)
        if not is_close or table.bits[found] != fingerprint.bit_digest(values.view(np.int16)):
            raise ArithmeticError("the kernel gives a wrong fingerprint on this device")

    def read(self, table: FingerprintTable, index: int, tensor: torch.Tensor, outbox: Outbox) -> bool:
        if self.problem or tensor.dtype not in _DTYPES or tensor.dtype in self._failed:
            return False
        try:
            return self._launch(table, index, tensor, outbox)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:  # each dtype is compiled when it first comes
            self._failed.add(tensor.dtype)
            return False

    def _launch(self, table: FingerprintTable, index: int, tensor: torch.Tensor, outbox: Outbox) -> bool:
        if (launches := plan(tensor.shape, tensor.stride(), self._results)) is None:
            return False
        work = torch.empty(launches.work, dtype=torch.float32, device=self._device)
        out = torch.empty(self._results + launches.cells, dtype=torch.float32, device=self._device)
        limit, data = extreme_limit(tensor.dtype), tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        with getattr(torch, self._device.type).device(self._device):  # Triton launches on the current one
            self._kernels.read_tiles[launches.grids[0]](data, work, *launches.reading, limit, *launches.tile, **OPTIONS)
            self._kernels.add_up[launches.grids[1]](work, out, *launches.adding, *launches.tile, **OPTIONS)
        outbox.send(out, functools.partial(self._arrived, table, index, tensor.is_floating_point()))
        return True

    def _arrived(self, table: FingerprintTable, index: int, is_float: bool, values: NDArray[np.float32]) -> None:
        row, far = table.rows[index], self._kernels.FAR.value
        absmax, squares, of_large, of_small, nans, infs, special, pattern, *parts = values[
            SKETCH : self._results
        ].tolist()
        norm = math.sqrt(squares)
        if is_float and not SAFE_MAGNITUDES[0] < absmax < SAFE_MAGNITUDES[1]:
            norm = math.sqrt(of_large) * far if absmax > 1 else math.sqrt(of_small) / far
        with np.errstate(all="ignore"):
            row[:SKETCH], row[SKETCH:] = values[:SKETCH], (norm, absmax, nans, infs, special - nans - infs, pattern)
        digest = sum(int(part) << 8 * place for place, part in enumerate(parts))
        if is_float:
            table.bits[index] = digest % fingerprint.BIT_DIGESTS
        else:
            table.digests[index] = signed(digest)
        table.marginals[index] = values[self._results :]


fused_on = functools.cache(Fused)
