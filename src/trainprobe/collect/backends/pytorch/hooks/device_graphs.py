"""CUDA graphs, and those of other accelerators. A capture runs nothing, and a replay runs no Python."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.passes import PassSession
from trainprobe.collect.events import BackwardCall
from trainprobe.collect.hooks import Call, Run, Subscriptions


@dataclasses.dataclass
class _Captured:
    """What a graph does each time it is replayed."""

    losses: list[torch.Tensor] = dataclasses.field(default_factory=list)  # each replay writes them again
    scale: torch.Tensor | None = None
    trains: bool = False
    optimizers: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)


class GraphWatch:
    def __init__(self, session: PassSession, subscriptions: Subscriptions, is_in_script: Callable[[], bool]) -> None:
        self._session, self._is_in_script = session, is_in_script
        self._graphs: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()
        self.scale: torch.Tensor | None = None  # GradScaler's, if it has scaled a loss in this capture
        self._has_inner_graphs = False  # a recorded step has seen one at the boundaries of its module
        subscriptions.around(internals.GRAPH, self._around)
        subscriptions.callback(internals.captures.clear)

    def _around(self, call: Call, run: Run) -> Any:
        graph = call.args[0]
        if call.name == "capture_end":
            try:
                return run()
            finally:
                internals.captures[:] = [other for other in internals.captures if other is not graph]
                self.scale = None
        result = run()
        if call.name == "capture_begin":
            internals.captures.append(graph)
            self._session.safely(self._graphs.pop, graph, None)
        elif not self._is_in_script():
            self._has_inner_graphs |= self._session.recorder is not None
        elif not (self._session.is_finished or internals.is_capturing()):
            self._session.safely(self._replayed, graph)
        return result

    def _current(self) -> _Captured:
        if internals.captures:
            return self._graphs.setdefault(internals.captures[-1], _Captured())
        if self._is_in_script():  # the graph is not known, so its replays will go unseen
            self._session.start()
            self._session.note_replay()
        return _Captured()

    def backward_captured(self, roots: Any) -> None:
        captured = self._current()
        captured.trains, captured.scale = True, self.scale
        with internals.without_function_modes(), internals.undisturbed():
            captured.losses += [root.detach() for root in roots if type(root) is torch.Tensor and root.numel() == 1]

    def optimizer_captured(self, optimizer: Any) -> None:
        if weakref.ref(optimizer) not in (optimizers := self._current().optimizers):
            optimizers.append(weakref.ref(optimizer))

    def _replayed(self, graph: Any) -> None:
        """In the script. Inside a module or a custom function, a graph's inputs and results are seen."""
        session, captured = self._session, self._graphs.get(graph, _Captured())
        if captured.trains or captured.optimizers:
            session.start()
        elif self._has_inner_graphs and session.recorder is None:
            return  # outside the recorded steps, no hook tells that a module is running
        if captured.trains:
            session.backward_starting()
        session.note_replay()
        if captured.trains:
            session.losses.scale = captured.scale
            if session.keeps_losses:
                session.losses.read(captured.losses)
            followers = [c for c in session.collectors.values() if c.follows_every_step and captured.scale is None]
            session.around([c.around_backward for c in followers], BackwardCall(captured.losses, None, True), bool)
            session.backward_ended()
        for optimizer in filter(None, (reference() for reference in captured.optimizers)):
            session.optimizer_starting(optimizer)
            session.optimizer_stepped(optimizer)
