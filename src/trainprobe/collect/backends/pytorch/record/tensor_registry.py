"""Which recorded tensor a live tensor is, so that each is fingerprinted once."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trainprobe import devices
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.backends.pytorch.internals import LOCAL_SHARD, storage_id, undisturbed, version
from trainprobe.collect.backends.pytorch.record import quantised
from trainprobe.devices.device import Device
from trainprobe.store.run.schema import Role, TensorRow

_SOURCES = (Role.PARAMETER, Role.BUFFER, Role.INPUT)
_WRITES = 63
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


@dataclasses.dataclass(slots=True, eq=False)
class Memory:
    """What is known about one storage."""

    # A weak reference frees the data but pins the storage's address, so the address is a safe key.
    # One to the tensor itself would make torch.utils.swap_tensors fail.
    pin: StorageWeakRef
    views: dict[Any, tuple[int, int | None]] = dataclasses.field(default_factory=dict)  # tensor, version
    fingerprints: dict[Any, int] = dataclasses.field(default_factory=dict)
    writes: tuple[int, ...] = ()  # the latest results written into it
    uninitialised: bool = False
    computed: bool = False
    is_batch: bool = False
    unrecorded: bool = False  # holds a result of a pass that was not recorded, or what the script made of one
    is_new: bool = False  # made in this step, by the script or for a module, and maybe waiting for its initialiser
    is_weight: bool = False  # for a module
    is_arriving: bool = False  # a copy from a device may not have landed yet
    is_exposed: bool = False  # its address was taken, so a kernel may write it at any time
    is_void: bool = False  # it stands in for a result that was freed, or was computed from such a one
    is_scaled_loss: bool = False  # it goes by the number of the loss without its scale
    exchanges: int = 0  # the collectives that are writing it now
    gradients: int = 0  # how many weights' gradients lie in it
    name: str = ""

    def written(self, number: int) -> None:
        self.writes = (*self.writes[-_WRITES - self.gradients :], number)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a distributed tensor that this rank holds."""
    if type(tensor) in PLAIN_TENSORS:
        return tensor
    tensor = getattr(tensor, LOCAL_SHARD, tensor)
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    with torch.no_grad():
        tensor.trigger_wait()  # a functional collective's result holds garbage until then
    return tensor.elem


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    cls = type(tensor)
    if cls not in PLAIN_TENSORS:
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


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's values of a tensor that has a `Memory`, as a plain tensor."""
    data: torch.Tensor | None = tensor
    if type(tensor) not in PLAIN_TENSORS and _is_wrapper(data := local(tensor)):
        with undisturbed():
            data = quantised.decoded(data)
    return data if data is None or data.is_cpu or data.is_cuda else _device_of(data.device).in_plain_format(data)


@functools.cache
def _device_of(device: torch.device) -> Device:
    return devices.by_type(device.type)


def readable(tensor: torch.Tensor) -> bool:
    return _storage(tensor) is not None


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return tensor.storage_offset(), tuple(tensor.shape), strides, tensor.dtype, tensor.is_conj()


class TensorRegistry:
    """The tensors of one step. It holds none of them alive."""

    def __init__(self, previous: dict[int, Memory]) -> None:
        self.rows: list[TensorRow] = []
        self.fingerprints = Fingerprints()
        self.boundaries: set[int] = set()  # the tensors whose marginals are kept
        self.unreadable: set[str] = set()  # the classes of wrappers whose values are not known
        self._memories: dict[int, Memory] = {}
        self._previous = previous

    def computed_memories(self) -> dict[int, Memory]:
        """What the next step needs to tell a carried tensor from a new batch."""
        alive = {**self._previous, **self._memories}.items()
        kept = ((key, memory) for key, memory in alive if memory.computed and not memory.pin.expired())
        return {key: Memory(memory.pin, computed=True, unrecorded=memory.unrecorded) for key, memory in kept}

    def release(self) -> None:
        self.rows, self.fingerprints, self._memories, self._previous = [], Fingerprints(), {}, {}

    def rename(self, names: dict[str, str]) -> None:
        for row in self.rows:
            row.name = names.get(row.name, row.name) if row.name else ""
        for memory in self._memories.values():
            memory.name = names.get(memory.name, memory.name) if memory.name else ""

    def memory(self, tensor: torch.Tensor) -> Memory | None:
        """None for a tensor whose data cannot be read."""
        if type(tensor) in PLAIN_TENSORS:
            storage = _storage(tensor)
        else:
            storage = _storage(tensor := local(tensor))
            if storage is None and _is_wrapper(tensor) and (data := quantised.payload(tensor)) is not None:
                storage = _storage(data)
        return None if storage is None else self._memories.get(storage_id(storage)) or self._memory_of(storage)

    def regrown(self, storage: torch.UntypedStorage) -> None:
        """FSDP gives a released parameter's storage new memory, which holds garbage until it is gathered into."""
        memory = self._memory_of(storage)
        self.invalidate(memory)
        memory.uninitialised = True

    def _memory_of(self, storage: torch.UntypedStorage) -> Memory:
        if (memory := self._memories.get(key := storage_id(storage))) is None:
            earlier = self._previous.pop(key, None)
            memory = self._memories[key] = earlier or Memory(StorageWeakRef(storage))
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

    def add(
        self,
        tensor: torch.Tensor,
        memory: Memory | None,
        role: Role,
        call: int = -1,
        source: torch.Tensor | None = None,
    ) -> int:
        """Record the tensor as it is now, or as it will be once `source` has been copied into it."""
        data, number, fingerprint, name = local(tensor), len(self.rows), -1, ""
        if memory is None:
            unshaped = data.is_nested or isinstance(data, torch.nn.parameter.UninitializedTensorMixin)
            shape = () if unshaped else tuple(data.shape)
        else:
            layout, seen = _layout(data), version(data)
            memory.views[layout], shape = (number, seen), layout[1]
            if role is not Role.UNREAD and source is None:
                fingerprint = self._fingerprint(data, memory, layout, seen)
            elif role is not Role.UNREAD and source is not None:
                fingerprint = self.fingerprints.add(source)
            memory.is_batch |= role is Role.INPUT
            if role is not Role.VIEW:
                name, memory.computed = memory.name, memory.computed if role is Role.UNREAD else role not in _SOURCES
        dtype = dtype_name(data.dtype)
        if type(data) not in PLAIN_TENSORS and _is_wrapper(data):
            dtype = quantised.stored_dtype(data) or dtype
            if fingerprint < 0 and role is not Role.UNREAD and not (data.is_nested or data.is_meta):
                self.unreadable.add(type(data).__name__)
        role = Role.UNREAD if fingerprint < 0 else role
        self.rows.append(TensorRow(role, dtype, shape, tensor.requires_grad, fingerprint, call, name))
        return number

    def add_boundary(self, number: int, tensor: torch.Tensor) -> None:
        """For what is the same in every layout: what enters and leaves a module, a weight, and their gradients."""
        if number >= 0 and number not in self.boundaries:
            self.boundaries.add(number)
            if (fingerprint := self.rows[number].fingerprint) >= 0 and (data := self.values(tensor)) is not None:
                self.fingerprints.add_marginals(fingerprint, data)

    def add_sample(self, values: torch.Tensor, dtype: torch.dtype, call: int = -1) -> int:
        """`dtype` is that of the tensor from which the values were taken. Nothing may change them later."""
        fingerprint = self.fingerprints.add(values, is_own=True)
        self.rows.append(TensorRow(Role.SAMPLE, dtype_name(dtype), tuple(values.shape), False, fingerprint, call))
        return len(self.rows) - 1

    def values(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if they cannot be read now."""
        memory = self.memory(tensor)
        return None if memory is None or memory.is_arriving or memory.is_void else values_of(tensor)

    def is_unchanged(self, number: int, tensor: torch.Tensor) -> bool:
        """False also where only `read_again` can tell."""
        is_plain = type(tensor) in PLAIN_TENSORS and tensor.is_cpu
        return is_plain and self.fingerprints.is_unchanged(self.rows[number].fingerprint, tensor)

    def read_again(self, tensor: torch.Tensor, memory: Memory) -> int:
        """A new fingerprint, or -1, which no tensor has yet."""
        memory.fingerprints.clear()
        data = local(tensor)
        return self._fingerprint(data, memory, _layout(data), version(data))

    def _fingerprint(self, tensor: torch.Tensor, memory: Memory, layout: tuple[Any, ...], seen: int) -> int:
        if memory.is_arriving or memory.is_void:
            return -1
        offset, shape, strides, dtype, is_conj = layout
        is_matrix = shape and strides is None and not (is_conj or tensor.is_neg())
        # Reshaping the leading axes leaves the matrix as it is.
        key = (offset, math.prod(shape), shape[-1], dtype, seen) if is_matrix else None
        if (fingerprint := memory.fingerprints.get(key)) is None:
            fingerprint = -1 if (data := values_of(tensor)) is None else self.fingerprints.add(data)
            if key is not None:
                memory.fingerprints[key] = fingerprint
        return fingerprint
