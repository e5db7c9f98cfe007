"""The hooks on gradient functions, and on backward passes that the script defines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mindspore import Parameter

from trainprobe.collect.backends.mindspore.cells import describe_cell, named_tensors
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks.gate import Args, Kwargs, Run
from trainprobe.collect.backends.mindspore.hooks.losses import losses_among
from trainprobe.collect.backends.mindspore.names import own_weights
from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.record.recorder import Pending
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.record.arguments import Named
from trainprobe.store.run.schema import Kind

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session


class GradientHooks:
    def __init__(self, session: Session) -> None:
        self._session, self._gate = session, session.gate
        self._output: Any = None  # of the function that is being differentiated

    def custom_bprop(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        cell = args[0]
        if self._session.recorder is None:
            return run(*args, **kwargs)
        name, parameters, _ = describe_cell(cell.__class__)
        weights = [(name, weight) for _, name, weight in own_weights(cell)]
        if hasattr(cell, "internal_params"):  # recomputation, which returns the gradients of a whole block
            weights = [(weight.name, weight) for weight in cell.internal_params]
        return self._custom(
            f"{name}.bprop", [*named_tensors(parameters, args[1:], kwargs), *weights], run, args, kwargs
        )

    def function(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        name = f"{args[0].__module__}.{args[0].__qualname__}"
        return self._custom(name, named_tensors((), args[1:], kwargs), run, args, kwargs)

    def _custom(self, name: str, tensors: Named, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if (recorder := self._session.recorder) is None:
            return run(*args, **kwargs)
        pending = Pending(Operator(name), SITES.current(), tensors, {}, Kind.FUNCTION)
        pending.replay = self._session.safely(pending.operator.replay, args[1:], kwargs, tensors)
        recorder.now(recorder.start_call, pending)
        result = None
        recorder.call_graph.gradients.in_function += 1
        try:
            result = run(*args, **kwargs)
            return result
        finally:
            recorder.now(recorder.finish_function, pending, tensors_in(result))

    def new_graph(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        self._gate.safely(self._session.start)  # a model of bare parameters will never call a cell
        self._session.gradient_pass_starts()
        self._session.scalers.pass_starts()
        if (monitor := self._session.monitor) is not None:
            monitor.guarded(monitor.graph_starts, args[2:], kwargs)
        if (recorder := self._session.recorder) is not None:
            recorder.later(recorder.note_batch, tensors_in([args[2:], kwargs]))
            recorder.later(setattr, recorder.call_graph.gradients, "has_graph", True)
        return run(*args, **kwargs)

    def end_graph(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        self._output = args[2]
        if (monitor := self._session.monitor) is not None:
            monitor.is_differentiating = False
        if (recorder := self._session.recorder) is not None:
            recorder.now(setattr, recorder.call_graph.gradients, "has_graph", True)
        return run(*args, **kwargs)

    def grad(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """Every form of grad and value_and_grad ends here."""
        output, self._output, (operation, weights) = self._output, None, args[2:4]
        listed = [weights] if isinstance(weights, Parameter) else list(weights or ())
        sens = args[-1] if getattr(operation, "sens_param", False) else None
        losses = tensors_in(output[0] if getattr(operation, "has_aux", False) and output else output)
        if listed:  # a gradient of the inputs alone trains nothing
            self._gate.safely(self._session.backward_starting)
        if (recorder := self._session.recorder) is not None:
            site = SITES.current()
            recorder.now(recorder.backward.begin, losses, site, sens)
        result = None
        try:
            with self._gate.mute():
                result = self._session.in_phase("backward", lambda: run(*args, **kwargs))
        finally:
            if recorder is not None:
                recorder.now(recorder.backward.end, listed, tensors_in(result), site)
        self._session.scalers.pass_ended()
        if listed:
            watch = self._session.losses
            self._gate.safely(watch.add, losses_among(losses), watch.scale)
            watch.scale = None
            watch.pass_ended()
        if (tracker := self._session.tracker) is not None:
            self._gate.safely(tracker.differentiated, listed, result)
        if (monitor := self._session.monitor) is not None:
            monitor.guarded(monitor.differentiated, output, sens, listed, result)
        return result
