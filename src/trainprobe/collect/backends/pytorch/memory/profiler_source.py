"""The events that PyTorch's allocators report to its profiler: on the CPU, CUDA, ROCm and XPU."""

from __future__ import annotations

import collections
import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.kineto import starting_quietly
from trainprobe.collect.memory.allocation_log import AllocationLog, Call
from trainprobe.collect.memory.tracker import Action

# A mark is an allocation of this size. A range would do, but the profiler would then record the job's ranges too,
# and it writes to freed memory when one of them outlasts a restart.
_MARK_BYTES = 509
_Event = tuple[int, Any, bool]  # its time; an allocation's fields or a node's call; whether a call begins


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, saved := os.dup(2))
            stack.callback(os.dup2, saved, 2)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        yield


class ProfilerSource:
    def __init__(self) -> None:
        self._marks: collections.deque[tuple[int, Action, Any]] = collections.deque()
        self._is_marking = self._has_started = False

    @property
    def waiting(self) -> int:
        return len(self._marks)

    def start(self) -> None:
        earlier = None if self._has_started else torch.UntypedStorage(1)
        with starting_quietly():
            internals.start_memory_profiler()
        if earlier is not None:
            self._has_started = True
            with _without_stderr():  # PyTorch warns at the first release of an older block, and here that is expected
                del earlier

    def mark(self, action: Action, argument: Any) -> None:
        # The collector may start in the middle of a mark, and its own mark would overtake that one.
        if internals.is_profiling() and not self._is_marking:
            self._is_marking = True
            try:
                self._marks.append((torch.UntypedStorage(_MARK_BYTES).data_ptr(), action, argument))
            except (MemoryError, RuntimeError):
                pass
            finally:
                self._is_marking = False

    def drain(self, allocation_log: AllocationLog) -> None:
        self._finish(allocation_log, restarts=True)

    def stop(self, allocation_log: AllocationLog) -> None:
        self._finish(allocation_log, restarts=False)

    def _finish(self, allocation_log: AllocationLog, *, restarts: bool) -> None:
        if not internals.is_profiling():
            return
        result = internals.stop_profiler()
        marks, self._marks = self._marks, collections.deque()
        if restarts:
            self.start()
        events: list[_Event] = []
        _flatten(result.experimental_event_tree(), events)
        events.sort(key=operator.itemgetter(0))  # an accelerator's backward pass has a thread of its own
        _replay(events, marks, allocation_log)


def _flatten(tree: list[Any], events: list[_Event]) -> None:
    for event in tree:
        fields = event.extra_fields
        if type(fields) is internals.ALLOCATION_EVENT:
            events.append((event.start_time_ns, fields, False))
        elif type(fields) is internals.OPERATOR_EVENT:
            call = Call(event.name.rpartition(" ")[2], phase="backward", sequence=fields.sequence_number, is_node=True)
            events.append((event.start_time_ns, call, True))
            _flatten(event.children, events)
            events.append((max(event.end_time_ns, events[-1][0]), call, False))


def _replay(
    events: list[_Event], marks: collections.deque[tuple[int, Action, Any]], allocation_log: AllocationLog
) -> None:
    marked = 0
    for time_ns, fields, begins in events:
        if type(fields) is Call:
            (allocation_log.enter if begins else allocation_log.leave)(fields)
            continue
        size, address = fields.alloc_size, fields.ptr
        if size == _MARK_BYTES and marks and address == marks[0][0]:
            marked, action, argument = marks.popleft()
            action(argument)
        elif size == -_MARK_BYTES and address == marked:
            marked = 0
        elif allocation_log.follows(str(fields.device)):
            if size > 0:
                allocation_log.allocate(address, size, time_ns, fields.total_allocated, fields.total_reserved)
            else:
                allocation_log.free(address, time_ns, fields.total_allocated, fields.total_reserved)
    for _, action, argument in marks:
        action(argument)
