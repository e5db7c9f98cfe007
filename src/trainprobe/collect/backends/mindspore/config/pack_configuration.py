"""The hooks behind `ConfigChecker`. They sit at `__call__`, which the graph compiler never reads."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from mindspore import nn

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.config.configuration import Configuration
from trainprobe.collect.backends.mindspore.hooks.graphs import Contents, contents_of
from trainprobe.collect.backends.mindspore.internals import runs_as_graph
from trainprobe.collect.backends.mindspore.names import OPTIMIZERS, is_wrapper
from trainprobe.collect.config.pack_configuration import BasePackConfiguration
from trainprobe.collect.hooks import Call, Run
from trainprobe.collect.patches import Patches


class PackConfiguration(BasePackConfiguration):
    model_name = "mindspore.nn.Cell"

    def __init__(self) -> None:
        super().__init__(collector := Configuration())
        self._batch_of_graph = collector.batch_of_graph
        self._subscriptions.around(internals.CELL_CALL, functools.partial(self._around, self._cell_contents))
        self._subscriptions.around(internals.JIT_CALL, functools.partial(self._around, _function_contents))
        self._optimizer_patches = Patches()
        for cls in OPTIMIZERS:
            self._optimizer_patches.set(cls, "__call__", self._optimizer_call)

    def close(self) -> None:
        super().close()
        self._optimizer_patches.undo()

    @staticmethod
    def _cell_contents(cell: nn.Cell) -> Contents:
        if is_wrapper(cell):
            return contents_of(cell) if runs_as_graph() else Contents()
        return Contents([cell])

    def _around(self, contents: Callable[[Any], Contents], call: Call, run: Run) -> Any:
        if self._is_in_pass or not (self._models and self.collector.draws.is_open):
            return run()
        if threading.get_ident() != self._thread or internals.in_backward():  # a call there is a recomputation
            return run()
        callee, args = call.args[0], call.args[1:]
        found, model = contents(callee), self._models[0]()
        if not any(cell is model for outer in found.models for _, cell in outer.cells_and_names()):
            return run()
        if isinstance(callee, nn.Cell) and callee is not model and not runs_as_graph():
            return run()  # the model's own call will be seen
        self._is_in_pass = True
        try:
            given = args[1:] if getattr(callee, "obj", None) is not None else args
            with self._batch_of_graph(callee is not model):
                self._safely(self._collect_pass, {"args": given, "kwargs": call.kwargs})
            for optimizer in found.optimizers:
                self._optimizer_starting(optimizer)
            return run()
        finally:
            self._is_in_pass = False

    @property
    def _optimizer_call(self) -> Callable[..., Any]:
        def __call__(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._optimizer_starting(optimizer)
            return nn.Cell.__call__(optimizer, *args, **kwargs)

        return __call__


def _function_contents(executor: Any) -> Contents:
    return contents_of(executor.fn, executor.obj)
