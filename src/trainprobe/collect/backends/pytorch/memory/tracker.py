"""What the memory tracker sees of a PyTorch job: operators, modules, backward passes and weights."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.hooks.modes import PlacedMode, is_compiling
from trainprobe.collect.backends.pytorch.memory.history_source import HistorySource
from trainprobe.collect.backends.pytorch.memory.profiler_source import ProfilerSource
from trainprobe.collect.backends.pytorch.names import Names, has_weights, named_weights, owner_of
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.memory.allocation_log import Call, Tag
from trainprobe.collect.memory.tracker import BaseTracker
from trainprobe.collect.patches import Patches
from trainprobe.collect.settings import MemoryOptions
from trainprobe.errors import notify
from trainprobe.store.run.memory import Facts, Origin

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.session import Session

_SITES = CallSites(os.path.dirname(torch.__file__), hides_standard_library=True)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_OWN_CALLS = {"torch.Tensor.backward", "torch.autograd.backward", "torch.autograd.grad"}
_SHARDERS = ("ZeroRedundancyOptimizer", "DistributedOptimizer", "DTensor", "FlatParameter")
_next_sequence: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", lambda: -1)


def _local(tensor: Any) -> Any:
    return tensor if type(tensor) in _PLAIN else getattr(tensor, "_local_tensor", tensor)


def _address(tensor: Any) -> int:
    """Without making a storage object: one more holder of a gradient's would keep autograd from reusing it."""
    try:
        tensor = _local(tensor)
        if type(tensor) not in _PLAIN and type(tensor).__name__ in ("FakeTensor", "FunctionalTensor"):
            return 0  # the compiler's, which warn when they are asked
        return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    except Exception:  # sparse, nested, fake, or inside vmap
        return 0


def _tensors(values: Iterable[Any], depth: int = 2) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth and type(value) in (list, tuple, dict):
            yield from _tensors(value.values() if type(value) is dict else value, depth - 1)


class _Mode(PlacedMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        return self._tracker.operator(func, args, kwargs)


class Tracker(BaseTracker):
    def __init__(self, options: MemoryOptions, session: Session) -> None:
        super().__init__(options, session, _SITES)
        self.source = ProfilerSource()
        self._refresh: Callable[[], None] = lambda: session.interceptors.refresh()
        self._mode = _Mode(self)
        self._names = Names()
        self._patches = Patches()
        self._update: Call | None = None
        self._has_compiled = False
        self._is_paused = False
        self._made: dict[Origin, tuple[int, int, int]] = {}  # the step, and the nodes, of a line's last call
        self._patches.wrap(Module, "__init__", functools.partial(self._before, self._first_module))
        self._patches.wrap(
            torch.autograd.profiler.profile, "_prepare_trace", functools.partial(self._before, self._yield)
        )
        pause, resume = (functools.partial(session.safely, method) for method in (self._pause, self._resume))
        os.register_at_fork(before=pause, after_in_parent=resume)

    def _before(self, notice: Callable[[], None], original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self._session.safely(notice)
            return original(*args, **kwargs)

        return wrapper

    def _first_module(self) -> None:
        if not self._thread and threading.current_thread() is threading.main_thread():
            self.begin()

    def begin(self) -> None:
        if not self.is_on and not self._is_closed:
            if torch.autograd._profiler_enabled():
                raise RuntimeError("the script runs a profiler itself, and a process can run only one")
            if "torch_npu" in sys.modules and torch.npu.is_available() and not self._options.on_host:
                self.source = HistorySource(torch.npu, "npu")
        super().begin()
        self._refresh()

    def _yield(self) -> None:
        if self.is_on and isinstance(self.source, ProfilerSource):
            notify("the script runs a profiler itself, so memory is tracked no further")
            self._session.close(failed=False)

    def _pause(self) -> None:
        """A loader's worker would inherit the profiler, and fill it for good."""
        if self.is_on and not self.backward_depth and threading.get_ident() == self._thread:
            self.is_on, self._is_paused = False, True
            self.source.stop(self.allocation_log)

    def _resume(self) -> None:
        if self._is_paused:
            self.is_on, self._is_paused = True, False
            self.source.start()

    def close(self) -> None:
        self._patches.undo()
        super().close()

    def place_mode(self, on: bool) -> None:
        # A compiled backward pass is compiled when it first runs, and must not meet the mode.
        self._mode.place(on and not (self.backward_depth and self._has_compiled))

    def call_here(self, op: str, phase: str = "", kind: str = "") -> Call:
        return Call(op, *_SITES.current(), phase=phase, kind=kind)

    def operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            name = operator_name(func) if self.is_on else ""
        except Exception:  # an object of another library's that cannot be described
            name = ""
        if not name or name in _OWN_CALLS:
            return func(*args, **kwargs)
        if self._update is not None:  # an optimizer's thousands of calls are one
            try:
                return func(*args, **kwargs)
            except (MemoryError, RuntimeError) as error:
                self._session.safely(self.raised, error)
                raise
        call = self._session.safely(self._operator_call, name, args, kwargs)
        result = self.within(call, lambda: func(*args, **kwargs))
        if call is None:
            return result
        call.made_node = _next_sequence() > call.sequence
        if call.made_node and not self._open_calls and self._folder is not None:
            call.phase = "forward"  # a loss, computed outside the model
            self._made[Origin(call.file, call.line, call.op)] = (
                self.allocation_log.step,
                call.sequence,
                _next_sequence(),
            )
        return result

    def _operator_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(name, *_SITES.current(), sequence=_next_sequence())
        if torch._C._get_tracing_state():
            return call
        tensors = list(_tensors((*args, *kwargs.values())))
        call.reads = list(map(_address, tensors))
        if not self._open_calls and (made := self._made.get(origin := Origin(call.file, call.line, name))):
            step, first, last = made
            nodes = (node for tensor in tensors if hasattr(node := tensor.grad_fn, "_sequence_nr"))
            if step < self.allocation_log.step and any(first <= node._sequence_nr() < last for node in nodes):
                self.extended.add(origin)
        return call

    def module_call(self, module: Module, given: tuple[Any, Any], is_outermost: bool, is_sealed: bool) -> Call:
        is_model = is_outermost and has_weights(module)
        path = self._names.path(module, search=is_model)
        call = self.compiled_call(type(module).__name__) if is_sealed else self.call_here(type(module).__name__)
        call.module, call.sequence, call.is_module = path, _next_sequence(), True
        if is_model or path is not None:
            call.phase = "forward"
        with torch._C.DisableTorchFunction():
            call.reads = [] if torch._C._get_tracing_state() else list(map(_address, _tensors(given)))
            if not call.phase and any(tensor.grad_fn is not None for tensor in _tensors(given)):
                call.phase = "forward"  # a loss
        return call

    def compiled_call(self, name: str) -> Call:
        self.sees_uses, self._has_compiled = False, True
        call = self.call_here(name, "forward")
        call.sequence, call.is_module = _next_sequence(), True
        return call

    def backward(self, run: Callable[[], Any]) -> Any:
        """PyTorch takes the mode off for backward(); recomputation is seen only if it is put back."""

        def inside() -> Any:
            was_placed = self._mode.is_placed()
            self.backward_depth += 1
            self.place_mode(True)
            try:
                return run()
            finally:
                self.backward_depth -= 1
                self._mode.place(was_placed and self.is_on)

        call = self.call_here("backward", "backward")
        call.frees_as = "backward"
        result = self.within(call, inside)
        if not self.backward_depth:
            self._session.safely(self.tag_weights)
        return result

    def set_in_optimizer(self, inside: bool) -> None:
        if self._update is not None:
            self.source.mark(self.allocation_log.leave, self._update)
        self._update = self.call_here("optimizer", "optimizer") if inside and self.is_on else None
        if self._update is not None:
            self.source.mark(self.allocation_log.enter, self._update)

    def exchanging(self, given: tuple[Any, ...]) -> None:
        with torch._C.DisableTorchFunction():
            tags = [Tag(_address(tensor), "communication") for tensor in _tensors(given)]
        self.source.mark(self.allocation_log.tag, tags)

    def tag_weights(self) -> None:
        with torch._C.DisableTorchFunction():
            super().tag_weights()

    def end_step(self) -> None:
        with torch._C.DisableTorchFunction():
            super().end_step()
        self._has_compiled = False

    def _weights(self) -> Iterator[tuple[Any, str, str | None]]:
        owners: dict[int, tuple[torch.Tensor, str | None]] = {}
        for model in self._names.models():
            owners |= {id(weight): (weight, owner_of(name)) for _, name, weight in named_weights(model)}
        for optimizer in list(self.optimizers):
            self.notes.state_is_sharded |= type(optimizer).__name__ in _SHARDERS
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                self.notes.state_is_sharded |= type(weight).__name__ in _SHARDERS
                module = owners.setdefault(id(weight), (weight, None))[1]
                state = optimizer.state.get(weight)
                for tensor in _tensors(state.values() if isinstance(state, dict) else ()):
                    yield tensor, "optimizer_state", module
        for weight, module in owners.values():
            yield weight, "parameter", module
            for gradient in _tensors((weight.grad if weight.is_leaf else None, vars(weight).get("main_grad"))):
                yield gradient, "gradient", module

    def address_of(self, tensor: Any) -> int:
        return _address(tensor)

    def _adopt(self, tensors: Iterable[Any]) -> None:
        def exists(reference: weakref.ref[torch.Tensor], address: int) -> bool:
            return (tensor := reference()) is not None and _address(tensor) == address

        with torch._C.DisableTorchFunction():
            for tensor in map(_local, tensors):
                is_real = type(tensor) in _PLAIN and (address := _address(tensor))
                if is_real and self.allocation_log.follows(str(tensor.device)):
                    size = tensor.untyped_storage().nbytes()
                    self.allocation_log.adopt(address, size, functools.partial(exists, weakref.ref(tensor), address))

    def _is_tensor(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def _graph_of(self, tensor: Any, seen: set[Any]) -> Iterator[int]:
        nodes = [tensor.grad_fn] if type(tensor) in _PLAIN or _address(tensor) else []
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen and hasattr(node, "_sequence_nr"):
                seen.add(node)
                yield node._sequence_nr()
                nodes += [earlier for earlier, _ in node.next_functions]

    def _read_allocator(self, facts: Facts) -> None:
        kind, _, index = facts.device.partition(":")
        if index and hasattr(backend := getattr(torch, kind, None), "memory_stats"):
            stats = backend.memory_stats(int(index))  # type: ignore[union-attr]
            facts.stranded = stats.get("inactive_split_bytes.all.current")
            facts.retries = stats.get("num_alloc_retries", 0)
