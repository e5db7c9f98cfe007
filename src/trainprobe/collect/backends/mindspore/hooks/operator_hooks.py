"""The hooks on operators and collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks.gate import Args, Kwargs, Run
from trainprobe.collect.backends.mindspore.hooks.surface import Describe
from trainprobe.collect.backends.mindspore.monitor.hooks import launching
from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.record.recorder import Pending, Recorder
from trainprobe.collect.backends.mindspore.releases import jit_context
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.record.arguments import Named

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session


class OperatorHooks:
    def __init__(self, session: Session) -> None:
        self._session, self._gate = session, session.gate
        self._active: Pending | None = None  # the operator in progress

    def call(self, describe: Describe, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """An operator. This runs for every one, and for those inside it."""
        session = self._session
        recorder = session.recorder
        if (monitor := session.monitor) is not None and monitor.is_sampling and not (self._gate.muted or jit_context()):
            monitor.guarded(launching, monitor, describe, args, kwargs)
        if session.tracker is not None and not (self._gate.muted or jit_context()):
            with self._gate.mute():
                return session.tracker.operator(describe, run, args, kwargs)
        if recorder is None or recorder.is_working or (self._gate.muted and self._active is None):
            return run(*args, **kwargs)
        operator = session.safely(describe, args)
        if operator is None:
            return run(*args, **kwargs)
        if self._gate.muted:
            if operator.writes and self._active is not None:
                self._about_to_write(recorder, self._active, operator.written(args))
            return run(*args, **kwargs)
        if jit_context() or not (recorder.call_graph.sees_calls or operator.collective):
            return run(*args, **kwargs)
        self._gate.muted += 1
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
            self._gate.muted -= 1
            self._active = None
        results = (session.safely(tensors_in, result) or [])[: operator.results]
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

    def wait(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        result = run(*args, **kwargs)
        if (recorder := self._session.recorder) is not None and recorder.collectives.unfinished:
            recorder.now(recorder.collectives.waited, args[0])
        return result
