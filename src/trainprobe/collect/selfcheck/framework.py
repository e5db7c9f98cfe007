"""What the checks need of a framework."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from trainprobe.collect.callsite import CallSites
from trainprobe.collect.hooks import Run
from trainprobe.collect.module_tree import ModuleTree
from trainprobe.collect.record.arguments import Arguments
from trainprobe.numerics.dtypes import is_float

Values = NDArray[Any]
Tensor = Any
Array = Any  # of `Framework.arrays`


class Refused(Exception):
    """The job's code raised an error on a call that we made. The message is that error's type."""


class Observer(Protocol):
    """Each method calls `run` once, and returns what the caller is to get."""

    def module_called(self, module: Any, given: Any, run: Run) -> Any: ...

    def operator_called(self, name: str, given: Any, run: Run) -> Any: ...


class Framework(abc.ABC):
    tree: ModuleTree
    arguments: Arguments
    sites: CallSites
    arrays: Any  # `numpy`, or a module with the same names whose arrays stay on the device

    # Tensors.

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.arguments.tensor_type)

    def tensors(self, value: Any) -> list[Tensor]:
        return [tensor for _, tensor in self.arguments.tensors_in(value)]

    def identity(self, tensor: Tensor) -> int:
        """The same for a distributed tensor and for the part of it that this rank holds."""
        return id(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return self.arguments.dtype_name(tensor.dtype)

    def is_real(self, tensor: Tensor) -> bool:
        return is_float(dtype := self.dtype(tensor)) and "complex" not in dtype

    @abc.abstractmethod
    def array(self, tensor: Tensor) -> Array | None:
        """None if it has no dense, real values."""

    @abc.abstractmethod
    def widened(self, array: Array) -> Array:
        """In float32."""

    @abc.abstractmethod
    def constant(self, values: Values, beside: Array) -> Array: ...

    @abc.abstractmethod
    def to_host(self, array: Array) -> Values: ...

    @abc.abstractmethod
    def like(self, values: Values, tensor: Tensor) -> Tensor:
        """With its dtype, on its device."""

    @abc.abstractmethod
    def copy(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """Without a graph."""

    @abc.abstractmethod
    def overwrite(self, tensor: Tensor, source: Tensor) -> None: ...

    @abc.abstractmethod
    def share_memory(self, one: Tensor, other: Tensor) -> bool: ...

    @abc.abstractmethod
    def unseen(self, *, keeps_modes: bool = False) -> AbstractContextManager[object]:
        """For our own arithmetic, which no collector must meet. Nor must autocast, unless it is to be read."""

    @abc.abstractmethod
    def noise(self, tensor: Tensor, seed: int) -> Tensor:
        """Normal draws of its shape, in float32 or wider. The job's generators are left alone."""

    @abc.abstractmethod
    def on_gradient(self, tensor: Tensor, callback: Callable[[Tensor], object]) -> bool:
        """False if it will get none."""

    # Models.

    @abc.abstractmethod
    def forward_of(self, model: Any) -> Callable[..., Any]:
        """For the names of its arguments."""

    @abc.abstractmethod
    def modes(self, model: Any) -> Callable[[], AbstractContextManager[object]]:
        """What brings back the modes in which the job calls it now, such as autocast, without gradients."""

    @abc.abstractmethod
    def generators(self, model: Any) -> Callable[[], bool]:
        """What sets them back to their present state, and tells whether they had drawn."""

    @abc.abstractmethod
    def advance_generators(self) -> None: ...

    @abc.abstractmethod
    def without_dropout(self) -> AbstractContextManager[object]: ...

    @abc.abstractmethod
    def set_training(self, module: Any, is_on: bool) -> None:
        """Of this module alone."""

    @abc.abstractmethod
    def observed(self, observer: Observer, *, poisons: bool) -> AbstractContextManager[None]:
        """With `poisons`, memory that is allocated without values holds NaN."""

    @abc.abstractmethod
    def gradients(self, model: Any, forward: Callable[[], list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each weight's, for fixed gradients of the tensors that `forward` returns."""

    @abc.abstractmethod
    def reloaded(self, holder: Any) -> AbstractContextManager[None]:
        """Saves a model or an optimizer, and afterwards loads it. Raises `Refused` if that cannot be done."""

    # Ranks.

    @abc.abstractmethod
    def most(self, number: int) -> int:
        """The largest that any rank gives. Every rank must ask."""

    @abc.abstractmethod
    def is_sharded(self, model: Any) -> bool:
        """Whether its passes need other ranks."""

    def read(self, tensor: Tensor) -> Values | None:
        return None if (array := self.array(tensor)) is None else self.to_host(array)
