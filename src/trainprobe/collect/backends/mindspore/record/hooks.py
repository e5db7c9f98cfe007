"""Passes MindSpore's events on to the recorder of the step."""

from __future__ import annotations

import functools
from typing import Any

from mindspore import nn

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.cells import cell_settings, describe_cell, named_tensors
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks import surface
from trainprobe.collect.backends.mindspore.hooks.graphs import GraphCall
from trainprobe.collect.backends.mindspore.names import own_weights
from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.randomness import seed_hash
from trainprobe.collect.backends.mindspore.record.loss_scales import scalar_in
from trainprobe.collect.backends.mindspore.record.recorder import Pending, Recorder, may_draw
from trainprobe.collect.backends.mindspore.session import Session
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.events import BackwardCall, Collective, Collector, ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.record.arguments import Named, to_json
from trainprobe.collect.record.call_graph import Scope
from trainprobe.collect.settings import EVALUATION_PASSES, Settings
from trainprobe.store.run.schema import MAX_MODULE_DEPTH, Kind


class RecordingHooks(Collector):
    def __init__(self, settings: Settings, session: Session) -> None:
        super().__init__(settings, session)
        self._session, self._gate = session, session.gate
        self._evaluations = 0

    @property
    def sees_modules(self) -> bool:
        return self._session.recording_level is not None

    @property
    def sees_operators(self) -> bool:
        return self._session.recording_level == "api"

    @property
    def sees_collectives(self) -> bool:
        return True

    def subscribe(self, subscriptions: Subscriptions) -> None:
        subscriptions.around(internals.CUSTOM_BPROP, self._gate.guarded(self._around_bprop))
        subscriptions.around(internals.FUNCTION, self._gate.guarded(self._around_function))
        subscriptions.around(internals.WAIT, self._gate.guarded(self._around_wait))

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        if (recorder := self._session.recorder) is None or self._gate.depth > MAX_MODULE_DEPTH:
            return run()
        if call.is_pass and self._skips_evaluation(recorder, call.module):
            with self._gate.mute():
                return run()
        return self._in_scope(recorder, call, run)

    def _skips_evaluation(self, recorder: Recorder, model: nn.Cell) -> bool:
        self._evaluations = 0 if model.requires_grad or internals.is_differentiating() else self._evaluations + 1
        if self._evaluations > EVALUATION_PASSES and recorder.micro_step >= EVALUATION_PASSES:
            recorder.call_graph.notes.add(f"only the first {EVALUATION_PASSES} passes of an evaluation are recorded")
            return True
        return False

    def _in_scope(self, recorder: Recorder, call: ModuleCall, run: Run) -> Any:
        cell, call_graph, site = call.module, recorder.call_graph, SITES.current()
        name, parameters, own_site = describe_cell(cell.__class__)
        scope = Scope(
            op=call.name if call.is_compiled else name,
            site=own_site if own_site[0] else site,  # MindSpore's own cells are placed at the line that calls them
            args=to_json(cell_settings(cell)),
        )
        enter = recorder.later if call_graph.sees_calls else recorder.now
        enter(
            call_graph.enter, cell, scope, site, named_tensors(parameters, call.args, call.kwargs), recorder.micro_step
        )
        if not call_graph.sees_calls:
            call_graph.drawn = seed_hash() if cell.training and may_draw(cell) else 0
        result = None
        try:
            result = run()
            return result
        finally:
            # The script may reuse a batch's memory, and unseen code may write at any time.
            leave = recorder.now if call.is_outermost else enter
            leave(call_graph.leave, scope, tensors_in(result))

    def around_graph(self, call: GraphCall, run: Run) -> Any:
        recorder, contents, model = self._session.recorder, call.contents, call.model
        if recorder is None or (model is not None and not contents.trains and self._skips_evaluation(recorder, model)):
            return run()
        site, result = SITES.current(), None
        outputs: Named = []

        def sealed() -> Any:
            nonlocal result, outputs
            tensors = [*named_tensors((), call.args, call.kwargs), *contents.weights()]
            pending = Pending(Operator(call.name), site, tensors, {}, Kind.OPAQUE)
            recorder.now(recorder.start_compiled, pending, contents)
            result = run()
            outputs = recorder.now(recorder.finish_compiled, pending, contents, tensors_in(result), call.sens) or []
            return [tensor for _, tensor in outputs]

        if model is None:
            sealed()
        else:
            self._in_scope(recorder, ModuleCall(model, call.name, call.args, call.kwargs, True, True, True), sealed)
        if contents.trains:
            losses = [named for named in outputs if named[1].size == 1][:1]
            recorder.now(recorder.backward.begin, losses, site, call.sens)
            recorder.now(recorder.updates.after, may_be_skipped=bool(contents.scales))
        return result

    def around_operator(self, call: Any, run: Run) -> Any:
        recorder, operator, args = self._session.recorder, call.operator, call.args
        if recorder is None or operator.collective:
            return run()
        pending = Pending(operator, SITES.current(), *operator.split(args, call.kwargs))
        pending.replay = operator.replay(args, call.kwargs, pending.tensors)
        if operator.writes:
            _about_to_write(recorder, pending, operator.written(args))
        self._gate.on_inner_operator = functools.partial(self._inner_operator, recorder, pending)
        try:
            result = run()
        finally:
            self._gate.on_inner_operator = None
        results = tensors_in(result)[: operator.results]
        if pending.written or (operator.escapes and "numpy" in operator.name):  # an array shares the memory
            recorder.now(recorder.finish_call, pending, results)
        elif results or operator.escapes:
            recorder.later(recorder.finish_call, pending, results)
        return result

    def _inner_operator(self, recorder: Recorder, pending: Pending, call: Call) -> None:
        if (operator := self._session.safely(surface.describe, call)) is not None and operator.writes:
            _about_to_write(recorder, pending, operator.written(call.args))

    def around_collective(self, collective: Collective, run: Run) -> Any:
        call: Any = collective.call
        if (recorder := self._session.recorder) is None:
            return run()
        tensors, values = call.operator.split(call.args, call.kwargs)
        row = recorder.now(recorder.collectives.before, call.operator, tensors, values, SITES.current())
        result = run()
        if row is not None:
            waits = values.get("async_op") is not False
            recorder.now(recorder.collectives.launched, row, tensors, result, is_asynchronous=waits)
        return result

    def _around_wait(self, call: Call, run: Run) -> Any:
        result = run()
        if (recorder := self._session.recorder) is not None and recorder.collectives.unfinished:
            recorder.now(recorder.collectives.waited, call.args[0])
        return result

    def around_reduction(self, call: Call, run: Run) -> Any:
        if (recorder := self._session.recorder) is None:
            return run()
        recorder.now(recorder.call_graph.resolve, gradients := tensors_in([call.args[1:], call.kwargs]))
        result = run()
        recorder.now(recorder.collectives.reduced, call.args[0], gradients, tensors_in(result), SITES.current())
        return result

    def _around_bprop(self, call: Call, run: Run) -> Any:
        cell = call.args[0]
        name, parameters, _ = describe_cell(cell.__class__)
        weights = [(name, weight) for _, name, weight in own_weights(cell)]
        if hasattr(cell, "internal_params"):  # recomputation, which returns the gradients of a whole block
            weights = [(weight.name, weight) for weight in cell.internal_params]
        tensors = [*named_tensors(parameters, call.args[1:], call.kwargs), *weights]
        return self._custom(f"{name}.bprop", tensors, call, run)

    def _around_function(self, call: Call, run: Run) -> Any:
        name = f"{call.args[0].__module__}.{call.args[0].__qualname__}"
        return self._custom(name, named_tensors((), call.args[1:], call.kwargs), call, run)

    def _custom(self, name: str, tensors: Named, call: Call, run: Run) -> Any:
        if (recorder := self._session.recorder) is None:
            return run()
        pending = Pending(Operator(name), SITES.current(), tensors, {}, Kind.FUNCTION)
        pending.replay = self._session.safely(pending.operator.replay, call.args[1:], call.kwargs, tensors)
        recorder.now(recorder.start_call, pending)
        result = None
        recorder.call_graph.gradients.in_function += 1
        try:
            result = run()
            return result
        finally:
            recorder.now(recorder.finish_function, pending, tensors_in(result))

    def tracing_starts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.later(recorder.note_batch, tensors_in([args, kwargs]))
            recorder.later(recorder.call_graph.gradients.start_graph)

    def tracing_ended(self) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.now(setattr, recorder.call_graph.gradients, "has_graph", True)

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        if (recorder := self._session.recorder) is None:
            return run()
        site, result = SITES.current(), None
        recorder.now(recorder.backward.begin, tensors_in(call.roots), site, call.seeds)
        try:
            result = run()
            return result
        finally:
            recorder.now(recorder.backward.end, call.weights, tensors_in(result), site)

    def around_scaling(self, call: Call, run: Run) -> Any:
        result, recorder = run(), self._session.recorder
        if recorder is not None and (scale := recorder.now(scalar_in, call.args[0].scale_value)):
            given, factor = tensors_in([call.args[1:], call.kwargs]), scale if call.name == "scale" else scale**-1
            recorder.now(recorder.loss_scales.scaled, given, tensors_in(result), factor)
        return result

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.now(recorder.updates.before, optimizer, gradients, SITES.current())

    def update_ended(self, optimizer: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.now(recorder.updates.after)

    def update_skipped(self) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.updates.skipped = True


def _about_to_write(recorder: Recorder, pending: Pending, targets: list[Any]) -> None:
    known = [tensor for _, tensor in pending.written]
    fresh = [(n, t) for n, t in pending.tensors if any(t is x for x in targets) and not any(t is x for x in known)]
    if fresh:
        recorder.now(recorder.start_call, pending)
        pending.written += fresh[: len(targets)]
