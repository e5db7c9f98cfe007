"""Recording a MindSpore script."""

from __future__ import annotations

from typing import Any

import mindspore
from trainprobe_compat.debugger import PrecisionDebugger, seed_python
from trainprobe_compat.refusals import refusing

from trainprobe.collect.backends.mindspore import randomness
from trainprobe.collect.patches import Patches

__all__ = ["MsprobeStep", "PrecisionDebugger", "seed_all"]
__getattr__ = refusing(__name__, "TrainerMon MsprobeInitStep save save_grad step")


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """`mode` turns on deterministic kernels."""
    seed_python(seed, mode)
    randomness.set_seed(seed)
    if mode:
        randomness.use_deterministic_kernels()
    if rm_dropout:
        randomness.disable_dropout(Patches())


class MsprobeStep(mindspore.Callback):  # type: ignore[misc]
    """For `Model.train`."""

    def __init__(self, debugger: PrecisionDebugger) -> None:
        super().__init__()
        self._debugger = debugger

    def on_train_step_begin(self, run_context: Any) -> None:
        self._debugger.start()

    def on_train_step_end(self, run_context: Any) -> None:
        self._debugger.stop()
        self._debugger.step()
