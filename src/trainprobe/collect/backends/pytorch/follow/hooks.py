"""Records a step, and shows a leader or a follower each place where it keeps or takes values."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import Named, tensors_in
from trainprobe.collect.backends.pytorch.follow.operators import Operators, is_draw
from trainprobe.collect.backends.pytorch.follow.tensors import Tensors
from trainprobe.collect.backends.pytorch.names import TREE, uncompiled
from trainprobe.collect.backends.pytorch.operators import Operator
from trainprobe.collect.backends.pytorch.record.hooks import RecordingHooks
from trainprobe.collect.backends.pytorch.record.module_calls import named_inputs
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.ending import end_job
from trainprobe.collect.events import BackwardCall, ModuleCall
from trainprobe.collect.follow.job import Parties
from trainprobe.collect.follow.models import code_of
from trainprobe.collect.follow.party import Party
from trainprobe.collect.hooks import Call, Run
from trainprobe.collect.module_tree import ModuleTree, Weight
from trainprobe.collect.record.call_graph import Scope
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import MAX_MODULE_DEPTH

_OBJECT_DEPTH = 3


def _weights_and_shards(module: torch.nn.Module) -> Iterator[Weight]:
    """ZeRO 3 keeps a rank's part beside a parameter that is mostly empty."""
    for role, name, weight in TREE.own_weights(module):
        yield role, name, weight
        if (shard := vars(weight).get("ds_tensor")) is not None:
            yield role, f"{name}#shard", shard


_WITH_SHARDS = ModuleTree(TREE.children, _weights_and_shards)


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
        self._parties = Parties(self._settings, _WITH_SHARDS, self._session.framework, rank, world_size)

    def begin_step(self, step: int, is_under_way: bool) -> None:
        if self._parties.is_over(step, is_training=self._session.is_training):
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.barrier()  # another rank may still need this one
            end_job(self._settings, self._session.block_ended)

    def end_step(self) -> None:
        self._current = None

    def close(self) -> None:
        super().close()
        if hasattr(self, "_parties"):
            self._parties.close()

    def _step(self, recorder: Recorder) -> _Step:
        if self._current is None or self._current.recorder is not recorder:
            session, tensors = self._session, Tensors(recorder.call_graph)
            party = self._parties.begin(tensors, session.step, is_training=session.is_training)
            self._current = _Step(recorder, party, tensors, Operators(recorder, party, tensors))
            recorder.on_write = lambda moved: party.write(moved, is_training=session.is_training)
            recorder.call_graph.gradients.on_total = functools.partial(_gradient_arrived, weakref.ref(self._current))
        return self._current

    def _enter_module(self, recorder: Recorder, call: ModuleCall) -> Scope | None:
        if len(recorder.call_graph.scopes) <= MAX_MODULE_DEPTH:
            recorder.guarded(self._entering, recorder, call)
        return super()._enter_module(recorder, call)

    def _entering(self, recorder: Recorder, call: ModuleCall) -> None:
        step, call_graph, module = self._step(recorder), recorder.call_graph, call.module
        party, inputs = step.party, named_inputs(module, call.args, call.kwargs)
        if call_graph.backward_depth:
            for _, tensor in inputs:
                party.repeat(tensor)
            return
        if call.is_pass:
            call_graph.names.path(module, search=True)
            root = next((root for root in call_graph.names.models() if id(module) in TREE.walk(root)), module)
            party.begin_pass(root, builds_graph=torch.is_grad_enabled() or bool(call_graph.function_depth))
        if call_graph.in_script:
            self._take_batches(
                step, inputs or _inside_objects([*call.args, *call.kwargs.values()]), is_argument=call.is_pass
            )
        if party.is_boundary(module):
            call_graph.resolve(inputs, call_graph.sites.current())
        party.enter(module, code_of(uncompiled(module), "forward"), inputs)

    def _leave_module(self, recorder: Recorder, scope: Scope, call: ModuleCall, result: Any) -> None:
        super()._leave_module(recorder, scope, call, result)
        if call.module is not None:
            recorder.guarded(self._leaving, recorder, tensors_in(result))

    def _leaving(self, recorder: Recorder, outputs: Named) -> None:
        party, call_graph = self._step(recorder).party, recorder.call_graph
        if not call_graph.backward_depth:
            party.leave(outputs)
        for _, tensor in outputs:
            if tensor.grad_fn is not None and party.wants_gradient(number := call_graph.registry.peek(tensor)):
                call_graph.gradients.watch(tensor, number)

    def _take_batches(self, step: _Step, tensors: Named, *, is_argument: bool, written: Any = None) -> None:
        """Those that the recorder has yet to see, and that no call of this step has made."""
        call_graph, given, carried = step.recorder.call_graph, [], []
        for name, tensor in tensors:
            memory = call_graph.registry.memory(tensor)
            if memory is None or memory.uninitialised or tensor.grad_fn is not None or memory.name:
                continue
            if (weight := call_graph.names.weight(tensor)) is not None and weight[1]:
                # Before the first pass, the script may still be initialising or sharding its model.
                for root in call_graph.names.models() if step.party.has_passes or self._session.step else ():
                    step.party.meet(root, is_called=False)
            elif not (memory.computed and memory.views) and call_graph.registry.peek(tensor) < 0:
                given.append((name, tensor))
                carried += [tensor] * memory.computed
        step.party.batches(given, is_argument=is_argument, carried=carried, written=written)

    def _record(self, recorder: Recorder, operator: Operator, call: Call, run: Run) -> Any:
        step = (
            None
            if self._emitter.in_optimizer or not internals.can_observe()
            else recorder.guarded(self._step, recorder)
        )
        if step is None:
            return super()._record(recorder, operator, call, run)
        prepared = recorder.guarded(self._before_operator, step, operator, call)
        count = len(recorder.call_graph.calls)
        result = super()._record(recorder, operator, call, functools.partial(self._run, step, operator, call, run))
        if step.operators.has_shared_draw:
            step.party.note_shared_draw(count)
        if prepared is not None:
            recorder.guarded(_after_preparing, step, operator, prepared, result)
        return result

    def _run(self, step: _Step, operator: Operator, call: Call, run: Run) -> Any:
        try:
            return step.operators.run(operator, call, run)
        except Exception as error:  # its own code is guarded, so this is the job's; a checkpoint ends with one
            self._session.jobs_error = error
            raise

    def _before_operator(self, step: _Step, operator: Operator, call: Call) -> Named | None:
        """Returns the tensors of a call that only prepares a batch."""
        call_graph = step.recorder.call_graph
        if not call_graph.in_script or call_graph.backward_depth or operator.allocates:
            return None
        names = [*operator.parameters, *(f"arg{place}" for place in range(len(call.args)))]
        tensors = tensors_in(dict(zip(names, call.args, strict=False)) | {**call.kwargs, "out": None})
        if not any(call_graph.is_computed(tensor) for _, tensor in tensors):
            return tensors
        written = tensors[0][1] if operator.in_place else None
        self._take_batches(step, tensors[operator.overwrites :], is_argument=False, written=written)
        return None

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        result = super().around_backward(call, run)
        if call.trains and self._current is not None:
            self._current.party.takes_batches = False
        return result

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.guarded(self._take_state, recorder, optimizer)
        super().update_starts(optimizer, gradients)

    def _take_state(self, recorder: Recorder, optimizer: Any) -> None:
        step = self._step(recorder)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = (dict(tensors_in(optimizer.state.get(weight, {}))) for weight in weights)
        step.party.update_starts(list(zip(weights, states, strict=True)))


def _after_preparing(step: _Step, operator: Operator, given: Named, result: Any) -> None:
    results = tensors_in(result) or (given[:1] if operator.in_place else [])
    step.party.prepared([] if is_draw(operator) else given, results, is_shared_draw=step.operators.has_shared_draw)


def _gradient_arrived(reference: weakref.ref[_Step], output: int, gradient: torch.Tensor) -> None:
    if (step := reference()) is not None:
        scale = step.recorder.call_graph.gradients.loss_scale
        step.party.gradient(output, gradient, 1.0 if scale is None else float(scale))


def _inside_objects(values: list[Any]) -> Named:
    """A batch may be an object of the script's own."""
    for _ in range(_OBJECT_DEPTH):
        holders = [vars(value) for value in values if hasattr(value, "__dict__") and not callable(value)]
        if found := tensors_in(holders):
            return found
        values = [value for holder in holders for value in holder.values()]
    return []
