"""The memory of a MindSpore job. Its allocator reports no events, so the tensors that Python sees stand in for them."""

from __future__ import annotations

import collections
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import mindspore
from mindspore import Tensor

from trainprobe.collect.backends.mindspore.hooks.graphs import GraphCall
from trainprobe.collect.backends.mindspore.names import Names, named_weights
from trainprobe.collect.backends.mindspore.optimizers import states_of, weights_of
from trainprobe.collect.backends.mindspore.session import Session
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.events import BackwardCall, ModuleCall
from trainprobe.collect.hooks import Run
from trainprobe.collect.memory.allocation_log import AllocationLog, Call
from trainprobe.collect.memory.tracker import Action, BaseTracker
from trainprobe.collect.settings import Settings
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.memory import Facts

_SITES = CallSites(os.path.dirname(mindspore.__file__), hides_standard_library=True)


class _Marks:
    def __init__(self) -> None:
        self._marks: collections.deque[tuple[Action, Any]] = collections.deque()

    @property
    def waiting(self) -> int:
        return len(self._marks)

    def start(self) -> None:
        pass

    def mark(self, action: Action, argument: Any) -> None:
        self._marks.append((action, argument))

    def drain(self, allocation_log: AllocationLog) -> None:
        while self._marks:
            action, argument = self._marks.popleft()
            action(argument)

    stop = drain


class Tracker(BaseTracker):
    def __init__(self, settings: Settings, session: Session) -> None:
        super().__init__(settings, session, _SITES)
        self.source = _Marks()
        self._mute = session.gate.mute
        self._names = Names()
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._views: collections.Counter[int] = collections.Counter()  # the tensors of each storage
        self._has_totals = False

    def begin(self) -> None:
        target = mindspore.get_context("device_target").lower()
        self._has_totals = target != "cpu" and not self._options.on_host  # on a CPU they are all zero
        self.allocation_log.follows(target)
        super().begin()

    def _moment(self) -> tuple[int, int, int]:
        if not self._has_totals:
            return time.time_ns(), 0, 0
        return time.time_ns(), mindspore.runtime.memory_allocated(), mindspore.runtime.memory_reserved()

    def _note(self, tensors: Iterable[Any], *, is_new: bool) -> None:
        for tensor in tensors:
            if id(tensor) in self._seen or not (address := self.address_of(tensor)):
                continue
            self._seen[id(tensor)] = weakref.ref(tensor, functools.partial(self._dropped, id(tensor))), address
            self._views[address] += 1
            if self._views[address] > 1:
                continue
            size = tensor.untyped_storage().nbytes()
            if is_new:
                self.source.mark(lambda event: self.allocation_log.allocate(*event), (address, size, *self._moment()))
            else:
                self.allocation_log.adopt(address, size, lambda: True)

    def _dropped(self, key: int, reference: object) -> None:
        if self.is_on:
            address = self._seen.pop(key)[1]
            self._views[address] -= 1
            if not self._views[address]:
                del self._views[address]
                self.source.mark(lambda event: self.allocation_log.free(*event), (address, *self._moment()))

    def _watch(self, call: Call, given: Iterable[Any], run: Run) -> Any:
        def note(value: Any) -> None:
            with self._mute():
                self._note((tensor for _, tensor in tensors_in(value)), is_new=True)

        def noted() -> Any:
            result = run()
            self._job.safely(note, result)
            return result

        if not self.is_on or threading.get_ident() != self._thread:
            return run()
        if not self._open_calls:
            self._job.safely(self.within, Call("Tensor", call.file, call.line), lambda: note(list(given)))
        return self.within(call, noted)

    def around_operator(self, event: Any, run: Run) -> Any:
        call = Call(event.name, *_SITES.current(), kind="communication" if event.operator.collective else "")
        return self._watch(call, event.args, run)

    def around_module(self, event: ModuleCall, run: Run) -> Any:
        path = self._names.path(event.module, search=event.is_pass)
        call = Call(event.name, *_SITES.current(), module=path, phase="forward", is_module=True)
        return self._watch(call, event.args, run)

    def around_graph(self, event: GraphCall, run: Run) -> Any:
        for model in event.contents.models:
            self._names.path(model, search=True)
        return self._watch(Call(event.name, *_SITES.current(), phase="forward"), (), run)

    def around_phase(self, name: str, run: Run) -> Any:
        return run() if name == "compile" else self._watch(Call(name, *_SITES.current(), phase=name), (), run)

    def around_backward(self, event: BackwardCall, run: Run) -> Any:
        result, weights = run(), event.weights
        with self._mute():
            owners = {id(weight): module for weight, kind, module in self._weights() if kind == "parameter"}
            gradients = [tensor for _, tensor in tensors_in(result)][-len(weights) :] if weights else []
            tagged = [(own, "gradient", owners.get(id(w))) for w, own in zip(weights, gradients, strict=False)]
            self.source.mark(self.allocation_log.tag, self._tags(tagged))
        return result

    def _weights(self) -> Iterator[tuple[Any, str, str | None]]:
        owners = {id(w): (w, owner_of(name)) for model in self._names.models() for _, name, w in named_weights(model)}
        yield from ((weight, "parameter", module) for weight, module in owners.values())
        for optimizer in list(self.optimizers):
            modules = [owners.get(id(weight), (None, None))[1] for weight in weights_of(optimizer)]
            for states in states_of(optimizer).values():
                yield from ((state, "optimizer_state", module) for state, module in zip(states, modules, strict=True))

    def address_of(self, tensor: Any) -> int:
        try:
            return 0 if tensor.has_init else tensor.untyped_storage().data_ptr()
        except Exception:  # it has no memory yet, or this release shows no storage
            return 0

    def _adopt(self, tensors: Iterable[Any]) -> None:
        """A weight moves when its first operator runs."""
        for tensor in tensors:
            if (seen := self._seen.get(id(tensor))) is not None and seen[1] != self.address_of(tensor):
                self._dropped(id(tensor), None)
                self.allocation_log.forget(seen[1])
            self._note([tensor], is_new=False)

    def _cut(self) -> Any:
        self.sees_uses = False
        with self._mute():
            return super()._cut()

    def _is_tensor(self, kind: type) -> bool:
        return Tensor in kind.__mro__

    def _graph_of(self, tensor: Any, seen: set[Any]) -> Iterator[int]:
        return iter(())

    def _read_allocator(self, facts: Facts) -> None:
        """MindSpore tells nothing beyond its totals."""
