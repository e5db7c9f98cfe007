"""The hooks on gradient functions."""

from __future__ import annotations

from typing import Any

from mindspore import Parameter

from trainprobe.collect.backends.mindspore.hooks.losses import losses_among
from trainprobe.collect.backends.mindspore.hooks.passes import PassSession
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.events import BackwardCall
from trainprobe.collect.hooks import Call, Run


def _identities(arguments: tuple[Any, ...]) -> set[int]:
    return {id(tensor) for _, tensor in tensors_in(arguments)}


class GradientHooks:
    def __init__(self, session: PassSession) -> None:
        self._session, self._gate = session, session.gate
        self._inputs: set[int] = set()
        self._pending = 0  # traced functions whose backward pass is still to come; a pipeline has several
        self._output: Any = None  # of the function that was traced last

    def tracing_starts(self, call: Call, run: Run) -> Any:
        self._gate.safely(self._session.start)  # a model of bare parameters will never call a cell
        self._session.gradient_pass_starts()
        self._session.scalers.pass_starts()
        self._session.tell(lambda collector: collector.tracing_starts(call.args[2:], call.kwargs))
        return run()

    def tracing_ends(self, call: Call, run: Run) -> Any:
        self._output, self._inputs = call.args[2], _identities(call.args[3:])
        self._pending += 1
        self._session.tell(lambda collector: collector.tracing_ended())
        return run()

    def backward(self, call: Call, run: Run) -> Any:
        """Every form of grad and value_and_grad ends here."""
        session, output, (operation, weights) = self._session, None, call.args[2:4]
        if self._pending <= 1 or self._inputs <= _identities(call.args[6:]):
            output, self._output = self._output, None
        self._pending = max(0, self._pending - 1)
        listed = [weights] if isinstance(weights, Parameter) else list(weights or ())
        sens = call.args[-1] if getattr(operation, "sens_param", False) else None
        roots = output[0] if getattr(operation, "has_aux", False) and output else output
        if listed:  # a gradient of the inputs alone trains nothing
            self._gate.safely(session.backward_starting)
        handlers = [collector.around_backward for collector in session.collectors.values()]
        muted = self._gate.muting(lambda: session.in_phase("backward", run))
        result = session.around(handlers, BackwardCall(roots, sens, bool(listed), listed), muted)
        session.scalers.pass_ended()
        if listed:
            watch = session.losses
            self._gate.safely(watch.add, losses_among(tensors_in(roots)), watch.scale)
            watch.scale = None
            watch.pass_ended()
        return result
