"""The hooks on loss scalers. They count a skipped update as a step, whether or not that is recorded."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.hooks.gate import Gate
from trainprobe.collect.backends.mindspore.hooks.losses import LossWatch
from trainprobe.collect.backends.mindspore.internals import no_grad
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.values import tensors_in, to_numpy
from trainprobe.collect.hooks import Call, Run
from trainprobe.collect.session import BaseSession


class ScalerHooks:
    """The script itself leaves the optimizer out, so a skip shows only in what it tells the scaler, or does next."""

    def __init__(self, session: BaseSession[Recorder], gate: Gate, losses: LossWatch) -> None:
        self._session, self._gate, self._losses = session, gate, losses
        self._awaits_update = False  # a backward pass has ended, and no optimizer has stepped since
        self._is_adjusted = False  # the script tells the scaler of each overflow
        self._unscaled: list[Tensor] = []

    def scaling(self, call: Call, run: Run) -> Any:
        if call.name == "scale":
            self._losses.scale = call.args[0].scale_value
        handlers = [collector.around_scaling for collector in self._session.collectors.values()]
        result = self._session.around(handlers, call, self._gate.muting(run))
        if call.name == "unscale" and self._awaits_update and not self._is_adjusted:
            self._unscaled += [tensor for _, tensor in tensors_in(result)]
        return result

    def adjust(self, call: Call, run: Run) -> Any:
        self._is_adjusted, self._unscaled = True, []
        with self._gate.mute():
            result = run()
            is_skipped = self._awaits_update and not next(iter((*call.args[1:], *call.kwargs.values())))
        if is_skipped:
            self.skip()
        return result

    def pass_starts(self) -> None:
        """With a fixed scale there is nothing to adjust. Gradients that overflowed and were not applied tell then."""
        gradients, self._unscaled = self._unscaled, []
        if gradients and self._awaits_update:
            with self._gate.mute(), no_grad():
                total = ops.stack([gradient.float().sum() for gradient in gradients])
                is_finite = np.isfinite(to_numpy(total)).all()
            if not is_finite:
                self.skip()
        self._awaits_update = False

    def pass_ended(self) -> None:
        self._awaits_update = True

    def updated(self) -> None:
        self._awaits_update, self._unscaled = False, []

    def skip(self) -> None:
        self._gate.safely(self._session.update_skipped)
