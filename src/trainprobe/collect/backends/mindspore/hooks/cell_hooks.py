"""The hooks on cells, which include optimizers and reducers, and on compiled code."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from mindspore import nn

from trainprobe.collect.backends.mindspore.cells import cell_settings, describe_cell, named_tensors
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks.compiled import Contents, contents_of, runs_as_graph
from trainprobe.collect.backends.mindspore.hooks.gate import Args, Kwargs, Run
from trainprobe.collect.backends.mindspore.hooks.losses import losses_among
from trainprobe.collect.backends.mindspore.names import OPTIMIZERS, has_weights, is_wrapper
from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.randomness import seed_hash
from trainprobe.collect.backends.mindspore.record.call_graph import Scope
from trainprobe.collect.backends.mindspore.record.recorder import Pending, Recorder, may_draw
from trainprobe.collect.backends.mindspore.releases import api
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.profile.profiler import within
from trainprobe.collect.record.arguments import Named, to_json
from trainprobe.store.run.schema import MAX_MODULE_DEPTH, Kind

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session

EVALUATION_PASSES = 4  # scripts evaluate on hundreds of batches between two optimizer steps


class CellHooks:
    def __init__(self, session: Session) -> None:
        self._session, self._gate = session, session.gate
        self._evaluations = 0

    def cell(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        cell, session = args[0], self._session
        is_sampled = session.monitor is not None and session.monitor.is_sampling
        is_sampled |= session.tracker is not None or (session.profiler is not None and session.profiler.is_open)
        if self._gate.depth and session.recorder is None and not (is_sampled or isinstance(cell, OPTIMIZERS)):
            return run(*args, **kwargs)
        if isinstance(cell, OPTIMIZERS):
            return self._optimizer(run, args, kwargs)
        if isinstance(cell, nn.DistributedGradReducer):
            return self._reducer(run, args, kwargs)
        if isinstance(cell, nn.DynamicLossScaleUpdateCell | nn.FixedLossScaleUpdateCell):
            with self._gate.mute():
                return run(*args, **kwargs)
        if runs_as_graph():
            return self._compiled(describe_cell(cell.__class__)[0], contents_of(cell), run, args, kwargs, first=1)
        if is_wrapper(cell):
            return self._wrapper_cell(run, args, kwargs)
        if self._gate.depth and type(cell).__name__.startswith("_Dynamic"):  # one layer and direction of an RNN
            return run(*args, **kwargs)
        if self._gate.depth:
            return self._in_scope(cell, args[1:], kwargs, lambda: run(*args, **kwargs))
        if has_weights(cell):
            self._gate.safely(session.model_called, cell, args[1:], kwargs)
            if (monitor := session.monitor) is not None and monitor.is_sampling and monitor.is_differentiating:
                monitor.guarded(monitor.model_starts, cell, args[1:], kwargs)
            if self._skips_evaluation(cell):
                with self._gate.mute():
                    return run(*args, **kwargs)
        elif session.recorder is None or session.recorder.call_graph.names.path(cell, search=False) is None:
            return run(*args, **kwargs)  # a loss or a data transform: its calls are the script's
        return self._in_scope(cell, args[1:], kwargs, lambda: run(*args, **kwargs))

    def _skips_evaluation(self, model: nn.Cell) -> bool:
        recorder = self._session.recorder
        if recorder is None or model.requires_grad or api._pynative_executor.requires_grad():
            self._evaluations = 0
            return False
        self._evaluations += 1
        if self._evaluations > EVALUATION_PASSES and recorder.micro_step >= EVALUATION_PASSES:
            recorder.call_graph.notes.add(f"only the first {EVALUATION_PASSES} passes of an evaluation are recorded")
            return True
        return False

    def _in_scope(self, cell: nn.Cell, args: Args, kwargs: Kwargs, run: Run, op: str = "") -> Any:
        recorder = self._session.recorder if self._gate.depth < MAX_MODULE_DEPTH else None
        scope = recorder and self._enter(recorder, cell, args, kwargs, op)  # it may meet an error of the job's own
        result = None
        if (profiler := self._session.profiler) is not None and profiler.is_open:
            end = self._gate.safely(profiler.cell_called, cell, describe_cell(cell.__class__)[2], not self._gate.depth)
            run = functools.partial(within, end, run)
        if (tracker := self._session.tracker) is not None:
            run = functools.partial(
                tracker.watch, self._gate.safely(tracker.cell_call, cell, not self._gate.depth), args, run
            )
        self._gate.depth += 1
        try:
            result = run()
            if (monitor := self._session.monitor) is not None and monitor.is_sampling and monitor.is_differentiating:
                monitor.watch_result(cell, result)
            return result
        finally:
            self._gate.depth -= 1
            if recorder is not None and scope is not None:
                # The script may reuse a batch's memory, and unseen code may write at any time.
                leave = recorder.later if self._gate.depth and recorder.call_graph.sees_calls else recorder.now
                leave(recorder.call_graph.leave, scope, tensors_in(result))
            if not self._gate.depth:
                self._gate.safely(self._session.end_step_if_due)

    @staticmethod
    def _enter(recorder: Recorder, cell: nn.Cell, args: Args, kwargs: Kwargs, op: str) -> Scope:
        name, parameters, own_site = describe_cell(cell.__class__)
        site = SITES.current()
        # MindSpore's own cells are placed at the line that calls them.
        scope = Scope(op=op or name, site=own_site if own_site[0] else site, args=to_json(cell_settings(cell)))
        inputs = named_tensors(parameters, args, kwargs)
        if recorder.call_graph.sees_calls:
            recorder.later(recorder.call_graph.enter, cell, scope, site, inputs, recorder.micro_step)
        else:
            recorder.now(recorder.call_graph.enter, cell, scope, site, inputs, recorder.micro_step)
            recorder.call_graph.drawn = seed_hash() if cell.training and may_draw(cell) else 0
        return scope

    def _wrapper_cell(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """A loss scale's wrapper leaves the optimizer out after an overflow. That step still counts."""
        step, is_scaling = self._session.step, isinstance(args[0], nn.TrainOneStepWithLossScaleCell)
        if is_scaling and (monitor := self._session.monitor) is not None:
            monitor.sens_is_scale = True
        result = run(*args, **kwargs)
        if is_scaling and self._session.step == step:
            self._gate.safely(self._session.update_skipped, args[0].optimizer)
        return result

    def _optimizer(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        session, optimizer = self._session, args[0]
        self._gate.safely(session.optimizer_starting, optimizer)
        gradients, monitor = next(iter((*args[1:], *kwargs.values())), None), session.monitor
        if (recorder := session.recorder) is not None:
            recorder.now(recorder.updates.before, optimizer, gradients, SITES.current())
        if monitor is not None:
            monitor.guarded(monitor.update_starts, optimizer, gradients)
        with self._gate.mute():
            result = session.in_phase("optimizer", lambda: run(*args, **kwargs))
        if recorder is not None:
            recorder.now(recorder.updates.after)
        if monitor is not None:
            monitor.guarded(monitor.update_ended)
        self._gate.safely(session.optimizer_stepped, optimizer)
        return result

    def _reducer(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        recorder, gradients = self._session.recorder, tensors_in([args[1:], kwargs])
        if recorder is not None:
            recorder.now(recorder.call_graph.resolve, gradients)
        with self._gate.mute():
            reduce, monitor = functools.partial(run, *args, **kwargs), self._session.monitor
            result = reduce() if monitor is None else monitor.reducing(reduce)
        if recorder is not None:
            recorder.now(recorder.collectives.reduced, args[0], gradients, tensors_in(result), SITES.current())
        if monitor is not None:
            monitor.guarded(monitor.reduced, [t for _, t in gradients], [t for _, t in tensors_in(result)])
        return result

    def jit(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        executor = args[0]
        if self._gate.depth and self._session.recorder is None:
            return run(*args, **kwargs)
        if executor.fn.__module__ == "mindspore.amp":  # all_finite
            with self._gate.mute():
                return run(*args, **kwargs)
        contents = self._gate.safely(contents_of, executor.fn, executor.obj) or Contents()
        name = f"mindspore.jit({executor.fn.__name__})"
        return self._compiled(name, contents, run, args, kwargs, first=1 + (executor.obj is not None))

    def _compiled(self, name: str, contents: Contents, run: Run, args: Args, kwargs: Kwargs, *, first: int) -> Any:
        """A graph is one call. If it holds an optimizer, it is a step too."""
        session, given, sens = self._session, args[first:], None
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
        recorder, site = session.recorder, SITES.current()
        if model is not None and not (contents.optimizers or contents.differentiated) and self._skips_evaluation(model):
            recorder = None
        outputs: Named = []
        result = None
        if (monitor := session.monitor) is not None and (contents.optimizers or contents.differentiated):
            monitor.guarded(monitor.graph_starts, given, kwargs)
            if model is not None:
                monitor.guarded(monitor.model_starts, model, given, kwargs)
            for optimizer in contents.optimizers:
                monitor.guarded(monitor.update_starts, optimizer, None)
            if contents.scales:
                monitor.guarded(monitor.graph_scales, contents.scales[0], contents.optimizers)

        def sealed() -> Any:
            nonlocal result, outputs
            weights = contents.weights() if recorder is not None else []
            pending = Pending(Operator(name), site, [*named_tensors((), given, kwargs), *weights], {}, Kind.OPAQUE)
            if recorder is not None:
                recorder.now(recorder.start_compiled, pending, contents)
            with self._gate.mute():
                result = session.in_graph(name, contents.models, lambda: run(*args, **kwargs))
            if recorder is not None:
                outputs = recorder.now(recorder.finish_compiled, pending, contents, tensors_in(result), sens) or []
            return [tensor for _, tensor in outputs]

        if model is not None and recorder is not None:
            self._in_scope(model, given, kwargs, sealed, name)
        else:
            sealed()
        if recorder is not None and (contents.optimizers or contents.differentiated):
            recorder.now(recorder.backward.begin, [named for named in outputs if named[1].size == 1][:1], site, sens)
            recorder.now(recorder.updates.after, may_be_skipped=bool(contents.scales))
        if monitor is not None and (contents.optimizers or contents.differentiated):
            monitor.guarded(monitor.differentiated, result, sens, contents.differentiated, result)
            monitor.guarded(monitor.update_ended)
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
