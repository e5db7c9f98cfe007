"""Which recorded tensor a live tensor is, so that each is fingerprinted once."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from mindspore import Tensor
from numpy.typing import NDArray

from trainprobe.collect.backends.mindspore import values
from trainprobe.collect.backends.mindspore.fingerprints import Fingerprints
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import Fingerprinted
from trainprobe.store.run.schema import Role, TensorRow

_SOURCES = (Role.PARAMETER, Role.BUFFER, Role.INPUT)
_WRITES = 64


@dataclasses.dataclass(slots=True)
class Entry:
    """A live tensor's record. While the tensor lives, the address of its storage is its own."""

    reference: weakref.ref[Tensor]
    number: int
    storage: int
    since: int  # how many tensors had been recorded; a later write to the storage outdates it
    scale: float = 1.0  # the tensor is this many times what is recorded: a loss scale


def _storage(tensor: Tensor) -> int:
    """0 where it cannot be told."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # before 2.7, and for a tensor that no operator has used yet
        return 0


def _layout(tensor: Tensor, storage: int) -> Hashable:
    """Tensors with one layout are one matrix: reshaping the leading axes leaves it as it is."""
    shape = tensor.shape
    arrangement = (tensor.size, shape[-1:]) if tensor.is_contiguous() else (shape, tuple(tensor.stride()))
    return storage, tensor.storage_offset(), arrangement, tensor.dtype


class TensorRegistry:
    """The tensors of one step. It holds none of them alive."""

    def __init__(self, carried: dict[int, weakref.ref[Tensor]]) -> None:
        self.rows: list[TensorRow] = []
        self._carried = carried
        self._entries: dict[int, Entry] = {}
        self._layouts: dict[Hashable, Entry] = {}
        self._writes: dict[int, list[int]] = {}  # by storage; MindSpore raises no version when it writes in place
        self._fingerprints = Fingerprints()
        self.boundaries: set[int] = set()  # the tensors whose marginals are kept
        self._divisors: dict[int, float] = {}  # by fingerprint
        self.scales: dict[int, float] = {}  # by number: the loss scale that was divided out of it
        self._replacements: dict[int, int] = {}  # by fingerprint: that of what a follower has put in its memory
        self.has_scales = False
        self.elements = 0  # of all that has been read

    def entry(self, tensor: Tensor, *, by_memory: bool = True) -> Entry | None:
        entry = self._entries.get(id(tensor))
        if entry is not None and entry.reference() is tensor:
            return entry
        # The same data may come back from C++ as another Python object.
        if by_memory and values.is_readable(tensor) and (storage := _storage(tensor)):
            twin = self._twin(_layout(tensor, storage))
            if twin is not None and self.rows[twin.number].shape == tensor.shape:
                return self.bind(tensor, twin.number, storage, scale=twin.scale)
        return None

    def _twin(self, layout: Hashable) -> Entry | None:
        twin = self._layouts.get(layout)
        is_valid = twin is not None and twin.reference() is not None and not self.writes_since(twin)
        return twin if is_valid and twin is not None and twin.storage else None

    def known(self, tensor: Tensor) -> int:
        """The number of this very object's record if that is still true, or -1."""
        entry = self._entries.get(id(tensor))
        return entry.number if entry and entry.reference() is tensor and not self.writes_since(entry) else -1

    def writes_since(self, entry: Entry) -> list[int]:
        writes = self._writes.get(entry.storage)
        return [number for number in writes if number >= entry.since] if writes else []

    def is_computed(self, tensor: Tensor) -> bool:
        entry = self.entry(tensor)
        return self.is_carried(tensor) if entry is None else self.rows[entry.number].role is not Role.INPUT

    def is_carried(self, tensor: Tensor) -> bool:
        return id(tensor) in self._carried and self._carried[id(tensor)]() is tensor

    def carried(self) -> dict[int, weakref.ref[Tensor]]:
        """What the next step needs to tell a tensor that this one made from a new batch."""
        made = {key: e.reference for key, e in self._entries.items() if self.rows[e.number].role not in _SOURCES}
        return {key: reference for key, reference in (self._carried | made).items() if reference() is not None}

    def bind(self, tensor: Tensor, number: int, storage: int | None = None, *, scale: float = 1.0) -> Entry:
        storage = _storage(tensor) if storage is None else storage
        self.has_scales |= scale != 1
        entry = self._entries[id(tensor)] = Entry(weakref.ref(tensor), number, storage, len(self.rows), scale)
        return entry

    def scale_of(self, tensor: Tensor) -> float:
        entry = self._entries.get(id(tensor))
        return entry.scale if entry is not None and entry.reference() is tensor else 1.0

    def divide(self, entry: Entry, scale: float) -> None:
        """It turns out to carry a loss scale."""
        entry.scale = self.scales[entry.number] = scale
        self.has_scales = True
        if (index := self.rows[entry.number].fingerprint) >= 0:
            self._divisors[index] = self._divisors.get(index, 1.0) * scale

    def forget(self, tensor: Tensor) -> None:
        """It has been written, or given other memory."""
        entry = self._entries.pop(id(tensor), None)
        if entry is not None and entry.reference() is tensor:
            entry.storage = 0

    def add(
        self,
        tensor: Tensor,
        role: Role,
        call: int = -1,
        name: str = "",
        *,
        requires_grad: bool,
        written: bool = False,
        scale: float = 1.0,
    ) -> int:
        """Record the tensor as it is now, without the loss `scale` that it carries."""
        number, dtype = len(self.rows), values.dtype_name(tensor.dtype)
        if role is Role.UNREAD or not values.is_readable(tensor):
            self.rows.append(TensorRow(Role.UNREAD, dtype, tensor.shape, requires_grad, -1, call, name))
            self.bind(tensor, number, 0)
            return number
        storage = _storage(tensor)
        if written and storage:
            self._writes[storage] = [*self._writes.get(storage, [])[-_WRITES:], number]
        layout = _layout(tensor, storage) if storage else None
        scale = scale if is_float(dtype) else 1.0
        if (twin := self._twin(layout)) is not None and twin.scale != scale:
            twin = None
        index = self.rows[twin.number].fingerprint if twin else self._fingerprints.add(tensor)
        index = self._replacements.get(index, index)
        self.elements += 0 if twin else tensor.size
        self.rows.append(TensorRow(role, dtype, tensor.shape, requires_grad, index, call, name))
        entry = self.bind(tensor, number, storage, scale=scale)
        if scale != 1 and twin is None:
            self.divide(entry, scale)
        elif scale != 1:
            self.scales[number] = scale
        if storage and (twin is None or self.rows[twin.number].shape != tensor.shape):
            self._layouts[layout] = entry
        return number

    def add_replacement(self, number: int, tensor: Tensor) -> int:
        """A row for what a follower has written into it. The tensor keeps its number."""
        row = self.rows[number]
        index = self._replacements[row.fingerprint] = self._fingerprints.add(tensor)
        if row.fingerprint in self._divisors:
            self._divisors[index] = self._divisors[row.fingerprint]
        self.rows.append(TensorRow(Role.CARRIED, row.dtype, row.shape, row.requires_grad, index))
        return len(self.rows) - 1

    @staticmethod
    def is_same(tensor: Tensor, other: Tensor) -> bool:
        storage = _storage(tensor)
        if not storage or storage != _storage(other) or tensor.shape != other.shape:
            return tensor is other
        return _layout(tensor, storage) == _layout(other, storage)

    def shares_memory(self, tensor: Tensor, others: Sequence[tuple[Any, Tensor]]) -> bool:
        storage = _storage(tensor)
        entries = (self._entries.get(id(other)) for _, other in others)
        return bool(storage) and any(entry is not None and entry.storage == storage for entry in entries)

    def add_values(
        self, array: NDArray[Any], role: Role, dtype: str, call: int = -1, whole: Tensor | None = None
    ) -> int:
        """Nothing may change the array later. If it was taken of a `whole` tensor, it gets the digest of that."""
        self._fingerprints.add_values(index := self._fingerprints.new(), array, values.extreme_limit(dtype))
        if whole is not None:
            self._fingerprints.add_whole_digest(index, whole)
        elif array.dtype.kind == "f":
            self._fingerprints.add_checksum(index, array)
        self.rows.append(TensorRow(role, dtype, array.shape, False, index, call))
        return len(self.rows) - 1

    def add_boundary(self, number: int, tensor: Tensor) -> None:
        """For what is the same in every layout: what enters and leaves a cell, a weight, and their gradients."""
        self.boundaries.add(number)
        if (index := self.rows[number].fingerprint) >= 0:
            self._fingerprints.add_marginals(index, tensor)

    def add_signs(self, number: int, tensor: Tensor) -> None:
        if (index := self.rows[number].fingerprint) >= 0 and tensor.shape and tensor.size:
            self._fingerprints.add_signs(index, tensor)

    def largest(self, number: int) -> float:
        index = self.rows[number].fingerprint
        return self._fingerprints.largest(index) / self._divisors.get(index, 1.0) if index >= 0 else 0.0

    def is_zero(self, number: int) -> bool:
        self._fingerprints.settle()
        return not self._fingerprints.rows[self.rows[number].fingerprint].any()

    def collect(self) -> Fingerprinted:
        indices = [row.fingerprint for row in self.rows]
        divisors = {number: self._divisors[index] for number, index in enumerate(indices) if index in self._divisors}
        return self._fingerprints.collect(indices, self.boundaries, divisors)
