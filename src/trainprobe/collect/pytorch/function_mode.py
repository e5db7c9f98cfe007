"""The function mode through which API calls are seen."""

from __future__ import annotations

from typing import Any

import torch

from trainprobe.collect.draws import DrawLog
from trainprobe.collect.pytorch.draw_mode import note_if_random
from trainprobe.collect.pytorch.modes import PlacedMode, is_compiling
from trainprobe.collect.pytorch.operators import describe
from trainprobe.collect.pytorch.recorder import Recorder


class RecordingMode(PlacedMode):
    def __init__(self, draws: DrawLog) -> None:
        super().__init__()
        self._draws = draws
        self.recorder: Recorder | None = None
        self.in_optimizer = False
        self.in_call = False  # what an operator does inside is its own affair

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or (recorder := self.recorder) is None:
            return func(*args, **kwargs)
        try:
            operator = describe(func)
        except Exception:  # an object of another library's that cannot be described goes unseen
            operator = None
        if operator is None or operator.ignored:
            return func(*args, **kwargs)
        if operator.maybe_random and not recorder.tape.backward_depth:
            note_if_random(self._draws, func, args, kwargs)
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
