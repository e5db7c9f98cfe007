"""The hooks on cells, which include optimizers and reducers, and on compiled code."""

from __future__ import annotations

from typing import Any

from mindspore import nn

from trainprobe.collect.backends.mindspore.cells import describe_cell
from trainprobe.collect.backends.mindspore.hooks.graphs import Contents, GraphCall, contents_of
from trainprobe.collect.backends.mindspore.hooks.losses import losses_among
from trainprobe.collect.backends.mindspore.hooks.passes import PassSession
from trainprobe.collect.backends.mindspore.internals import runs_as_graph
from trainprobe.collect.backends.mindspore.names import OPTIMIZERS, has_weights, is_wrapper
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.events import Collector, ModuleCall
from trainprobe.collect.hooks import Call, Run


class CellHooks:
    def __init__(self, session: PassSession) -> None:
        self._session, self._gate = session, session.gate
        self.collectors: list[Collector] = []  # those that see modules now

    def cell(self, call: Call, run: Run) -> Any:
        cell, session, gate = call.args[0], self._session, self._gate
        if isinstance(cell, OPTIMIZERS):
            return self._optimizer(call, run)
        if gate.depth and not self.collectors:
            return run()
        if isinstance(cell, nn.DistributedGradReducer):
            return session.around([c.around_reduction for c in session.collectors.values()], call, gate.muting(run))
        if isinstance(cell, nn.DynamicLossScaleUpdateCell | nn.FixedLossScaleUpdateCell):
            return gate.muting(run)()
        if runs_as_graph():
            return self._compiled(describe_cell(cell.__class__)[0], contents_of(cell), call, run, first=1)
        if is_wrapper(cell):
            return self._wrapper_cell(cell, run)
        if gate.depth and type(cell).__name__.startswith("_Dynamic"):  # one layer and direction of an RNN
            return run()
        if is_pass := not gate.depth and has_weights(cell):
            gate.safely(session.model_called, cell, call.args[1:], call.kwargs)
        elif not (gate.depth or session.is_part_of_model(cell)):
            return run()  # a loss or a data transform: its calls are the script's
        event = ModuleCall(cell, type(cell).__name__, call.args[1:], call.kwargs, not gate.depth, is_pass)
        gate.depth += 1
        try:
            return session.around([collector.around_module for collector in self.collectors], event, run)
        finally:
            gate.depth -= 1
            if not gate.depth:
                gate.safely(session.end_step_if_due)

    def _wrapper_cell(self, cell: nn.Cell, run: Run) -> Any:
        """A loss scale's wrapper leaves the optimizer out after an overflow. That step still counts."""
        step, is_scaling = self._session.step, isinstance(cell, nn.TrainOneStepWithLossScaleCell)
        if is_scaling:
            self._session.tell(lambda collector: collector.seeds_are_loss_scale())
        result = run()
        if is_scaling and self._session.step == step:
            self._gate.safely(self._session.update_skipped, cell.optimizer)
        return result

    def _optimizer(self, call: Call, run: Run) -> Any:
        session, optimizer = self._session, call.args[0]
        self._gate.safely(session.optimizer_starting, optimizer)
        gradients = next(iter((*call.args[1:], *call.kwargs.values())), None)
        session.tell(lambda collector: collector.update_starts(optimizer, gradients))
        with self._gate.mute():
            result = session.in_phase("optimizer", run)
        session.tell(lambda collector: collector.update_ended(optimizer))
        self._gate.safely(session.optimizer_stepped, optimizer)
        return result

    def jit(self, call: Call, run: Run) -> Any:
        executor = call.args[0]
        if self._gate.depth and self._session.recorder is None:
            return run()
        if executor.fn.__module__ == "mindspore.amp":  # all_finite
            return self._gate.muting(run)()
        contents = self._gate.safely(contents_of, executor.fn, executor.obj) or Contents()
        name = f"mindspore.jit({executor.fn.__name__})"
        return self._compiled(name, contents, call, run, first=1 + (executor.obj is not None))

    def _compiled(self, name: str, contents: Contents, call: Call, run: Run, *, first: int) -> Any:
        """A graph is one call. If it holds an optimizer, it is a step too."""
        session, given, kwargs, sens = self._session, call.args[first:], call.kwargs, None
        if contents.takes_sens and given:
            given, sens = given[:-1], given[-1]
        if contents.models and not self._gate.depth:
            session.scalers.pass_starts()
        for optimizer in contents.optimizers:
            self._gate.safely(session.optimizer_created, optimizer)
        # A graph that holds only the optimizer applies gradients that were taken before it.
        trains = bool(
            contents.differentiated or (contents.optimizers and (contents.models or not session.has_gradients))
        )
        if trains:
            session.gradient_pass_starts()
        for optimizer in contents.optimizers:
            self._gate.safely(session.optimizer_starting, optimizer)
        model = contents.models[0] if contents.models and not self._gate.depth else None
        if model is not None:
            with session.batch_of_graph():
                self._gate.safely(session.model_called, model, given, kwargs)
        watched = None
        if trains:
            self._gate.safely(session.backward_starting)
            if contents.scales and contents.optimizers:
                watched = self._gate.safely(session.losses.before_update, contents.optimizers[0])
        handlers = [collector.around_graph for collector in session.collectors.values()]
        result = session.around(handlers, GraphCall(name, contents, model, given, kwargs, sens), self._gate.muting(run))
        if trains:
            self._gate.safely(self._keep_loss, contents, result, watched)
            session.losses.pass_ended()
        if contents.models:
            session.scalers.pass_ended()
        for optimizer in contents.optimizers:
            self._gate.safely(session.optimizer_stepped, optimizer)
        return result

    def _keep_loss(self, contents: Contents, result: Any, watched: list[Any] | None) -> None:
        """A gradient function returns the loss scaled, and then the gradients. A whole step returns it unscaled."""
        results, watch = tensors_in(result), self._session.losses
        results = results[: max(0, len(results) - len(contents.differentiated))]
        watch.add(
            losses_among(results)[:1], contents.scales[0] if contents.scales and contents.differentiated else None
        )
        if watched:
            watch.after_update(watched)
