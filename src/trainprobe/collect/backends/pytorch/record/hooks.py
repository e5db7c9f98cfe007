"""Passes PyTorch's events on to the recorder of the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.config.draw_mode import note_if_random
from trainprobe.collect.backends.pytorch.hooks.replacements import Replacements
from trainprobe.collect.backends.pytorch.names import uncompiled
from trainprobe.collect.backends.pytorch.operators import Operator, describe, describe_replacement
from trainprobe.collect.backends.pytorch.record.by_token.tracer import TokenTracer
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.compiled.inside import CompiledCode
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.backends.pytorch.session import Session
from trainprobe.collect.events import BackwardCall, Collective, Collector, ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.record.call_graph import Scope
from trainprobe.collect.settings import Settings
from trainprobe.store.folder import Folder

_PLUMBING = ("_NoopSaveInputs", "BackwardHookFunction", "_DDPSink")  # they only carry hooks or hold on to tensors


class RecordingHooks(Collector):
    def __init__(self, settings: Settings, session: Session) -> None:
        super().__init__(settings, session)
        self._session, self._emitter = session, session.emitter
        self._in_call = False  # what an operator does inside is its own affair
        self._compiled = CompiledCode(looks_inside=session.is_recording_job and not settings.precheck)
        self._only_traces = False  # in a pass that is not recorded
        self._folder: Folder | None = None
        self._tokens: TokenTracer | None = None
        if session.is_recording_job and not (settings.precheck or settings.is_paired):
            self._tokens = TokenTracer(session, self._path_of, traces_all=settings.budget is not None)

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder = folder

    def end_step(self) -> None:
        if self._tokens is not None:
            self._tokens.step_ended(self._folder, is_next_chosen=self._settings.wants_step(self._session.step + 1))

    def flush(self, failed: bool) -> None:
        if self._tokens is not None:
            self._tokens.write(self._folder)

    def close(self) -> None:
        self._compiled.close()
        if self._tokens is not None:
            self._tokens.close()

    def _path_of(self, model: torch.nn.Module) -> str:
        recorder = self._session.recorder
        return (recorder and recorder.call_graph.names.path(model, search=False)) or ""

    @property
    def sees_modules(self) -> bool:
        """A step may begin inside a custom function, so those are watched while passes are counted."""
        session = self._session
        is_counting = session.counts_passes and session.is_recording_job
        return session.recorder is not None or is_counting or self._follows_generation

    @property
    def sees_operators(self) -> bool:
        """An optimizer's own calls are not recorded, at either level, but their dtypes are noted."""
        recorder = self._session.recorder
        return recorder is not None and (recorder.call_graph.sees_calls or self._emitter.in_optimizer)

    @property
    def sees_collectives(self) -> bool:
        return self._session.recorder is not None

    def subscribe(self, subscriptions: Subscriptions) -> None:
        subscriptions.around(internals.FUNCTION, self._around_function)
        if (recorder := self._session.recorder) is None:
            return
        subscriptions.around(internals.REGISTER_PARAMETER, self._around_registration)
        subscriptions.after(internals.CHECKPOINT, self._checkpoint_began)
        subscriptions.after(internals.RECOMPUTATION, self._recomputation_began)
        subscriptions.before(internals.RESIZE, self._resizing)
        subscriptions.after(internals.COALESCING, self._batch_began)
        subscriptions.after(internals.COLLECTIVE_BATCH, self._batch_launched)
        subscriptions.after(internals.WAIT, self._waited)
        if recorder.prechecks:  # it judges a replaced operator by the original's meaning, and so as one call
            subscriptions.callback((replacements := Replacements()).undo)
            replacements.divert(self._as_one_call)

    def _recorder(self) -> Recorder | None:
        """The one that this call belongs to."""
        recorder, emitter = self._session.recorder, self._emitter
        if recorder is None or emitter.suspended or emitter.in_optimizer or self._in_call or self._only_traces:
            return None
        if emitter.is_on_training_thread():
            return recorder
        recorder.call_graph.notes.add("calls made on other threads are not seen")
        return None

    def module_missed(self) -> None:
        self._recorder()

    def around_missed_module(self, call: Call, run: Run) -> Any:
        session = self._session
        is_chosen = session.recorder is not None or (session.thread is None and self._settings.wants_step(0))
        if is_chosen or self._follows_generation:
            return self._traced(call.args[0], call.args[1:], call.kwargs, run, None)
        return run()

    @property
    def _follows_generation(self) -> bool:
        return self._tokens is not None and self._tokens.goes_on and not self._session.is_training

    def _traced(self, module: Any, args: Any, kwargs: Any, run: Run, sees_calls: bool | None) -> Any:
        if self._tokens is None or module is None or internals.is_compiling() or not internals.can_observe():
            return run()
        return self._tokens.around_module(module, args, kwargs, run, sees_calls=sees_calls)

    def _unrecorded_pass(self, recorder: Recorder, call: ModuleCall, run: Run) -> Any:
        """A generation's tokens are traced to its end, which costs little beside recording its calls."""
        if self._tokens is not None and self._tokens.has_generated and not call.is_sealed:
            self._only_traces = True
            try:
                result = self._traced(call.module, call.args, call.kwargs, run, recorder.call_graph.sees_calls)
            finally:
                self._only_traces = False
        else:
            if self._tokens is not None:
                self._tokens.skipped(call.module)
            with self._emitter.suspension():
                result = run()
        recorder.guarded(recorder.passes.skipped, (call.args, call.kwargs), result)
        return result

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        if self._only_traces or (self._session.recorder is None and self._follows_generation):
            return self._traced(call.module, call.args, call.kwargs, run, None)
        if (recorder := self._recorder()) is None or not internals.can_observe():
            return run()
        module, args, kwargs = call.module, call.args, call.kwargs
        if module is None:
            scope = recorder.guarded(recorder.modules.enter_compiled, call.name, args, kwargs)
        elif call.is_pass and not recorder.guarded(recorder.passes.admits, module, args, kwargs):
            return self._unrecorded_pass(recorder, call, run)
        elif call.is_outermost and not (call.is_pass or recorder.guarded(_takes_results, recorder.call_graph, args)):
            return run()  # a data transform
        else:
            scope = self._enter_module(recorder, call)
            if isinstance(model := uncompiled(module), torch.nn.parallel.DistributedDataParallel):
                recorder.guarded(recorder.backward.will_reduce, model)
        if call.is_compiled:
            run = functools.partial(self._compiled.run, recorder, lambda: self._emitter.in_optimizer, module, run)
        if self._tokens is not None and not recorder.call_graph.backward_depth:
            run = functools.partial(self._traced, module, args, kwargs, run, recorder.call_graph.sees_calls)
        result = None
        try:
            result = run()
            return result
        finally:
            if scope is not None:
                self._leave_module(recorder, scope, call, result)
                if call.is_outermost:
                    recorder.passes.returned()

    def _enter_module(self, recorder: Recorder, call: ModuleCall) -> Scope | None:
        return recorder.guarded(recorder.modules.enter, call.module, call.args, call.kwargs, sealed=call.is_sealed)

    def _leave_module(self, recorder: Recorder, scope: Scope, call: ModuleCall, result: Any) -> None:
        recorder.guarded(recorder.modules.leave, scope, result)

    def around_operator(self, call: Call, run: Run) -> Any:
        if (recorder := self._session.recorder) is None or self._in_call:
            return run()
        if self._only_traces and self._tokens is not None:
            return self._tokens.around_operator(call.function, call.args, call.kwargs, run)
        try:
            operator = describe(call.function)
        except Exception:  # an object of another library's that cannot be described goes unseen
            operator = None
        if operator is None or operator.ignored:
            if operator is not None and operator.exposes:
                recorder.guarded(recorder.api.address_taken, call.args[0])
            elif operator is not None and operator.adds_hook:
                recorder.guarded(recorder.call_graph.gradients.hook_added, call.args[0])
            return run()
        if operator.maybe_random and not (recorder.call_graph.backward_depth or internals.is_capturing()):
            note_if_random(self._session.configuration.draws, call.function, call.args, call.kwargs)
        if self._tokens is not None and self._tokens.is_watching:
            run = functools.partial(self._tokens.around_operator, call.function, call.args, call.kwargs, run)
        return self._record(recorder, operator, call, run)

    def _as_one_call(self, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
        operator, mode = describe_replacement(name, replacement), self._emitter.mode

        def diverted(*args: Any, **kwargs: Any) -> Any:
            recorder = None if internals.is_compiling() or self._in_call or operator.ignored else self._session.recorder
            if recorder is None or not internals.function_modes_are_on() or not mode.is_placed():
                return replacement(*args, **kwargs)
            with mode.placed(False):  # PyTorch's own function would hand the mode its replacement, to run twice
                run = functools.partial(replacement, *args, **kwargs)
                return self._record(recorder, operator, Call(replacement, name, args, kwargs), run)

        return diverted

    def _record(self, recorder: Recorder, operator: Operator, call: Call, run: Run) -> Any:
        if self._emitter.in_optimizer:
            result = run()
            if type(result) is torch.Tensor:
                recorder.updates.dtypes.add(result.dtype)
            return result
        pending = recorder.guarded(recorder.api.before, operator, call.args, call.kwargs)
        self._in_call = True
        try:
            result = run()
        finally:
            self._in_call = False
        if pending is not None:
            recorder.guarded(recorder.api.after, pending, result)
        return result

    def _around_function(self, call: Call, run: Run) -> Any:
        function, args = call.args[0], call.args[1:]
        if function.__name__ in _PLUMBING and function.__module__.startswith("torch."):
            return run()
        earlier, recorder = self._session.recorder, self._recorder()
        pending = recorder and recorder.guarded(recorder.api.before_function, function, args, call.kwargs)
        result = None
        try:
            result = run()
            return result
        finally:
            if recorder is not None and pending is not None:
                recorder.guarded(recorder.api.after_function, pending, result)
            if self._session.recorder is not earlier and (begun := self._recorder()) is not None:
                begun.guarded(begun.api.began_inside_function, (args, call.kwargs), result)

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        # The compiler traces a backward pass on tensors without data.
        if (recorder := self._recorder()) is None or not internals.can_observe() or internals.is_compiling():
            return run()
        if self._tokens is not None:
            self._tokens.let_go()
        recorder.guarded(recorder.backward.begin, call.roots or call.freed_roots, call.seeds)
        try:
            return run()
        finally:
            recorder.guarded(recorder.backward.end, accumulated=call.trains)

    def around_collective(self, collective: Collective, run: Run) -> Any:
        recorder = self._recorder()
        in_flight = recorder and recorder.guarded(recorder.collectives.before, collective)
        work = run()
        if recorder is not None and in_flight is not None:
            recorder.guarded(recorder.collectives.launched, in_flight, work)
        return work

    def _batch_began(self, call: Call, result: None) -> None:
        if recorder := self._recorder():
            recorder.collectives.is_batching = True

    def _batch_launched(self, call: Call, work: Any) -> None:
        if recorder := self._recorder():
            recorder.guarded(recorder.collectives.batch_launched, work)

    def _waited(self, call: Call, result: Any) -> None:
        if (recorder := self._recorder()) and not internals.is_capturing():
            recorder.guarded(recorder.collectives.waited, call.args[0])

    def _around_registration(self, call: Call, run: Run) -> Any:
        given = dict(zip(("module", "name", "param"), call.args, strict=False)) | call.kwargs
        # FSDP and its like swap theirs in every step.
        is_first = given.get("name") not in vars(call.args[0]).get(internals.PARAMETERS, ())
        run()
        if is_first and given["param"] is not None and (recorder := self._recorder()):
            recorder.guarded(recorder.api.weight_made, given["param"])

    def _checkpoint_began(self, call: Call, result: None) -> None:
        """A checkpoint that is not reentrant has no node of its own. Its frame links a repetition to its first run."""
        if recorder := self._recorder():
            call_graph = recorder.call_graph
            position = call_graph.originals.position(is_repeating=bool(call_graph.backward_depth))
            call.args[1].trainprobe_position = id(call_graph), position

    def _recomputation_began(self, call: Call, result: None) -> None:
        frame = call.args[1]
        owner, position = getattr(frame() if callable(frame) else frame, "trainprobe_position", (0, 0))
        if (recorder := self._session.recorder) is not None:  # the step may have begun inside the checkpoint
            recorder.call_graph.originals.repeat_from(position if owner == id(recorder.call_graph) else 0)

    def _resizing(self, call: Call) -> None:
        storage, *size = *call.args, *call.kwargs.values()
        if any(size) and not storage.nbytes() and (recorder := self._recorder()):
            recorder.guarded(recorder.call_graph.registry.regrown, storage)

    def optimizer_code_runs(self, is_inside: bool) -> None:
        if (recorder := self._session.recorder) is not None and not recorder.call_graph.sees_calls:
            self._emitter.refresh()

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.guarded(recorder.updates.before, optimizer)

    def update_ended(self, optimizer: Any) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.guarded(recorder.updates.after)

    def update_skipped(self) -> None:
        if (recorder := self._session.recorder) is not None:
            recorder.updates.skipped = True

    def around_scaling(self, call: Call, run: Run) -> Any:
        if (recorder := self._session.recorder) is None:
            return run()
        with self._emitter.suspension():
            result = run()
        scaler, given = call.args[:2]
        if call.name == "scale":
            recorder.guarded(recorder.backward.loss_scaled, given, result, internals.scale_of(scaler))
        else:
            recorder.guarded(recorder.updates.unscaled, given)
        return result


def _takes_results(call_graph: CallGraph, args: tuple[Any, ...]) -> bool:
    tensors = [tensor for _, tensor in tensors_in(args)]
    if any(map(call_graph.is_unrecorded, tensors)):
        return any(tensor.requires_grad for tensor in tensors)
    return any(map(call_graph.is_computed, tensors))
