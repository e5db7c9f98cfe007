"""The function mode through which API calls are seen."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.config.draw_mode import note_if_random
from trainprobe.collect.backends.pytorch.hooks.modes import PlacedMode, is_compiling
from trainprobe.collect.backends.pytorch.hooks.replacements import Replacements, as_called
from trainprobe.collect.backends.pytorch.operators import Operator, describe, describe_replacement
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.config.draws import DrawLog


class RecordingMode(PlacedMode):
    def __init__(self, draws: DrawLog) -> None:
        super().__init__()
        self._draws = draws
        self._recorder: Recorder | None = None
        self._replacements = Replacements()
        self.in_optimizer = False
        self.in_call = False  # what an operator does inside is its own affair

    @property
    def recorder(self) -> Recorder | None:
        return self._recorder

    @recorder.setter
    def recorder(self, recorder: Recorder | None) -> None:
        """A pre-check judges a replaced operator by the original's meaning, and so must see it as one call."""
        self._recorder = recorder
        self._replacements.undo()
        if recorder is not None and recorder.prechecks:
            self._replacements.divert(self._as_one_call)

    def _as_one_call(self, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
        operator = describe_replacement(name, replacement)

        def call(*args: Any, **kwargs: Any) -> Any:
            recorder = None if is_compiling() or self.in_call or operator.ignored else self._recorder
            if recorder is None or not torch._C._is_torch_function_mode_enabled() or not self.is_placed():
                return replacement(*args, **kwargs)
            # PyTorch's own function would hand the mode its replacement, which would then run twice.
            self.place(False)
            try:
                return self._record(recorder, operator, replacement, args, kwargs)
            finally:
                self.place(True)

        return call

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or (recorder := self._recorder) is None:
            return func(*args, **kwargs)
        try:
            func = as_called(func) if type(func) is FunctionType else func
            operator = describe(func)
        except Exception:  # an object of another library's that cannot be described goes unseen
            operator = None
        if operator is None or operator.ignored:
            return func(*args, **kwargs)
        if operator.maybe_random and not recorder.call_graph.backward_depth:
            note_if_random(self._draws, func, args, kwargs)
        return self._record(recorder, operator, func, args, kwargs)

    def _record(
        self, recorder: Recorder, operator: Operator, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.in_optimizer:
            result = func(*args, **kwargs)
            if type(result) is torch.Tensor:
                recorder.updates.dtypes.add(result.dtype)
            return result
        pending = recorder.guarded(recorder.api.before, operator, args, kwargs)
        self.in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_call = False
        if pending is not None:
            recorder.guarded(recorder.api.after, pending, result)
        return result
