"""Recording a call of a compiled module or function: its graphs, and what runs between them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, check_arguments, check_writes, try_out
from trainprobe.collect.backends.pytorch.compiled.program import Unsupported
from trainprobe.collect.backends.pytorch.compiled.state import out_of_sight
from trainprobe.collect.backends.pytorch.hooks.compiled import Graph, GraphCall, around_graphs, keep_graphs
from trainprobe.collect.backends.pytorch.record.compiled.faults import Faults
from trainprobe.collect.backends.pytorch.record.compiled.graph_calls import RecordedGraph, StepGraphs
from trainprobe.collect.backends.pytorch.record.compiled.scopes import Scopes
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.store.run.schema import COMPILED, Kind


class CompiledCode:
    """For the whole job."""

    def __init__(self, *, looks_inside: bool) -> None:
        self._subscriptions = Subscriptions()
        self._looks_inside = looks_inside and internals.can_evaluate_graphs()
        self._tried: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._faults = Faults()
        self._step: StepGraphs | None = None
        if self._looks_inside:
            keep_graphs(self._subscriptions)

    def close(self) -> None:
        self._subscriptions.close()

    def run(self, recorder: Recorder, in_optimizer: Callable[[], bool], module: Module | None, run: Run) -> Any:
        """`run` calls the compiled `module`, or a compiled function."""
        call_graph = recorder.call_graph
        if not (self._looks_inside and call_graph.sees_calls):
            call_graph.notes.add(COMPILED)
            return run()
        scopes, first = Scopes(recorder, module, sys._getframe()), len(call_graph.calls)

        def graph_called(call: GraphCall, run_graph: Run) -> Any:
            if in_optimizer() or not internals.can_observe():
                return run_graph()
            recorded = recorder.guarded(self._prepare, recorder, scopes, call, sys._getframe())
            return run_graph() if recorded is None else recorded.run(run_graph)

        def backward_called(call: Call, run_backward: Run) -> Any:
            """A job may compile its whole step."""
            event = internals.backward_of(call)
            if internals.is_compiling() or any(type(root) is not torch.Tensor for root in event.roots):
                return run_backward()  # the compiler's own, on tensors without data
            recorder.guarded(scopes.follow, sys._getframe())
            recorder.guarded(recorder.backward.begin, event.roots or event.freed_roots, event.seeds)
            try:
                return run_backward()
            finally:
                recorder.guarded(recorder.backward.end, accumulated=event.trains)

        result = None
        try:
            with around_graphs(graph_called), Subscriptions() as subscriptions:
                subscriptions.around(internals.BACKWARD, backward_called)
                result = run()
            return result
        finally:
            recorder.guarded(scopes.close, result)
            if any(row.kind == Kind.OPAQUE and row.outputs for row in call_graph.calls[first:]):
                call_graph.notes.add(COMPILED)

    def _prepare(self, recorder: Recorder, scopes: Scopes, call: GraphCall, frame: FrameType) -> RecordedGraph | None:
        graph, call_graph = call.graph, recorder.call_graph
        if self._step is None or self._step.recorder is not recorder:
            self._step = StepGraphs(recorder, self._faults)
        if call_graph.backward_depth and not _is_first_with_gradients(recorder, call.args):
            return None
        scopes.follow(frame, call.args)
        try:
            with out_of_sight():
                evaluation = self._evaluation(graph, call.args)
        except Unsupported as error:
            call_graph.notes.add(f"a compiled graph is seen only from outside, because {error}")
            return None
        scopes.graph_is_seen()
        return RecordedGraph(self._step, graph, evaluation, call.args, scopes, internals.frame_of_graph(frame))

    def _evaluation(self, graph: Graph, args: tuple[Any, ...]) -> Evaluation:
        if graph.program is None:
            raise Unsupported(graph.refusal)
        check_arguments(args)
        try:
            if graph not in self._tried:  # what has been recorded cannot be taken back
                with Subscriptions() as subscriptions:
                    subscriptions.before(internals.COLLECTIVE, _refuse)
                    try_out(graph.program, args)
                self._tried.add(graph)
            evaluation = Evaluation(graph.program, args)
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else f"it fails eagerly ({type(error).__name__})"
            graph.program, graph.refusal = None, reason
            raise Unsupported(reason) from None
        check_writes(graph.program, args)
        return evaluation


def _refuse(call: Call) -> None:
    raise Unsupported("one of its operators starts a collective")


def _is_first_with_gradients(recorder: Recorder, args: tuple[Any, ...]) -> bool:
    """A reentrant checkpoint builds its graph only in the backward pass. The other kind just fills in saved tensors."""
    if not torch.is_grad_enabled() or internals.has_saved_tensor_hooks():
        return False
    tensors = (arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad)
    return all(recorder.call_graph.registry.peek(tensor) >= 0 for tensor in tensors)
