"""Fingerprints and samples of MindSpore's tensors, taken where each tensor lives."""

from __future__ import annotations

import functools
import math
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops
from numpy.typing import NDArray

from trainprobe import devices
from trainprobe.collect.backends.mindspore import values
from trainprobe.collect.backends.mindspore.arrays import MindSporeArrays
from trainprobe.collect.backends.mindspore.internals import no_grad, synchronise
from trainprobe.collect.fingerprints import tiles
from trainprobe.collect.fingerprints.stream import Stream
from trainprobe.collect.fingerprints.table import SMALL, FingerprintTable
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.dtypes import is_float

_ARRAYS = MindSporeArrays()
_positions = functools.lru_cache(maxsize=1024)(fingerprint.sample_indices)


def is_on_accelerator(tensor: Tensor) -> bool:
    return values.current_device() is not devices.CPU and getattr(tensor, "device", "") != "CPU"


def _is_read_in_place(tensor: Tensor) -> bool:
    """Otherwise NumPy reads it: in host memory as it lies, and from an accelerator as a copy."""
    return tensor.size > 0 and is_on_accelerator(tensor) and has_kernels(tensor.dtype)


@functools.cache
def has_kernels(dtype: Any) -> bool:
    """Whether the device gives NumPy's answers for this dtype. Its kernels differ between chips and releases."""
    name = values.dtype_name(dtype)
    if "complex" in name:
        return False
    synchronise()  # an error of the job's is not to be taken for one of ours
    try:
        with no_grad():
            tensor = ops.cast(Tensor(np.abs(np.sin(np.arange(903, dtype=np.float32))).reshape(3, 301) * 99), dtype)
            table, limit, expected = FingerprintTable(), values.extreme_limit(name), values.to_numpy(tensor)
            stream, found, defined = Stream(_ARRAYS, table), table.new(), table.new()
            stream.add(found, tensor, limit)
            stream.settle()
            digest = fingerprint.fingerprint_into(expected, limit, table.rows[defined])
            is_right = np.allclose(table.rows[found], table.rows[defined], rtol=1e-4, atol=1e-1)
            is_right &= table.digests.get(found, 0) == digest
            is_right &= _statistics_in_place(tensor)[1] == expected.max()
            return bool(is_right and (not is_float(name) or _sample_in_place(tensor).size == fingerprint.SKETCH))
    except Exception:  # MindSpore raises several kinds for a missing kernel
        return False


def _sample_in_place(tensor: Tensor) -> NDArray[Any]:
    return values.to_numpy(ops.gather(tensor.reshape(-1), Tensor(_positions(tensor.size)), 0))


def sample(tensor: Tensor) -> NDArray[Any]:
    with no_grad():
        is_in_place = _is_read_in_place(tensor)
        taken = _sample_in_place(tensor) if is_in_place else np.take(values.to_numpy(tensor), _positions(tensor.size))
    return taken if taken.dtype == np.float64 else taken.astype(np.float32)


def _statistics_in_place(tensor: Tensor) -> tuple[float, float, float]:
    found = []
    for *_, stripe in tiles.stripes(tensor, tiles.Cost(9)):
        for tile in (_ARRAYS.cast(tile, "float32") for _, tile in stripe):
            found.append(
                ops.stack([ops.amin(tile), ops.amax(tile), tile.sum(), _ARRAYS.count((tile != tile)[None])[0]])
            )
    least, greatest, sums, nans = ops.stack(found).asnumpy().T.astype(np.float64)
    return (math.nan,) * 3 if nans.any() else (least.min(), greatest.max(), sums.sum() / tensor.size)


def statistics(tensor: Tensor, *, with_mean: bool = True) -> tuple[float, float, float]:
    """The least, the greatest and the mean value. One NaN anywhere makes them NaN."""
    with no_grad(), np.errstate(all="ignore"):
        if _is_read_in_place(tensor):
            return _statistics_in_place(tensor)
        array = values.to_numpy(tensor)
        return float(array.min()), float(array.max()), float(array.mean(dtype="f8")) if with_mean else math.nan


def bounds(tensor: Tensor) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        return np.array(statistics(tensor, with_mean=False)[:2], np.float32)


class Fingerprints(FingerprintTable):
    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[object, Stream] = {}
        self._with_signs: set[int] = set()

    def _stream(self) -> Stream:
        key = getattr(mindspore.runtime.current_stream(), "id", None)
        if key not in self._streams:
            self._streams[key] = Stream(_ARRAYS, self)
        return self._streams[key]

    def add(self, tensor: Tensor) -> int:
        index, limit = self.new(), values.extreme_limit(values.dtype_name(tensor.dtype))
        if _is_read_in_place(tensor):
            with no_grad():
                self._stream().add(index, tensor, limit)
        else:
            array = values.to_numpy(tensor)
            self.add_values(index, array.copy() if array.size <= SMALL else array, limit)
            self._add_host_checksum(index, tensor, array)
        return index

    def _add_host_checksum(self, index: int, tensor: Tensor, array: NDArray[Any]) -> None:
        """NumPy has bfloat16 as the upper halves of float32."""
        if values.dtype_name(tensor.dtype) == "bfloat16":
            self.add_checksum(index, array.reshape(-1).view(np.uint16)[1::2])
        elif array.dtype.kind == "f":
            self.add_checksum(index, array)

    def add_whole_digest(self, sample: int, tensor: Tensor) -> None:
        """Give a few numbers that were taken of a float tensor the digest of all its bits."""
        index = self.stands_for[sample] = self.new()
        if _is_read_in_place(tensor):
            with no_grad():
                self._stream().add(index, tensor, values.extreme_limit(values.dtype_name(tensor.dtype)), only_bits=True)
        else:
            self._add_host_checksum(index, tensor, values.to_numpy(tensor))

    def add_marginals(self, index: int, tensor: Tensor) -> None:
        is_complex = "complex" in values.dtype_name(tensor.dtype)
        if not is_complex and self.needs_marginals(index, tensor.size) and not _is_read_in_place(tensor):
            self.marginals[index] = np.concatenate(marginals.marginals_of(values.to_numpy(tensor)))

    def add_signs(self, index: int, tensor: Tensor) -> None:
        """Give a float tensor a digest of which elements are positive."""
        if not _is_read_in_place(tensor):
            self.digests[index] = fingerprint.digest_of_signs(values.to_numpy(tensor))
        elif index not in self._with_signs:
            self._with_signs.add(index)
            with no_grad():
                self._stream().portable.read_signs(index, tensor)

    def settle(self) -> None:
        if len(self._streams) > 1:
            mindspore.runtime.synchronize()  # the last batches of all streams are read on this one
        with no_grad():
            while self._streams:
                self._streams.popitem()[1].settle()
        super().settle()
