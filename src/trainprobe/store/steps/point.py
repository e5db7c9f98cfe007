"""The few values in `step.json` that tell at which point of the training a step begins."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import onebit
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.schema import TAKE_BATCHES, CallRow, Role, TensorRow

_VALUES = 16


@dataclasses.dataclass
class Point:
    """A run of an earlier release has none of these."""

    weights_sketch: list[float] = dataclasses.field(default_factory=list)  # of the trained weights, added up
    batch_digest: int = 0
    step_counts: dict[str, int] = dataclasses.field(default_factory=dict)  # by weight: its optimizer's earlier updates
    generators: dict[str, str] = dataclasses.field(default_factory=dict)  # a hash of each one's state

    @property
    def updates(self) -> int | None:
        return max(self.step_counts.values(), default=None)


def point_of(
    calls: Sequence[CallRow], tensors: Sequence[TensorRow], rows: NDArray[np.float32], digests: NDArray[np.int64]
) -> dict[str, Any]:
    """The keys that follow from the tables. `digests` are those that are stored, of integers and of floats."""
    weights: dict[str, int] = {}
    for number, tensor in enumerate(tensors):
        if tensor.role is Role.PARAMETER and tensor.requires_grad:
            weights.setdefault(tensor.name, number)
    with np.errstate(all="ignore"):
        sketch = np.nan_to_num(rows[list(weights.values()), :_VALUES].sum(0, np.float64)).tolist() if weights else []
    given = ([n for n in call.inputs if tensors[n].role is Role.INPUT] for call in calls if call.kind in TAKE_BATCHES)
    batch = next(filter(None, given), None)
    return {"weights_sketch": sketch, "batch_digest": onebit.hashed(*digests[batch]) if batch else 0}


def read_point(step: Folder, marker: dict[str, Any] | None = None) -> Point:
    try:
        return msgspec.convert(read_json(step, schema.MARKER) if marker is None else marker, Point)
    except (TypeError, ValueError) as error:
        raise damaged(step, schema.MARKER, error) from error
