"""Which recorded tensor a live tensor is, so that each is fingerprinted once."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.backends.pytorch.internals import LOCAL_SHARD, storage_id, version
from trainprobe.store.run.schema import Role, TensorRow

_SOURCES = (Role.PARAMETER, Role.BUFFER, Role.INPUT)
_WRITES = 63
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


@dataclasses.dataclass(slots=True)
class Memory:
    """What is known about one storage."""

    # A weak reference frees the data but pins the storage's address, so the address is a safe key.
    # One to the tensor itself would make torch.utils.swap_tensors fail.
    pin: StorageWeakRef
    views: dict[Any, tuple[int, int | None]] = dataclasses.field(default_factory=dict)  # tensor, version
    fingerprints: dict[Any, int] = dataclasses.field(default_factory=dict)
    writes: list[int] = dataclasses.field(default_factory=list)  # the latest results written into it
    uninitialised: bool = False
    computed: bool = False
    unrecorded: bool = False  # holds a result of a pass that was not recorded, or what the script made of one
    is_new: bool = False  # made in this step, by the script or for a module, and maybe waiting for its initialiser
    is_weight: bool = False  # for a module
    name: str = ""

    def written(self, number: int) -> None:
        self.writes = [*self.writes[-_WRITES:], number]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a distributed tensor that this rank holds."""
    if type(tensor) is torch.Tensor:
        return tensor
    tensor = getattr(tensor, LOCAL_SHARD, tensor)
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    with torch.no_grad():
        tensor.trigger_wait()  # a functional collective's result holds garbage until then
    return tensor.elem


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    cls = type(tensor)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        is_lazy = issubclass(cls, torch.nn.parameter.UninitializedTensorMixin)
        if is_lazy or cls.__torch_dispatch__ is not _PLAIN_DISPATCH:
            return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    try:
        storage = tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # a functorch wrapper
        return None
    # FSDP shrinks the storage under a parameter that it has released.
    return storage if storage.nbytes() or not tensor.numel() else None


def readable(tensor: torch.Tensor) -> bool:
    return _storage(tensor) is not None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return tensor.storage_offset(), tensor.shape, strides, tensor.dtype, tensor.is_conj()


class TensorRegistry:
    """The tensors of one step. It holds none of them alive."""

    def __init__(self, previous: dict[int, Memory]) -> None:
        self.rows: list[TensorRow] = []
        self.fingerprints = Fingerprints()
        self.boundaries: set[int] = set()  # the tensors whose marginals are kept
        self._memories: dict[int, Memory] = {}
        self._previous = previous

    def computed_memories(self) -> dict[int, Memory]:
        """What the next step needs to tell a carried tensor from a new batch."""
        alive = {**self._previous, **self._memories}.items()
        kept = ((key, memory) for key, memory in alive if memory.computed and not memory.pin.expired())
        return {key: Memory(memory.pin, computed=True, unrecorded=memory.unrecorded) for key, memory in kept}

    def rename(self, names: dict[str, str]) -> None:
        for row in self.rows:
            row.name = names.get(row.name, row.name) if row.name else ""
        for memory in self._memories.values():
            memory.name = names.get(memory.name, memory.name) if memory.name else ""

    def memory(self, tensor: torch.Tensor) -> Memory | None:
        """None for a tensor whose data cannot be read."""
        tensor = local(tensor)
        storage = _storage(tensor)
        return None if storage is None else self._memory_of(storage)

    def regrown(self, storage: torch.UntypedStorage) -> None:
        """FSDP gives a released parameter's storage new memory, which holds garbage until it is gathered into."""
        memory = self._memory_of(storage)
        self.invalidate(memory)
        memory.uninitialised = True

    def _memory_of(self, storage: torch.UntypedStorage) -> Memory:
        memory = self._memories.get(storage_id(storage))
        if memory is None:
            memory = self._previous.pop(storage_id(storage), None) or Memory(StorageWeakRef(storage))
            self._memories[storage_id(storage)] = memory
        return memory

    def lookup(self, tensor: torch.Tensor, memory: Memory | None) -> tuple[int, bool]:
        """The last record of exactly this view, or -1, and whether the data is unchanged since."""
        if memory is None or not memory.views:
            return -1, False
        tensor = local(tensor)
        known, seen_version = memory.views.get(_layout(tensor), (-1, None))
        return known, seen_version == version(tensor)

    def peek(self, tensor: torch.Tensor) -> int:
        known, fresh = self.lookup(tensor, self.memory(tensor))
        return known if fresh else -1

    def largest(self, number: int) -> float:
        index = self.rows[number].fingerprint
        return self.fingerprints.largest(index) if index >= 0 else 0.0

    def bind(self, tensor: torch.Tensor, memory: Memory | None, number: int) -> None:
        if memory is not None:
            tensor = local(tensor)
            memory.views[_layout(tensor)] = number, version(tensor)

    def invalidate(self, memory: Memory | None) -> None:
        """For writes that may not raise the version: `.data`, collectives, fused kernels."""
        if memory is not None:
            memory.views = {layout: (known, None) for layout, (known, _) in memory.views.items()}
            memory.fingerprints.clear()

    def add(self, tensor: torch.Tensor, memory: Memory | None, role: Role, call: int = -1) -> int:
        """Record the tensor as it is now."""
        data = local(tensor)
        if memory is None or role is Role.UNREAD:
            role, fingerprint = Role.UNREAD, -1
        else:
            fingerprint = self._fingerprint(data, memory)
            if role is not Role.VIEW:
                memory.computed = role not in _SOURCES
        unshaped = data.is_nested or isinstance(data, torch.nn.parameter.UninitializedTensorMixin)
        shape = () if unshaped else tuple(data.shape)
        name = memory.name if memory is not None and role is not Role.VIEW else ""
        self.rows.append(TensorRow(role, dtype_name(data.dtype), shape, tensor.requires_grad, fingerprint, call, name))
        self.bind(data, memory, len(self.rows) - 1)
        return len(self.rows) - 1

    def add_boundary(self, number: int, tensor: torch.Tensor) -> None:
        """For what is the same in every layout: what enters and leaves a module, a weight, and their gradients."""
        if number >= 0 and number not in self.boundaries:
            self.boundaries.add(number)
            if (fingerprint := self.rows[number].fingerprint) >= 0:
                self.fingerprints.add_marginals(fingerprint, local(tensor))

    def add_sample(self, values: torch.Tensor, dtype: torch.dtype, call: int = -1) -> int:
        """`dtype` is that of the tensor from which the values were taken. Nothing may change them later."""
        fingerprint = self.fingerprints.add(values, is_own=True)
        self.rows.append(TensorRow(Role.SAMPLE, dtype_name(dtype), (len(values),), False, fingerprint, call))
        return len(self.rows) - 1

    def _fingerprint(self, tensor: torch.Tensor, memory: Memory) -> int:
        if not (tensor.dim() and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            return self.fingerprints.add(tensor)
        # Reshaping the leading axes leaves the matrix as it is.
        key = tensor.storage_offset(), tensor.numel(), tensor.shape[-1], tensor.dtype, version(tensor)
        if key not in memory.fingerprints:
            memory.fingerprints[key] = self.fingerprints.add(tensor)
        return memory.fingerprints[key]
