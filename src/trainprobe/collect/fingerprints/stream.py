"""The fingerprints that are under way on one stream of a device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.collect.fingerprints import tiles
from trainprobe.collect.fingerprints.arrays import Arrays, Tensor
from trainprobe.collect.fingerprints.outbox import BLOCK, Outbox
from trainprobe.collect.fingerprints.portable import Portable, word_dtype
from trainprobe.collect.fingerprints.table import FingerprintTable, matrix_shape
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.numerics.marginals import marginals_of

WAITING = 5 << 20  # bytes of copies on the device
_WIDE_FLOATS = ("float32", "float64")


@dataclasses.dataclass(slots=True)
class _Batch:
    """Copies of tensors of one shape and dtype, which the same few kernels will read together."""

    limit: float
    bytes_each: int
    room: int
    goes_to_host: bool
    indices: list[int] = dataclasses.field(default_factory=list)
    copies: list[Tensor] = dataclasses.field(default_factory=list)


class Stream:
    """All that it holds on the device was made on that stream, and is used on no other."""

    def __init__(self, arrays: Arrays, table: FingerprintTable) -> None:
        self.arrays, self._table = arrays, table
        self.outbox = Outbox(arrays)
        self.portable = Portable(arrays, table, self.outbox)
        self._batches: dict[Hashable, _Batch] = {}
        self._bytes = 0
        self._constants: dict[Hashable, Tensor] = {}

    def constant(self, make: Callable[..., NDArray[Any]], *args: Hashable) -> Tensor:
        """A small array, uploaded once."""
        if (key := (make, *args)) not in self._constants:
            self._constants[key] = self.arrays.upload(make(*args))
        return self._constants[key]

    def add(self, index: int, tensor: Tensor, limit: float, *, is_own: bool = False, only_bits: bool = False) -> None:
        """`is_own` says that nothing will change the tensor. With `only_bits`, the rest may be left out."""
        key = tensor.shape, tensor.dtype, limit
        if (batch := self._batches.get(key)) is None:
            batch = self._batches[key] = self._new_batch(tensor, limit)
        if batch.room < 2 and not batch.goes_to_host:
            if only_bits:
                self.portable.read_bits(index, tensor)
            else:
                self.portable.read(index, tensor, limit)
            return
        batch.indices.append(index)
        batch.copies.append(tensor if is_own else self.arrays.copy(tensor))
        self._bytes += batch.bytes_each
        if len(batch.copies) >= batch.room:
            self._read(batch)
        while self._bytes > WAITING:
            self._read(max(self._batches.values(), key=lambda own: own.bytes_each * len(own.copies)))

    def _new_batch(self, tensor: Tensor, limit: float) -> _Batch:
        size, held = math.prod(tensor.shape), tensor.nbytes + BLOCK
        dtype = self.arrays.dtype(tensor)
        if size <= SKETCH or not (is_float(dtype) or self.arrays.wraps_around("int64")):
            return _Batch(limit, held, min(512, WAITING // held), True)
        needed = self.portable.bytes_needed(dtype, *matrix_shape(tensor.shape, size)) + held
        return _Batch(limit, held, min(tiles.BUDGET // needed, WAITING // held), False)

    def _read(self, batch: _Batch) -> None:
        arrays, indices, stack = self.arrays, batch.indices, self.arrays.stack(batch.copies)
        batch.indices, batch.copies = [], []
        self._bytes -= batch.bytes_each * len(indices)
        shape = tuple(stack.shape[1:])
        if not batch.goes_to_host:
            self.portable.read_stack(indices, stack.reshape(-1, *matrix_shape(shape, math.prod(shape))), batch.limit)
            return

        def arrived(values: NDArray[Any]) -> None:
            for index, own in zip(indices, values.reshape(-1, *shape or (1,)), strict=True):
                self._table.add_values(index, own, batch.limit)
                if dtype in _WIDE_FLOATS:
                    self._table.add_checksum(index, own)
                if own.size > SKETCH:
                    self._table.marginals[index] = np.concatenate(marginals_of(own))

        def bits_arrived(values: NDArray[Any]) -> None:
            for index, own in zip(indices, values.reshape(len(indices), -1), strict=True):
                self._table.add_checksum(index, own)

        dtype = arrays.dtype(stack)
        is_plain = dtype in ("float64", "bool")
        self.outbox.send(stack if is_plain else arrays.cast(stack, "float32" if is_float(dtype) else "int64"), arrived)
        if is_float(dtype) and dtype not in _WIDE_FLOATS and arrays.wraps_around("int32"):
            self.outbox.send(
                arrays.viewed(stack.reshape(-1), word_dtype(stack)), bits_arrived
            )  # a cast may alter a NaN

    def settle(self) -> None:
        with self.arrays.on_stream():
            for batch in self._batches.values():
                if batch.copies:
                    self._read(batch)
            self.outbox.deliver()
