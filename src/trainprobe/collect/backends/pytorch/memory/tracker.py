"""What the memory tracker sees of a PyTorch job: operators, modules, backward passes and weights."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trainprobe import devices
from trainprobe.collect import hooks
from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.graphs import keep_inputs_freeing_flat
from trainprobe.collect.backends.pytorch.internals import is_tracing, next_sequence, sequence_of, without_function_modes
from trainprobe.collect.backends.pytorch.memory.history_source import HistorySource
from trainprobe.collect.backends.pytorch.memory.profiler_source import ProfilerSource
from trainprobe.collect.backends.pytorch.names import Names, named_weights
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.events import BackwardCall, Collective, Job, ModuleCall
from trainprobe.collect.hooks import Run, Subscriptions
from trainprobe.collect.memory.allocation_log import Call, Tag
from trainprobe.collect.memory.tracker import BaseTracker
from trainprobe.collect.settings import Settings
from trainprobe.common.module_paths import owner_of
from trainprobe.errors import notify
from trainprobe.store.run.memory import Facts, Origin

_SITES = CallSites(os.path.dirname(torch.__file__), hides_standard_library=True)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_OWN_CALLS = {"torch.Tensor.backward", "torch.autograd.backward", "torch.autograd.grad"}
_SHARDERS = ("ZeroRedundancyOptimizer", "DistributedOptimizer", "DTensor", "FlatParameter")


def _local(tensor: Any) -> Any:
    return tensor if type(tensor) in _PLAIN else getattr(tensor, internals.LOCAL_SHARD, tensor)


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


class Tracker(BaseTracker):
    def __init__(self, settings: Settings, job: Job) -> None:
        super().__init__(settings, job, _SITES)
        self.source = ProfilerSource()
        self._names = Names()
        self._lasting = Subscriptions()
        self._update: Call | None = None
        self._is_paused = False
        self._made: dict[Origin, tuple[int, int, int]] = {}  # the step, and the nodes, of a line's last call
        self._lasting.before(internals.MODULE_CREATION, lambda call: job.safely(self._first_module))
        self._lasting.before(internals.PROFILER_START, lambda call: job.safely(self._yield))
        pause, resume = (functools.partial(job.safely, method) for method in (self._pause, self._resume))
        os.register_at_fork(before=pause, after_in_parent=resume)

    @property
    def sees_collectives(self) -> bool:
        return True

    def subscribe(self, subscriptions: Subscriptions) -> None:
        """Allocations that no function mode sees: batches, DDP's buckets and FSDP's gathered weights."""

        def stretch(op: str, phase: str, kind: str, call: hooks.Call, run: Run) -> Any:
            return self.within(self.call_here(op, phase, kind), run)

        subscriptions.around(internals.NEXT_BATCH, functools.partial(stretch, "DataLoader", "data", ""))
        if torch.distributed.is_available():
            subscriptions.around(internals.DDP_BUCKETS, functools.partial(stretch, "DDP buckets", "", "communication"))
            subscriptions.around(internals.RESIZE, functools.partial(stretch, "resize_", "", "communication"))

    def _first_module(self) -> None:
        if not self._thread and threading.current_thread() is threading.main_thread():
            self.begin()

    def begin(self) -> None:
        if not self.is_on and not self._is_closed:
            if internals.is_profiling():
                raise RuntimeError("the script has started its own profiler, and a process can run only one")
            if (device := devices.from_plugin()) and device.has_own_profiler and not self._options.on_host:
                self.source = HistorySource(device.torch_module(), device.type)
        super().begin()
        self._job.refresh_hooks()

    def _yield(self) -> None:
        if self.is_on and isinstance(self.source, ProfilerSource):
            notify("the script has started its own profiler, so memory tracking stops")
            self._job.close(failed=False)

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
        self._lasting.close()
        super().close()

    def call_here(self, op: str, phase: str = "", kind: str = "") -> Call:
        return Call(op, *_SITES.current(), phase=phase, kind=kind)

    def around_operator(self, operator: hooks.Call, run: Run) -> Any:
        try:
            name = operator_name(operator.function) if self.is_on else ""
        except Exception:  # an object of another library's that cannot be described
            name = ""
        if not name or name in _OWN_CALLS:
            return run()
        if self._update is not None:  # an optimizer's thousands of calls are one
            try:
                return run()
            except (MemoryError, RuntimeError) as error:
                self._job.safely(self.raised, error)
                raise
        call = self._operator_call(name, operator.args, operator.kwargs)
        result = self.within(call, run)
        call.made_node = next_sequence() > call.sequence
        if call.made_node and not self._open_calls and self._folder is not None:
            call.phase = "forward"  # a loss, computed outside the model
            self._made[Origin(call.file, call.line, call.op)] = (
                self.allocation_log.step,
                call.sequence,
                next_sequence(),
            )
        return result

    def _operator_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(name, *_SITES.current(), sequence=next_sequence())
        if is_tracing():
            return call
        tensors = list(_tensors((*args, *kwargs.values())))
        call.reads = list(map(_address, tensors))
        if not self._open_calls and (made := self._made.get(origin := Origin(call.file, call.line, name))):
            step, first, last = made
            numbers = (number for tensor in tensors if (number := sequence_of(tensor.grad_fn)) is not None)
            if step < self.allocation_log.step and any(first <= number < last for number in numbers):
                self.extended.add(origin)
        return call

    def around_module(self, event: ModuleCall, run: Run) -> Any:
        if not self.is_on:
            return run()
        call = self.call_here(event.name, "forward" if event.is_sealed else "")
        call.sequence, call.is_module = next_sequence(), True
        self.sees_uses &= not event.is_sealed
        if event.module is not None:
            given = event.args, event.kwargs
            keep_inputs_freeing_flat(event)
            call.module = self._names.path(event.module, search=event.is_pass)
            with without_function_modes():
                call.reads = [] if is_tracing() else list(map(_address, _tensors(given)))
                is_known = call.phase or event.is_pass or call.module is not None
                if is_known or any(tensor.grad_fn is not None for tensor in _tensors(given)):  # or it is a loss
                    call.phase = "forward"
        return self.within(call, run)

    def around_backward(self, event: BackwardCall, run: Run) -> Any:
        def inside() -> Any:
            self.backward_depth += 1
            try:
                return run()
            finally:
                self.backward_depth -= 1

        call = self.call_here("backward", "backward")
        call.frees_as = "backward"
        result = self.within(call, inside)
        if self.is_on and not self.backward_depth:
            self.tag_weights()
        return result

    def optimizer_code_runs(self, is_inside: bool) -> None:
        if self._update is not None:
            self.source.mark(self.allocation_log.leave, self._update)
        self._update = self.call_here("optimizer", "optimizer") if is_inside and self.is_on else None
        if self._update is not None:
            self.source.mark(self.allocation_log.enter, self._update)

    def around_collective(self, collective: Collective, run: Run) -> Any:
        with without_function_modes():
            tags = [Tag(_address(tensor), "communication") for tensor in _tensors(collective.call.args[1:3])]
        self.source.mark(self.allocation_log.tag, tags)
        return run()

    def tag_weights(self) -> None:
        with without_function_modes():
            super().tag_weights()

    def end_step(self) -> None:
        with without_function_modes():
            super().end_step()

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

        with without_function_modes():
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
            if (node := nodes.pop()) not in seen and (number := sequence_of(node)) is not None:
                seen.add(node)
                yield number
                nodes += [earlier for earlier, _ in node.next_functions]

    def _read_allocator(self, facts: Facts) -> None:
        kind, _, index = facts.device.partition(":")
        if index and hasattr(backend := getattr(torch, kind, None), "memory_stats"):
            stats = backend.memory_stats(int(index))  # type: ignore[union-attr]
            facts.stranded = stats.get("inactive_split_bytes.all.current")
            facts.retries = stats.get("num_alloc_retries", 0)
