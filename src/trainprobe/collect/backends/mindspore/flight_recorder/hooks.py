"""MindSpore's operators, collectives, losses and steps, for the flight recorder.

The compiler reads `construct` and never `__call__`, so a graph is one entry, and is built as without this.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import nn, ops

from trainprobe.collect.callsite import CallSites
from trainprobe.collect.flight_recorder.recorder import FlightRecorder
from trainprobe.collect.patches import Patches
from trainprobe.common.spans import format_spans

_COLLECTIVE = re.compile(r"(?:Dist|Inner)Comm(\w+)|(AllReduce|AllGather|ReduceScatter|Broadcast|AlltoAll|Barrier)")
_POINT_TO_POINT = re.compile("send|recv")


def follow(flight_recorder: FlightRecorder) -> None:
    _Calls(flight_recorder).start(Patches())


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


@functools.cache
def _collective_name(primitive: str) -> str:
    match = _COLLECTIVE.fullmatch(primitive)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match[1] or match[2]).lower() if match else ""


@functools.cache
def _members(group: str) -> str:
    communication = mindspore.communication
    if group.endswith("_world_group"):
        return format_spans(range(communication.get_group_size()))
    try:
        return format_spans(communication.get_process_group_ranks(group))
    except (RuntimeError, ValueError, TypeError):
        return ""


def _device_bytes() -> int:
    on_device = mindspore.get_context("device_target") != "CPU"
    return int(mindspore.runtime.memory_allocated()) if on_device else 0


class _Calls:
    def __init__(self, flight_recorder: FlightRecorder) -> None:
        self._flight_recorder = flight_recorder
        self._sites = CallSites(os.path.dirname(mindspore.__file__))

    def start(self, patches: Patches) -> None:
        patches.wrap(nn.Cell, "__call__", self._cell_wrapper)
        for kind in _subclasses(ops.Primitive):
            # A constexpr is a primitive too, and the compiler does read those.
            if "__call__" in vars(kind) and "<locals>" not in kind.__qualname__:
                patches.wrap(kind, "__call__", self._primitive_wrapper)

    def _primitive_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._flight_recorder.safely(self._primitive_called, primitive, args)
            return original(primitive, *args, **kwargs)

        return __call__

    def _cell_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        flight_recorder = self._flight_recorder

        @functools.wraps(original)
        def __call__(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            flight_recorder.safely(self._write, type(cell).__name__, args)
            result = original(cell, *args, **kwargs)
            flight_recorder.safely(self._cell_returned, cell, result)
            return result

        return __call__

    def _write(self, name: str, args: tuple[Any, ...]) -> None:
        if "crash" in self._flight_recorder.types:
            shapes = [value.shape for value in args if isinstance(value, mindspore.Tensor)]
            self._flight_recorder.operator(name, self._sites.current(), *shapes)

    def _primitive_called(self, primitive: Any, args: tuple[Any, ...]) -> None:
        self._write(primitive.name, args)
        if "hang" not in self._flight_recorder.types or not (op := _collective_name(primitive.name)):
            return
        named = [value for value in args if isinstance(value, str)]
        group = primitive.attrs.get("group") or (named[-1] if named else "?")
        tensor = next((value for value in args if isinstance(value, mindspore.Tensor)), None)
        shape, dtype = ((), "") if tensor is None else (tensor.shape, str(tensor.dtype).lower())
        name, members = (f"{group} {op}", "") if _POINT_TO_POINT.search(op) else (group, _members(group))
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
