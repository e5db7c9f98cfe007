"""The hooks on cells, gradient functions, compiled code and operators. They last until the last recorded step."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from mindspore import Parameter, _c_expression, nn

from trainprobe.collect.arguments import Named, to_json
from trainprobe.collect.callsite import Site
from trainprobe.collect.mindspore.compiled import Contents, contents_of, runs_as_graph
from trainprobe.collect.mindspore.configuration import SITES
from trainprobe.collect.mindspore.monitor.hooks import launching, own_hooks
from trainprobe.collect.mindspore.names import OPTIMIZERS, has_weights, is_wrapper, own_weights
from trainprobe.collect.mindspore.operators import Operator
from trainprobe.collect.mindspore.randomness import seed_hash
from trainprobe.collect.mindspore.recorder import Pending, Recorder, may_draw
from trainprobe.collect.mindspore.releases import Function, api, jit_context
from trainprobe.collect.mindspore.surface import Describe, Surface
from trainprobe.collect.mindspore.tape import Scope
from trainprobe.collect.mindspore.values import tensors_in
from trainprobe.collect.patches import Patches
from trainprobe.collect.profile.profiler import within
from trainprobe.store.schema import MAX_MODULE_DEPTH, Kind

if TYPE_CHECKING:
    from trainprobe.collect.mindspore.session import Session

EVALUATION_PASSES = 4  # scripts evaluate on hundreds of batches between two optimizer steps
_RAISED = object()
Run = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@functools.lru_cache(maxsize=4096)
def _describe(cls: Any) -> tuple[str, tuple[str, ...], Site]:
    """A cell class's name, its construct's parameters, and where that is written."""
    home = next((h for h in ("mindspore.nn", "mindspore.mint.nn") if cls.__module__.startswith(h)), cls.__module__)
    code = getattr(inspect.unwrap(cls.construct), "__code__", None)
    if code is None:
        return f"{home}.{cls.__name__}", (), ("", 0)
    site = SITES.shown_name(code.co_filename), code.co_firstlineno
    return f"{home}.{cls.__name__}", code.co_varnames[1 : code.co_argcount], site


def _arguments(names: tuple[str, ...], args: Args, kwargs: Kwargs) -> Named:
    return tensors_in({names[i] if i < len(names) else f"arg{i}": arg for i, arg in enumerate(args)} | kwargs)


class Interceptors:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches = Patches()
        self._surface = Surface(self)
        self._level: str | None = None
        self._suspended = 0
        self._active: Pending | None = None  # the operator in progress
        self._output: Any = None  # of the function that is being differentiated
        self._evaluations = 0
        self.thread: int | None = None
        self.depth = 0  # of cell calls
        self.muted = 0  # what an operator, a graph or an optimizer does inside is its own affair

    def refresh(self, level: str | None) -> None:
        """Make the hooks what the session needs now. With no `level`, operators are left alone."""
        self._level, self.thread = level, self._session.thread
        is_wanted = not (self._suspended or self._session.is_finished)
        self._surface.set_level(level if is_wanted else None)
        if not is_wanted:
            self._patches.undo()
        elif not self._patches:
            self._patch()

    def _patch(self) -> None:
        for owner, name, hook in (
            (nn.Cell, "__call__", self._cell),
            (nn.Cell, "_call_custom_bprop", self._custom_bprop),
            (api._JitExecutor, "__call__", self._jit),
            (api._PyNativeExecutor, "new_graph", self._new_graph),
            (api._PyNativeExecutor, "end_graph", self._end_graph),
            (api._PyNativeExecutor, "grad", self._grad),
            (getattr(_c_expression, "CommHandle", None), "wait", self._wait),
        ):
            self._patches.wrap(owner, name, functools.partial(self._hooked, hook))
        if self._session.monitor is not None:
            for owner, name, hook in own_hooks(self._session.monitor):
                self._patches.wrap(owner, name, functools.partial(self._hooked, hook))
        if Function is not None and isinstance(apply := vars(Function).get("apply"), classmethod):
            self._patches.set(Function, "apply", classmethod(self._hooked(self._function, apply.__func__)))

    def _hooked(self, hook: Callable[[Run, Args, Kwargs], Any], original: Run) -> Run:
        """An error of the hook's own ends the recording, and the job's call goes ahead."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.muted or self.thread not in (None, threading.get_ident()) or jit_context():
                return original(*args, **kwargs)
            if (recorder := self._session.recorder) is not None and recorder.is_working:
                return original(*args, **kwargs)
            outcome: list[Any] = []

            def run(*args: Any, **kwargs: Any) -> Any:
                outcome.append(_RAISED)
                outcome[0] = original(*args, **kwargs)
                return outcome[0]

            try:
                return hook(run, args, kwargs)
            except Exception as error:
                if (outcome and outcome[0] is _RAISED) or (recorder is not None and error is recorder.jobs_error):
                    raise
                self._session.fail(error)
            return outcome[0] if outcome else original(*args, **kwargs)

        return wrapper

    def suspend(self, by: int) -> None:
        """MindSpore as it is without us, for the compilers, which would read the wrappers."""
        self._suspended += by
        self._session.safely(self.refresh, self._level)

    @contextlib.contextmanager
    def mute(self) -> Iterator[None]:
        self.muted += 1
        try:
            yield
        finally:
            self.muted -= 1

    def _safely(self, method: Run, *args: Any) -> Any:
        with self.mute():
            return self._session.safely(method, *args)

    def call(self, describe: Describe, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """An operator. This runs for every one, and for those inside it."""
        session = self._session
        recorder = session.recorder
        if (monitor := session.monitor) is not None and monitor.is_sampling and not (self.muted or jit_context()):
            monitor.guarded(launching, monitor, describe, args, kwargs)
        if session.tracker is not None and not (self.muted or jit_context()):
            with self.mute():
                return session.tracker.operator(describe, run, args, kwargs)
        if recorder is None or recorder.is_working or (self.muted and self._active is None):
            return run(*args, **kwargs)
        operator = session.safely(describe, args)
        if operator is None:
            return run(*args, **kwargs)
        if self.muted:
            if operator.writes and self._active is not None:
                self._about_to_write(recorder, self._active, operator.written(args))
            return run(*args, **kwargs)
        if jit_context() or not (recorder.tape.sees_calls or operator.collective):
            return run(*args, **kwargs)
        self.muted += 1
        try:
            if (parts := session.safely(operator.split, args, kwargs)) is None:
                return run(*args, **kwargs)
            if operator.collective:
                return self._collective(recorder, operator, *parts, lambda: run(*args, **kwargs))
            pending = self._active = Pending(operator, SITES.current(), *parts)
            pending.replay = session.safely(operator.replay, args, kwargs, pending.tensors)
            if operator.writes:
                self._about_to_write(recorder, pending, operator.written(args))
            result = run(*args, **kwargs)
        finally:
            self.muted -= 1
            self._active = None
        results = session.safely(tensors_in, result) or []
        if pending.written or (operator.escapes and "numpy" in operator.name):  # an array shares the memory
            recorder.now(recorder.finish_call, pending, results)
        elif results or operator.escapes:
            recorder.later(recorder.finish_call, pending, results)
        return result

    @staticmethod
    def _about_to_write(recorder: Recorder, pending: Pending, targets: list[Any]) -> None:
        known = [tensor for _, tensor in pending.written]
        fresh = [(n, t) for n, t in pending.tensors if any(t is x for x in targets) and not any(t is x for x in known)]
        if fresh:
            recorder.now(recorder.start_call, pending)
            pending.written += fresh[: len(targets)]

    @staticmethod
    def _collective(recorder: Recorder, operator: Operator, tensors: Named, values: Kwargs, run: Run) -> Any:
        row = recorder.now(recorder.collectives.before, operator, tensors, values, SITES.current())
        result = run()
        if row is not None:
            waits = values.get("async_op") is not False
            recorder.now(recorder.collectives.launched, row, tensors, result, is_asynchronous=waits)
        return result

    def _wait(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        result = run(*args, **kwargs)
        if (recorder := self._session.recorder) is not None and recorder.collectives.unfinished:
            recorder.now(recorder.collectives.waited, args[0])
        return result

    def _cell(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        cell, session = args[0], self._session
        is_sampled = session.monitor is not None and session.monitor.is_sampling
        is_sampled |= session.tracker is not None or (session.profiler is not None and session.profiler.is_open)
        if self.depth and session.recorder is None and not (is_sampled or isinstance(cell, OPTIMIZERS)):
            return run(*args, **kwargs)
        if isinstance(cell, OPTIMIZERS):
            return self._optimizer(run, args, kwargs)
        if isinstance(cell, nn.DistributedGradReducer):
            return self._reducer(run, args, kwargs)
        if runs_as_graph():
            return self._compiled(_describe(cell.__class__)[0], contents_of(cell), run, args, kwargs, first=1)
        if is_wrapper(cell):
            return self._wrapper_cell(run, args, kwargs)
        if self.depth:
            return self._in_scope(cell, args[1:], kwargs, lambda: run(*args, **kwargs))
        if has_weights(cell):
            self._safely(session.model_called, cell, args[1:], kwargs)
            if (monitor := session.monitor) is not None and monitor.is_sampling and monitor.is_differentiating:
                monitor.guarded(monitor.model_starts, cell, args[1:], kwargs)
            if self._skips_evaluation(cell):
                with self.mute():
                    return run(*args, **kwargs)
        elif session.recorder is None or session.recorder.tape.names.path(cell, search=False) is None:
            return run(*args, **kwargs)  # a loss or a data transform: its calls are the script's
        return self._in_scope(cell, args[1:], kwargs, lambda: run(*args, **kwargs))

    def _skips_evaluation(self, model: nn.Cell) -> bool:
        recorder = self._session.recorder
        if recorder is None or model.requires_grad or api._pynative_executor.requires_grad():
            self._evaluations = 0
            return False
        self._evaluations += 1
        if self._evaluations > EVALUATION_PASSES and recorder.micro_step >= EVALUATION_PASSES:
            recorder.tape.notes.add(f"only the first {EVALUATION_PASSES} passes of an evaluation are recorded")
            return True
        return False

    def _in_scope(self, cell: nn.Cell, args: Args, kwargs: Kwargs, run: Run, op: str = "") -> Any:
        recorder = self._session.recorder if self.depth < MAX_MODULE_DEPTH else None
        scope = recorder and self._session.safely(self._enter, recorder, cell, args, kwargs, op)
        result = None
        if (profiler := self._session.profiler) is not None and profiler.is_open:
            end = self._safely(profiler.cell_called, cell, _describe(cell.__class__)[2], not self.depth)
            run = functools.partial(within, end, run)
        if (tracker := self._session.tracker) is not None:
            run = functools.partial(tracker.watch, self._safely(tracker.cell_call, cell, not self.depth), args, run)
        self.depth += 1
        try:
            result = run()
            if (monitor := self._session.monitor) is not None and monitor.is_sampling and monitor.is_differentiating:
                monitor.watch_result(cell, result)
            return result
        finally:
            self.depth -= 1
            if recorder is not None and scope is not None:
                # The script may reuse a batch's memory, and unseen code may write at any time.
                leave = recorder.later if self.depth and recorder.tape.sees_calls else recorder.now
                leave(recorder.tape.leave, scope, tensors_in(result))
            if not self.depth:
                self._safely(self._session.end_step_if_due)

    @staticmethod
    def _enter(recorder: Recorder, cell: nn.Cell, args: Args, kwargs: Kwargs, op: str) -> Scope:
        name, parameters, own_site = _describe(cell.__class__)
        site = SITES.current()
        settings = {key: value for key, value in vars(cell).items() if type(value) is float and key[0] != "_"}
        # MindSpore's own cells are placed at the line that calls them.
        scope = Scope(
            op=op or name, site=own_site if own_site[0] else site, args=to_json(settings | {"training": cell.training})
        )
        inputs = _arguments(parameters, args, kwargs)
        if recorder.tape.sees_calls:
            recorder.later(recorder.tape.enter, cell, scope, site, inputs, recorder.micro_step)
        else:
            recorder.now(recorder.tape.enter, cell, scope, site, inputs, recorder.micro_step)
            recorder.tape.drawn = seed_hash() if cell.training and may_draw(cell) else 0
        return scope

    def _wrapper_cell(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """A loss scale's wrapper leaves the optimizer out after an overflow. That step still counts."""
        step = self._session.step
        result = run(*args, **kwargs)
        if isinstance(args[0], nn.TrainOneStepWithLossScaleCell) and self._session.step == step:
            self._safely(self._session.update_skipped, args[0].optimizer)
        return result

    def _optimizer(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        session, optimizer = self._session, args[0]
        self._safely(session.optimizer_starting, optimizer)
        gradients, monitor = next(iter((*args[1:], *kwargs.values())), None), session.monitor
        if (recorder := session.recorder) is not None:
            recorder.now(recorder.updates.before, optimizer, gradients, SITES.current())
        if monitor is not None:
            monitor.guarded(monitor.update_starts, optimizer, gradients)
        with self.mute():
            result = session.in_phase("optimizer", lambda: run(*args, **kwargs))
        if recorder is not None:
            recorder.now(recorder.updates.after)
        if monitor is not None:
            monitor.guarded(monitor.update_ended)
        self._safely(session.optimizer_stepped, optimizer)
        return result

    def _reducer(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        recorder, gradients = self._session.recorder, tensors_in([args[1:], kwargs])
        if recorder is not None:
            recorder.now(recorder.tape.resolve, gradients)
        with self.mute():
            reduce, monitor = functools.partial(run, *args, **kwargs), self._session.monitor
            result = reduce() if monitor is None else monitor.reducing(reduce)
        if recorder is not None:
            recorder.now(recorder.collectives.reduced, args[0], gradients, tensors_in(result), SITES.current())
        if monitor is not None:
            monitor.guarded(monitor.reduced, [t for _, t in gradients], [t for _, t in tensors_in(result)])
        return result

    def _jit(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        executor = args[0]
        if self.depth and self._session.recorder is None:
            return run(*args, **kwargs)
        contents = self._safely(contents_of, executor.fn, executor.obj) or Contents()
        name = f"mindspore.jit({executor.fn.__name__})"
        return self._compiled(name, contents, run, args, kwargs, first=1 + (executor.obj is not None))

    def _compiled(self, name: str, contents: Contents, run: Run, args: Args, kwargs: Kwargs, *, first: int) -> Any:
        """A graph is one call. If it holds an optimizer, it is a step too."""
        session, given = self._session, args[first:]
        for optimizer in contents.optimizers:
            self._safely(session.optimizer_created, optimizer)
            self._safely(session.optimizer_starting, optimizer)
        model = contents.models[0] if contents.models and not self.depth else None
        if model is not None:
            self._safely(session.model_called, model, given, kwargs)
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

        def sealed() -> Any:
            nonlocal result, outputs
            weights = contents.weights() if recorder is not None else []
            pending = Pending(Operator(name), site, [*_arguments((), given, kwargs), *weights], {}, Kind.OPAQUE)
            if recorder is not None:
                recorder.now(recorder.start_compiled, pending, contents)
            with self.mute():
                result = session.in_graph(name, contents.models, lambda: run(*args, **kwargs))
            if recorder is not None:
                outputs = recorder.now(recorder.finish_compiled, pending, contents, tensors_in(result)) or []
            return [tensor for _, tensor in outputs]

        if model is not None and recorder is not None:
            self._in_scope(model, given, kwargs, sealed, name)
        else:
            sealed()
        if recorder is not None and (contents.optimizers or contents.differentiated):
            recorder.now(recorder.backward.begin, [named for named in outputs if named[1].size == 1][:1], site)
            recorder.now(recorder.updates.after)
        if monitor is not None and (contents.optimizers or contents.differentiated):
            monitor.guarded(monitor.differentiated, result, None, contents.differentiated, result)
            monitor.guarded(monitor.update_ended)
        for optimizer in contents.optimizers:
            self._safely(session.optimizer_stepped, optimizer)
        return result

    def _custom_bprop(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        cell = args[0]
        if self._session.recorder is None:
            return run(*args, **kwargs)
        name, parameters, _ = _describe(cell.__class__)
        weights = [(name, weight) for _, name, weight in own_weights(cell)]
        if hasattr(cell, "internal_params"):  # recomputation, which returns the gradients of a whole block
            weights = [(weight.name, weight) for weight in cell.internal_params]
        return self._custom(f"{name}.bprop", [*_arguments(parameters, args[1:], kwargs), *weights], run, args, kwargs)

    def _function(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        name = f"{args[0].__module__}.{args[0].__qualname__}"
        return self._custom(name, _arguments((), args[1:], kwargs), run, args, kwargs)

    def _custom(self, name: str, tensors: Named, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if (recorder := self._session.recorder) is None:
            return run(*args, **kwargs)
        pending = Pending(Operator(name), SITES.current(), tensors, {}, Kind.FUNCTION)
        pending.replay = self._session.safely(pending.operator.replay, args[1:], kwargs, tensors)
        recorder.now(recorder.start_call, pending)
        result = None
        recorder.tape.gradients.in_function += 1
        try:
            result = run(*args, **kwargs)
            return result
        finally:
            recorder.now(recorder.finish_function, pending, tensors_in(result))

    def _new_graph(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        self._safely(self._session.start)  # a model of bare parameters will never call a cell
        if (monitor := self._session.monitor) is not None:
            monitor.guarded(monitor.graph_starts, args[2:], kwargs)
        if (recorder := self._session.recorder) is not None:
            recorder.later(setattr, recorder.tape.gradients, "has_graph", True)
        return run(*args, **kwargs)

    def _end_graph(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if (monitor := self._session.monitor) is not None:
            self._output, monitor.is_differentiating = args[2], False
        if (recorder := self._session.recorder) is not None:
            self._output = args[2]
            recorder.now(setattr, recorder.tape.gradients, "has_graph", True)
        return run(*args, **kwargs)

    def _grad(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """Every form of grad and value_and_grad ends here."""
        recorder, output, self._output = self._session.recorder, self._output, None
        site, (operation, weights) = SITES.current(), args[2:4]
        listed = [weights] if isinstance(weights, Parameter) else list(weights or ())
        if recorder is not None:
            losses = tensors_in(output[0] if getattr(operation, "has_aux", False) and output else output)
            recorder.now(recorder.backward.begin, losses, site)
        result = None
        try:
            with self.mute():
                result = self._session.in_phase("backward", lambda: run(*args, **kwargs))
        finally:
            if recorder is not None:
                recorder.now(recorder.backward.end, listed, tensors_in(result), site)
        if (tracker := self._session.tracker) is not None:
            self._safely(tracker.differentiated, listed, result)
        if (monitor := self._session.monitor) is not None:
            sens = args[-1] if getattr(operation, "sens_param", False) else None
            monitor.guarded(monitor.differentiated, output, sens, listed, result)
        return result
