"""Records a step, and shows a leader or a follower each place where it keeps or takes values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from mindspore import Parameter, Tensor, communication, ops

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.cells import describe_cell, named_tensors
from trainprobe.collect.backends.mindspore.follow.operators import Operators
from trainprobe.collect.backends.mindspore.follow.tensors import Tensors
from trainprobe.collect.backends.mindspore.hooks.graphs import GraphCall
from trainprobe.collect.backends.mindspore.names import TREE
from trainprobe.collect.backends.mindspore.optimizers import states_of, weights_of
from trainprobe.collect.backends.mindspore.record.hooks import RecordingHooks
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.ending import end_job
from trainprobe.collect.events import BackwardCall, ModuleCall
from trainprobe.collect.follow.job import Parties
from trainprobe.collect.follow.models import code_of
from trainprobe.collect.follow.party import Party
from trainprobe.collect.hooks import Run
from trainprobe.collect.record.arguments import Named
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import Folder


@dataclasses.dataclass
class _Step:
    recorder: Recorder
    party: Party
    tensors: Tensors
    operators: Operators


class FollowingHooks(RecordingHooks):
    _parties: Parties
    _current: _Step | None = None

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._parties = Parties(self._settings, TREE, self._session.framework, rank, world_size)

    def begin_step(self, step: int, is_under_way: bool) -> None:
        if self._parties.is_over(step, is_training=self._session.is_training):
            if communication.GlobalComm.INITED:
                ops.AllReduce()(Tensor([0.0])).asnumpy()  # another rank may still need this one
            end_job(self._settings, self._session.block_ended)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_parties"):
            self._parties.close()

    def _step(self, recorder: Recorder) -> _Step:
        if self._current is None or self._current.recorder is not recorder:
            session, tensors = self._session, Tensors(recorder.call_graph)
            party = self._parties.begin(tensors, session.step, is_training=session.is_training)
            self._current = _Step(recorder, party, tensors, Operators(recorder, party, tensors))
            recorder.on_write = lambda: party.write(int, is_training=session.is_training)
        return self._current

    def around_graph(self, call: GraphCall, run: Run) -> Any:
        if self._session.recorder is not None and (call.contents.models or call.contents.trains):
            raise TrainprobeError("values inside a MindSpore graph cannot be kept or replaced; run with MS_JIT=0")
        return super().around_graph(call, run)

    def tracing_starts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The batch is recorded where it is first used, once it has been taken."""
        super().tracing_starts((), {})

    def _in_scope(self, recorder: Recorder, call: ModuleCall, run: Run) -> Any:
        recorder.now(self._entering, recorder, call)
        result = None
        try:
            result = super()._in_scope(recorder, call, run)
            return result
        finally:
            recorder.now(self._leaving, recorder, tensors_in(result))

    def _entering(self, recorder: Recorder, call: ModuleCall) -> None:
        step, call_graph, cell = self._step(recorder), recorder.call_graph, call.module
        inputs = named_tensors(describe_cell(cell.__class__)[1], call.args, call.kwargs)
        if call.is_pass:
            call_graph.names.path(cell, search=True)
            root = next((root for root in call_graph.names.models() if id(cell) in TREE.walk(root)), cell)
            step.party.begin_pass(root, builds_graph=internals.is_differentiating())
        if call_graph.in_script:
            _take_batches(step, inputs, is_argument=call.is_pass)
        if step.party.is_boundary(cell):
            call_graph.resolve(inputs)
        step.party.enter(cell, code_of(cell, "construct"), inputs)

    def _leaving(self, recorder: Recorder, outputs: Named) -> None:
        step = self._step(recorder)
        step.party.leave(outputs)
        for _, tensor in outputs:
            node, number = internals.node_of(tensor), step.tensors.number(tensor)
            if node is not None and not node.is_leaf() and step.party.begins_to_want_gradient(number):
                arrived = functools.partial(
                    recorder.now, _gradient_arrived, step, number, internals.output_index(tensor)
                )
                node.register_prehook(arrived)

    def around_operator(self, call: Any, run: Run) -> Any:
        recorder = self._session.recorder
        if recorder is None or call.operator.collective:
            return super().around_operator(call, run)
        if (step := self._current) is None or step.recorder is not recorder:
            step = recorder.now(self._step, recorder)
        if step is None:
            return run()
        prepared = None if self._gate.depth else recorder.now(_before_operator, step, call)
        result = super().around_operator(call, functools.partial(self._run, step, call, run))
        if step.operators.has_shared_draw:
            recorder.now(step.party.note_shared_draw, len(recorder.call_graph.calls))
        if prepared is not None:
            given = [] if call.operator.is_random else prepared
            step.party.prepared(given, tensors_in(result), is_shared_draw=step.operators.has_shared_draw)
        return result

    def _run(self, step: _Step, call: Any, run: Run) -> Any:
        try:
            return step.operators.run(call, run)
        except Exception as error:  # its own code is guarded, so this is the job's
            self._gate.jobs_error = error
            raise

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        result = super().around_backward(call, run)
        if call.trains and self._current is not None:
            self._current.party.takes_batches = False
        return result

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.now(self._take_state, recorder, optimizer)
        super().update_starts(optimizer, gradients)

    def _take_state(self, recorder: Recorder, optimizer: Any) -> None:
        states = states_of(optimizer)
        weights = enumerate(weights_of(optimizer))
        self._step(recorder).party.update_starts([(w, {k: each[n] for k, each in states.items()}) for n, w in weights])


def _before_operator(step: _Step, call: Any) -> Named | None:
    """Returns the tensors of a call that only prepares a batch."""
    tensors = call.operator.split(call.args, call.kwargs)[0]
    if step.recorder.call_graph.is_data(tensors):
        return list(tensors)
    _take_batches(step, tensors, is_argument=False, written=next(iter(call.operator.written(call.args)), None))
    return None


def _take_batches(step: _Step, tensors: Named, *, is_argument: bool, written: Any = None) -> None:
    call_graph, registry = step.recorder.call_graph, step.recorder.call_graph.registry
    new = [(name, t) for name, t in tensors if not isinstance(t, Parameter) and registry.entry(t) is None]
    carried = [tensor for _, tensor in new if registry.is_carried(tensor)]
    given = [named for named in new if call_graph.is_data([named]) or registry.is_carried(named[1])]
    given = [(name, tensor) for name, tensor in given if call_graph.names.weight(tensor) is None]
    step.party.batches(given, is_argument=is_argument, carried=carried, written=written)


def _gradient_arrived(step: _Step, output: int, slot: int, gradients: Sequence[Any]) -> None:
    if slot < len(gradients) and isinstance(gradient := gradients[slot], Tensor):
        step.party.gradient(output, gradient, step.recorder.call_graph.gradients.loss_scale)
