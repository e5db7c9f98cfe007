"""The per-call hooks. They exist only while a step is recorded or sampled, or while forward passes must be counted."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable
from torch.autograd.function import _SingleLevelFunction
from torch.nn import Module
from torch.utils import checkpoint

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.hooks.boundaries import takes_fast_path
from trainprobe.collect.backends.pytorch.hooks.engine import Engine
from trainprobe.collect.backends.pytorch.hooks.first_use import FirstUseMode
from trainprobe.collect.backends.pytorch.hooks.function_mode import RecordingMode
from trainprobe.collect.backends.pytorch.hooks.graphs import keep_freeing_flat
from trainprobe.collect.backends.pytorch.hooks.group_methods import METHODS
from trainprobe.collect.backends.pytorch.hooks.modes import compiler_is_off, is_compiling
from trainprobe.collect.backends.pytorch.memory.buffers import watch_buffers
from trainprobe.collect.backends.pytorch.monitor.hooks import watch_functional_collectives
from trainprobe.collect.backends.pytorch.names import has_weights, uncompiled
from trainprobe.collect.backends.pytorch.record.api_calls import can_observe
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph, Scope
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.patches import Patches
from trainprobe.collect.profile.profiler import within
from trainprobe.store.run.schema import COMPILED

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.memory.tracker import Tracker
    from trainprobe.collect.backends.pytorch.session import Session
    from trainprobe.collect.memory.allocation_log import Call


class Interceptors:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches = Patches()
        self._state: tuple[object, ...] = ()
        self._trackers: list[Tracker] = []  # a restart replaces one, and inside backward() its mode cannot be removed
        self._has_compiled = False
        self.mode = RecordingMode(session.configuration.draws)
        self.first_use = FirstUseMode(session)
        self.depth = 0  # of module calls and backward passes
        self.suspended = 0

    def refresh(self) -> None:
        """Make the hooks what the session needs now."""
        session = self._session
        state = (False, None, False) if self.suspended else (session.counts_passes, session.recorder, session.samples)
        watching, recorder, samples = state
        waits = not self.suspended and session.awaits_training
        if (*state, waits, session.tracker) != self._state:
            self._state = *state, waits, session.tracker
            self._patches.undo()
            if samples and session.monitor is not None:
                watch_functional_collectives(self._patches, session.monitor)
            if watching or samples or recorder is not None:
                self._patches.wrap(Module, "_call_impl", self._module_wrapper)
            elif waits:
                self._patches.wrap(Module, "_call_impl", self._waiting_wrapper)
            if samples and session.tracker is not None:
                watch_buffers(self._patches, session.tracker)
            if watching or recorder is not None or (samples and session.tracker is not None):
                self._patches.wrap(Variable, "_execution_engine", lambda real: Engine(real, self._backward))
            if recorder is not None or (watching and session.is_recording_job):
                self._patch_functions()
            if recorder is not None:
                self._patch_calls()
            elif watching and session.thread is None and torch.distributed.is_available():
                self._patches.wrap(torch.distributed.ProcessGroup, "recv", self._first_receive_wrapper)
        self.first_use.place(not self.suspended and session.looks_for_bare_weights)
        self.mode.recorder = recorder
        self.mode.place(recorder is not None and self._uses_mode(recorder))
        if session.tracker is not None and session.tracker not in self._trackers:
            self._trackers.append(session.tracker)
        for tracker in self._trackers:
            tracker.place_mode(samples and tracker is session.tracker)

    def set_in_optimizer(self, inside: bool) -> None:
        """An optimizer's own calls are not recorded, at either level, but their dtypes are noted."""
        changed, self.mode.in_optimizer = self.mode.in_optimizer != inside, inside
        if changed and (tracker := self._session.tracker) is not None:
            self._session.safely(tracker.set_in_optimizer, inside)
        if changed and self.mode.recorder is not None and not self.mode.recorder.call_graph.sees_calls:
            self.refresh()

    def _uses_mode(self, recorder: Recorder) -> bool:
        # A compiled backward pass is compiled when it first runs, and must not meet the mode.
        is_safe = not (recorder.call_graph.backward_depth and self._has_compiled)
        return is_safe and (recorder.call_graph.sees_calls or self.mode.in_optimizer)

    def new_step(self) -> None:
        self._has_compiled = False

    @contextlib.contextmanager
    def suspension(self) -> Iterator[None]:
        """PyTorch as it is without us, for code that would notice the hooks."""
        self.suspended += 1
        self._session.safely(self._session.configuration.end_set_up)
        self._session.safely(self.refresh)
        try:
            yield
        finally:
            self.suspended -= 1
            self._session.safely(self.refresh)

    def _recorder_for_this_thread(self) -> Recorder | None:
        recorder = self._session.recorder
        if recorder is None or self.suspended or self.mode.in_optimizer or self.mode.in_call:
            return None
        if threading.get_ident() == self._session.thread or torch._C._current_graph_task_id() >= 0:
            return recorder
        recorder.call_graph.notes.add("calls made on other threads are not seen")
        return None

    def _module_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def _call_impl(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.suspended:
                return original(module, *args, **kwargs)
            is_wrapper = uncompiled(module) is not module
            if is_wrapper and compiler_is_off():
                return original(module, *args, **kwargs)
            compiled = is_wrapper or isinstance(module, torch.jit.ScriptModule)
            return self.call_module(module, lambda: original(module, *args, **kwargs), args, kwargs, compiled)

        _call_impl.__wrapped__ = original  # type: ignore[attr-defined]
        return _call_impl

    def _waiting_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """An evaluation may be followed by training. Until then it costs an inference next to nothing."""
        watched = self._module_wrapper(original)

        def _call_impl(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return (watched if torch.is_grad_enabled() else original)(module, *args, **kwargs)

        _call_impl.__wrapped__ = original  # type: ignore[attr-defined]
        return _call_impl

    def call_module(
        self,
        module: Module,
        run: Callable[[], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        compiled: bool,
    ) -> Any:
        session = self._session
        monitor = session.monitor
        is_recomputed = session.is_in_backward
        is_elsewhere = session.thread not in (None, threading.get_ident())
        if is_elsewhere and not is_recomputed and self._recorder_for_this_thread() is None:
            return run()
        is_pass = not (self.depth or is_recomputed) and bool(session.safely(has_weights, module))
        if is_pass and can_observe():
            session.safely(session.model_called, module, args, kwargs)
        if (profiler := session.profiler) is not None and profiler.is_open:
            run = functools.partial(within, session.safely(profiler.module_called, module, not self.depth), run)
        recorder = self._recorder_for_this_thread() if can_observe() else None
        sealed = compiled or bool(recorder and recorder.guarded(takes_fast_path, module))
        tracker = session.tracker if session.tracker is not None and session.tracker.is_on else None
        if tracker is not None:
            sealed = compiled or bool(session.safely(takes_fast_path, module))
        if recorder is not None and is_pass and not recorder.guarded(recorder.passes.admits, module, args, kwargs):
            run = functools.partial(self._unrecorded, recorder, run, (args, kwargs))
            recorder, sealed = None, True
        elif recorder is not None and not (self.depth or is_pass or self._takes_results(recorder, args)):
            recorder = None  # a data transform
        if not self.depth and (tracker is not None or (monitor is not None and monitor.sees_modules)):
            session.safely(_guard_deep_graph, (args, kwargs))
        scope = None
        if recorder is not None:
            scope = recorder.guarded(recorder.modules.enter, module, args, kwargs, sealed=sealed)
            if isinstance(model := uncompiled(module), torch.nn.parallel.DistributedDataParallel):
                recorder.guarded(recorder.backward.will_reduce, model)
        scoped = functools.partial(self._run_in_scope, recorder, scope, run, sealed=sealed, compiled=compiled)
        if tracker is not None:
            call = session.safely(tracker.module_call, module, (args, kwargs), not self.depth, sealed)
            scoped = functools.partial(self._tracked, tracker, call, scoped)
        if monitor is None or not monitor.sees_modules or not (self.depth or is_pass or is_recomputed):
            return scoped()
        return monitor.around_module(module, scoped, (args, kwargs) if is_pass else None)

    def _tracked(self, tracker: Tracker, call: Call | None, run: Callable[[], Any]) -> Any:
        """A step that ends inside the call must end after the tracker has left it."""
        self.depth += 1
        try:
            return tracker.within(call, run)
        finally:
            self.depth -= 1
            self._session.safely(self._session.end_step_if_due)

    @staticmethod
    def _takes_results(recorder: Recorder, args: tuple[Any, ...]) -> bool:
        def takes(call_graph: CallGraph) -> bool:
            tensors = [tensor for _, tensor in tensors_in(args)]
            if any(map(call_graph.is_unrecorded, tensors)):
                return any(tensor.requires_grad for tensor in tensors)
            return any(map(call_graph.is_computed, tensors))

        return bool(recorder.guarded(takes, recorder.call_graph))

    @staticmethod
    def _unrecorded(recorder: Recorder, run: Callable[[], Any], given: Any) -> Any:
        result = run()
        recorder.guarded(recorder.passes.skipped, given, result)
        return result

    def call_compiled(self, name: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiled function is recorded as a module of its own, inside the one that calls it."""
        session = self._session
        if not self.depth and session.thread in (None, threading.get_ident()):
            session.safely(session.model_called, name, args, kwargs)
        if (tracker := session.tracker) is not None and tracker.is_on:
            scoped = functools.partial(self._run_in_scope, None, None, run, sealed=True, compiled=True)
            return self._tracked(tracker, session.safely(tracker.compiled_call, name), scoped)
        recorder = self._recorder_for_this_thread()

        def enter(recorder: Recorder) -> Scope:
            outer, site = recorder.call_graph.scopes[-1], recorder.call_graph.sites.current()
            scope = Scope(-1, outer.path, name, site, keeps_tensors=outer.keeps_tensors)
            return recorder.modules.open(scope, site, tensors_in({"args": args, **kwargs}))

        scope = recorder.guarded(enter, recorder) if recorder is not None else None
        return self._run_in_scope(recorder, scope, run, sealed=True, compiled=True)

    def _run_in_scope(
        self,
        recorder: Recorder | None,
        scope: Scope | None,
        run: Callable[[], Any],
        *,
        sealed: bool,
        compiled: bool,
    ) -> Any:
        if compiled and recorder is not None:
            self._has_compiled = True
            recorder.call_graph.notes.add(COMPILED)
        result = None
        self.depth += 1
        try:
            if sealed:
                with self.suspension():
                    result = run()
            else:
                result = run()
            return result
        finally:
            self.depth -= 1
            if recorder is not None and scope is not None:
                recorder.guarded(recorder.modules.leave, scope, result)
                if not self.depth:
                    recorder.passes.returned()
            if not self.depth:
                self._session.safely(self._session.end_step_if_due)

    def _backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch takes the mode off for backward(); recomputation is seen only if it is put back."""
        session = self._session
        if not self.depth:
            session.safely(session.start)
        if kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() < 0:
            was_placed = self.mode.is_placed()
            session.safely(session.training_begins)
            self.mode.place(was_placed)  # PyTorch puts back the modes that it has taken off
        if (tracker := session.tracker) is not None and tracker.is_on:
            result = tracker.backward(functools.partial(run, roots, *args, **kwargs))
            session.safely(session.end_step_if_due)
            return result
        recorder = self._recorder_for_this_thread() if can_observe() else None
        if recorder is None:
            return run(roots, *args, **kwargs)
        was_placed = self.mode.is_placed()
        recorder.guarded(recorder.backward.begin, roots, args[0] if args else kwargs.get("grad_tensors"))
        self.mode.place(self._uses_mode(recorder))
        self.depth += 1
        try:
            return run(roots, *args, **kwargs)
        finally:
            self.depth -= 1
            self.mode.place(was_placed)
            recorder.guarded(recorder.backward.end, accumulated=bool(kwargs.get("accumulate_grad")))

    def _patch_functions(self) -> None:
        # Function.apply never reaches a mode. This base class is below it even if `apply` was bound early.
        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
            if is_compiling() or _is_plumbing(function):
                return run(*args, **kwargs)
            earlier, recorder = self._session.recorder, self._recorder_for_this_thread()
            pending = recorder and recorder.guarded(recorder.api.before_function, function, args, kwargs)
            result = None
            try:
                result = run(*args, **kwargs)
                return result
            finally:
                if recorder is not None and pending is not None:
                    recorder.guarded(recorder.api.after_function, pending, result)
                if self._session.recorder is not earlier and (begun := self._recorder_for_this_thread()) is not None:
                    begun.guarded(begun.api.began_inside_function, (args, kwargs), result)

        self._patches.set(_SingleLevelFunction, "apply", classmethod(apply))

    def _patch_calls(self) -> None:
        self._patches.wrap(Module, "register_parameter", self._registration_wrapper)
        if hasattr(checkpoint, "_checkpoint_hook") and hasattr(checkpoint, "_recomputation_hook"):
            self._patches.wrap(checkpoint._checkpoint_hook, "__init__", self._checkpoint_wrapper)
            self._patches.wrap(checkpoint._recomputation_hook, "__init__", self._recomputation_wrapper)
        self._patches.wrap(torch.UntypedStorage, "resize_", self._resize_wrapper)
        if torch.distributed.is_available():
            for method in METHODS:
                self._patches.wrap(torch.distributed.ProcessGroup, method, self._collective_wrapper(method))
            self._patches.wrap(torch.distributed.ProcessGroup, "_end_coalescing", self._batch_wrapper)
            self._patches.wrap(torch._C._distributed_c10d.Work, "wait", self._wait_wrapper)

    def _registration_wrapper(self, original: Any) -> Callable[..., Any]:
        def register_parameter(module: Module, name: str, param: Any) -> None:
            is_first = name not in vars(module).get("_parameters", ())  # FSDP and its like swap theirs in every step
            original(module, name, param)
            if is_first and param is not None and not is_compiling() and (recorder := self._recorder_for_this_thread()):
                recorder.guarded(recorder.api.weight_made, param)

        return register_parameter

    def _checkpoint_wrapper(self, original: Any) -> Callable[..., Any]:
        """A checkpoint that is not reentrant has no node of its own. Its frame links a repetition to its first run."""

        def __init__(hook: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
            original(hook, frame, *args, **kwargs)
            if (recorder := self._recorder_for_this_thread()) is not None:
                call_graph = recorder.call_graph
                frame.trainprobe_position = (
                    id(call_graph),
                    call_graph.originals.position(is_repeating=bool(call_graph.backward_depth)),
                )

        return __init__

    def _recomputation_wrapper(self, original: Any) -> Callable[..., Any]:
        def __init__(hook: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
            original(hook, frame, *args, **kwargs)
            owner, position = getattr(frame() if callable(frame) else frame, "trainprobe_position", (0, 0))
            if (recorder := self._session.recorder) is not None:  # the step may have begun inside the checkpoint
                recorder.call_graph.originals.repeat_from(position if owner == id(recorder.call_graph) else 0)

        return __init__

    def _resize_wrapper(self, original: Any) -> Callable[..., Any]:
        def resize(storage: Any, size: int) -> Any:
            if not is_compiling() and size and not storage.nbytes() and (recorder := self._recorder_for_this_thread()):
                recorder.guarded(recorder.call_graph.registry.regrown, storage)
            return original(storage, size)

        return resize

    def _collective_wrapper(self, method: str) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Callable[..., Any]:
            def launch(group: Any, *args: Any, **kwargs: Any) -> Any:
                recorder = self._recorder_for_this_thread()
                collective = recorder and recorder.guarded(recorder.collectives.before, method, group, args)
                work = original(group, *args, **kwargs)
                if recorder is not None and collective is not None:
                    recorder.guarded(recorder.collectives.launched, collective, work)
                return work

            return launch

        return wrap

    def _first_receive_wrapper(self, original: Any) -> Callable[..., Any]:
        """A later stage of a pipeline begins its first step by receiving, not by calling a module."""

        def recv(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._session.safely(lambda: tensors[0].is_floating_point() and tensors[0].dim() > 1):
                self._session.safely(self._session.start)
            return self._collective_wrapper("recv")(original)(group, tensors, *args, **kwargs)

        return recv

    def _batch_wrapper(self, original: Any) -> Callable[..., Any]:
        def end_coalescing(*args: Any, **kwargs: Any) -> Any:
            work = original(*args, **kwargs)
            if (recorder := self._recorder_for_this_thread()) is not None:
                recorder.guarded(recorder.collectives.batch_launched, work)
            return work

        return end_coalescing

    def _wait_wrapper(self, original: Any) -> Callable[..., Any]:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(work, *args, **kwargs)
            if (recorder := self._recorder_for_this_thread()) is not None:
                recorder.guarded(recorder.collectives.waited, work)
            return result

        return wait


def _guard_deep_graph(given: Any) -> None:
    """The monitor and the tracker read the nodes between the script's calls, of which a recurrence has thousands."""
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # a view whose history is ambiguous
        for _, tensor in tensors_in(given):
            keep_freeing_flat(tensor.grad_fn)


def _is_plumbing(function: type) -> bool:
    """PyTorch's own functions that only carry hooks or hold on to tensors."""
    plumbing = ("_NoopSaveInputs", "BackwardHookFunction", "_DDPSink")
    return function.__name__ in plumbing and function.__module__.startswith("torch.")
