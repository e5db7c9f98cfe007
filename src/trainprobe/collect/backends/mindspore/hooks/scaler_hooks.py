"""The hooks on loss scalers. They count a skipped update as a step, whether or not that is recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.hooks.gate import Args, Kwargs, Run
from trainprobe.collect.backends.mindspore.record.loss_scales import scalar_in
from trainprobe.collect.backends.mindspore.releases import api
from trainprobe.collect.backends.mindspore.values import tensors_in, to_numpy

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session


class ScalerHooks:
    """The script itself leaves the optimizer out, so a skip shows only in what it tells the scaler, or does next."""

    def __init__(self, session: Session) -> None:
        self._session, self._gate = session, session.gate
        self._awaits_update = False  # a backward pass has ended, and no optimizer has stepped since
        self._is_adjusted = False  # the script tells the scaler of each overflow
        self._unscaled: list[Tensor] = []

    def scale(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        self._session.losses.scale = args[0].scale_value
        if (monitor := self._session.monitor) is not None:
            monitor.loss_scaled(args[0].scale_value)
        return self._multiply(run, args, kwargs, power=1)

    def unscale(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        result = self._multiply(run, args, kwargs, power=-1)
        if self._awaits_update and not self._is_adjusted:
            self._unscaled += [tensor for _, tensor in tensors_in(result)]
        return result

    def _multiply(self, run: Run, args: Args, kwargs: Kwargs, power: int) -> Any:
        with self._gate.mute():
            result = run(*args, **kwargs)
        if (recorder := self._session.recorder) is not None and (scale := recorder.now(scalar_in, args[0].scale_value)):
            recorder.now(recorder.loss_scales.scaled, tensors_in([args[1:], kwargs]), tensors_in(result), scale**power)
        return result

    def adjust(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        self._is_adjusted, self._unscaled = True, []
        with self._gate.mute():
            result = run(*args, **kwargs)
            is_skipped = self._awaits_update and not next(iter((*args[1:], *kwargs.values())))
        if is_skipped:
            self.skip()
        return result

    def pass_starts(self) -> None:
        """With a fixed scale there is nothing to adjust. Gradients that overflowed and were not applied tell then."""
        gradients, self._unscaled = self._unscaled, []
        if gradients and self._awaits_update:
            with self._gate.mute(), api._no_grad():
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
