"""MindSpore's operators, collectives, losses and steps, for the flight recorder.

The compiler reads `construct` and never `__call__`, so a graph is one entry, and is built as without this.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import mindspore
from mindspore import nn

from trainprobe import devices
from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.hooks import surface
from trainprobe.collect.backends.mindspore.record.collectives import members_of
from trainprobe.collect.backends.mindspore.values import current_device
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.flight_recorder.recorder import FlightRecorder
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.common.spans import format_spans

_COLLECTIVE = re.compile(r"(?:Dist|Inner)Comm(\w+)|(AllReduce|AllGather|ReduceScatter|Broadcast|AlltoAll|Barrier)")
_POINT_TO_POINT = re.compile("send|recv")


def follow(flight_recorder: FlightRecorder) -> None:
    calls, subscriptions = _Calls(flight_recorder), Subscriptions()
    subscriptions.around(internals.CELL_CALL, calls.around_cell)
    for hook in surface.PRIMITIVES:
        subscriptions.before(hook, functools.partial(flight_recorder.safely, calls.primitive_called))
    surface.primitives.cache_clear()  # the script has yet to define its own


@functools.cache
def _collective_name(primitive: str) -> str:
    match = _COLLECTIVE.fullmatch(primitive)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match[1] or match[2]).lower() if match else ""


def _device_bytes() -> int:
    return 0 if current_device() is devices.CPU else int(mindspore.runtime.memory_allocated())


class _Calls:
    def __init__(self, flight_recorder: FlightRecorder) -> None:
        self._flight_recorder = flight_recorder
        self._sites = CallSites(os.path.dirname(mindspore.__file__))

    def around_cell(self, call: Call, run: Run) -> Any:
        self._flight_recorder.safely(self._write, type(call.args[0]).__name__, call.args[1:])
        result = run()
        self._flight_recorder.safely(self._cell_returned, call.args[0], result)
        return result

    def _write(self, name: str, args: tuple[Any, ...]) -> None:
        if "crash" in self._flight_recorder.types:
            shapes = [value.shape for value in args if isinstance(value, mindspore.Tensor)]
            self._flight_recorder.operator(name, self._sites.current(), *shapes)

    def primitive_called(self, call: Call) -> None:
        primitive, args = call.args[0], call.args[1:]
        self._write(primitive.name, args)
        if "hang" not in self._flight_recorder.types or not (op := _collective_name(primitive.name)):
            return
        named = [value for value in args if isinstance(value, str)]
        group = primitive.attrs.get("group") or (named[-1] if named else "?")
        tensor = next((value for value in args if isinstance(value, mindspore.Tensor)), None)
        shape, dtype = ((), "") if tensor is None else (tensor.shape, str(tensor.dtype).lower())
        name, members = (
            (f"{group} {op}", "") if _POINT_TO_POINT.search(op) else (group, format_spans(members_of(group)))
        )
        self._flight_recorder.collective(name, members, op, shape, dtype, self._sites.current())

    def _cell_returned(self, cell: Any, result: Any) -> None:
        is_whole_step = isinstance(cell, nn.TrainOneStepCell)
        if "numerics" in self._flight_recorder.types and (is_whole_step or isinstance(cell, nn.LossBase)):
            loss = result[0] if isinstance(result, tuple) and result else result
            if isinstance(loss, mindspore.Tensor) and loss.size == 1:
                self._flight_recorder.loss(loss)
        is_compiled_step = is_whole_step and mindspore.get_context("mode") == mindspore.GRAPH_MODE
        if is_compiled_step or isinstance(cell, nn.Optimizer | mindspore.experimental.optim.Optimizer):
            self._flight_recorder.optimizer_stepped(cell, _device_bytes)
