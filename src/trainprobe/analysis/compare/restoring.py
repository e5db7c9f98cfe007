"""What a resume must restore, and the words for each part."""

from __future__ import annotations

import enum

from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.store.run.schema import Phase


class Part(enum.Enum):
    """In the order in which a step meets them. Each value is the finding's `evidence.part`."""

    WEIGHTS = "weights"
    DATA = "data-position"
    GENERATORS = "generators"
    LOSS_SCALE = "loss-scale"
    STATE = "optimizer-state"
    COUNT = "step-count"
    SCHEDULE = "schedule"

    @property
    def phase(self) -> str:
        return _WORDING[self][0]

    def message(self, detail: str) -> str:
        return f"the resumed run does not restore {_WORDING[self][1]}: {detail}"

    @property
    def advice(self) -> str:
        return _WORDING[self][2]


_WORDING = {
    Part.WEIGHTS: (
        Phase.WEIGHT,
        "the weights",
        "Save every weight and buffer in its own dtype, and load them with `strict=True`.",
    ),
    Part.DATA: (
        Phase.INPUT,
        "the data position",
        "Save the sampler's seed, epoch and position, or skip the batches that were already used.",
    ),
    Part.GENERATORS: (
        Phase.FORWARD,
        "the random generators",
        "Save each rank's generator states, and restore them last: after the data loader's iterator is created.",
    ),
    Part.LOSS_SCALE: (Phase.BACKWARD, "the loss scale", "Save and load the loss scaler's `state_dict()`."),
    Part.STATE: (
        Phase.OPTIMIZER,
        "the optimizer's state",
        "Save and load the optimizer's `state_dict()`; `load_state_dict()` casts the state to the weights' dtype.",
    ),
    Part.COUNT: (
        Phase.OPTIMIZER,
        "the optimizer's step count",
        "Restore the count with the moments; the bias correction depends on it.",
    ),
    Part.SCHEDULE: (
        Phase.OPTIMIZER,
        "the learning rate schedule",
        "Create the scheduler, then load the `state_dict()` of the optimizer and of the scheduler.",
    ),
}


def numbers_differ(name: str, bench: float, target: float) -> str:
    return str(Difference(name, f"{bench:.8g}", f"{target:.8g}"))


HOST_GENERATORS = ("python", "numpy")
MAY_BE_DRAWN = "; if it is drawn from the generator `{}`, restoring that is enough"
DRIFTED = (
    "Use as the benchmark the job that saved the checkpoint. If it is, check that the checkpoint is of this step and "
    "keeps every dtype."
)
