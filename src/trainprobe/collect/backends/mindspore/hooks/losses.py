"""The loss of every step. A look at any tensor waits for all operators, so losses are held and read many at a time."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import mindspore
from mindspore import Tensor

from trainprobe import devices
from trainprobe.collect.backends.mindspore.hooks.gate import Gate
from trainprobe.collect.backends.mindspore.internals import no_grad
from trainprobe.collect.backends.mindspore.optimizers import weights_of
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.values import current_device, dtype_name, is_readable, to_numpy
from trainprobe.collect.record.arguments import Named
from trainprobe.collect.session import BaseSession
from trainprobe.numerics.dtypes import is_float

_MAX_HELD = 4096
_HOST_SECONDS, _DEVICE_SECONDS = 1.0, 60.0  # between two readings; a killed job loses what is held


class _Held:
    __slots__ = ("_tensor", "_value")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor
        self._value: float | None = None

    def __call__(self, wait: bool) -> float | None:
        if wait and self._tensor is not None:
            self._value, self._tensor = float(to_numpy(self._tensor).reshape(-1)[0]), None
        return self._value


def _copy(tensor: Tensor) -> Tensor:
    """The job may write to its own before this is read."""
    return _as_float32(tensor) * 1.0


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == mindspore.float32 else tensor.astype(mindspore.float32)


def losses_among(tensors: Named) -> list[Tensor]:
    return [t for _, t in tensors if t.size == 1 and is_float(dtype_name(t.dtype)) and is_readable(t)]


class LossWatch:
    def __init__(self, session: BaseSession[Recorder], gate: Gate) -> None:
        self._session, self._gate = session, gate
        self.scale: Tensor | None = None  # of the scaler that has scaled this pass's loss
        self._held: list[_Held] = []
        self._step = 0  # of the last one that is held
        self._is_on_host = True
        self._read_at = time.monotonic()

    def add(self, losses: list[Tensor], scale: Tensor | None) -> None:
        with no_grad():
            for loss in losses if self._session.keeps_losses else ():
                plain = _copy(loss) if scale is None else _as_float32(loss) / _as_float32(scale)
                self._session.note_loss(self._hold(plain))

    def before_update(self, optimizer: Any) -> list[tuple[Tensor, Tensor]]:
        """A graph that holds a scaler has skipped its update if these stay as they are."""
        if not self._session.keeps_losses:
            return []
        smallest = min(weights_of(optimizer), key=lambda weight: weight.size, default=None)
        watched = [t for t in (getattr(optimizer, "global_step", None), smallest) if isinstance(t, Tensor)]
        with no_grad():
            return [(tensor, _copy(tensor)) for tensor in watched if is_readable(tensor)]

    def after_update(self, watched: list[tuple[Tensor, Tensor]]) -> None:
        with no_grad():
            changes = [(_as_float32(tensor) - before).abs().sum() for tensor, before in watched]
            self._session.note_update(self._hold(sum(changes[1:], changes[0])))

    def _hold(self, tensor: Tensor) -> _Held:
        if not self._held:
            self._is_on_host = current_device() is devices.CPU
        self._step = self._session.step
        self._held.append(held := _Held(tensor))
        return held

    def pass_ended(self) -> None:
        if self._held and (recorder := self._session.recorder) is not None:  # a recorded step waits anyway
            recorder.now(self._read)

    def read_if_due(self) -> None:
        """Only between steps: inside one, a wait could be for a collective whose counterpart has yet to be sent."""
        if not self._held or self._step == self._session.step or not self._session.keeps_losses:
            return
        period = _HOST_SECONDS if self._is_on_host else _DEVICE_SECONDS
        if len(self._held) < _MAX_HELD and time.monotonic() < self._read_at + period:
            return
        self._gate.synchronise()
        self._gate.safely(self._read)

    def job_failed(self) -> None:
        """An accelerator may never answer, but the host does."""
        if self._is_on_host:
            with self._gate.mute(), contextlib.suppress(Exception):
                self._read()

    def _read(self) -> None:
        held, self._held, self._read_at = self._held, [], time.monotonic()
        for one in held:
            one(True)
