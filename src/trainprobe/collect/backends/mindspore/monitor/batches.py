"""MindSpore's part in saving a batch."""

from __future__ import annotations

from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor

from trainprobe.collect.backends.mindspore.internals import generator_state, set_generator_state
from trainprobe.collect.backends.mindspore.values import dtype_name, to_numpy
from trainprobe.collect.monitor.batches import Raw


class Copier:
    tensor_type = Tensor

    def copy(self, tensor: Tensor) -> Any:
        return dtype_name(tensor.dtype), np.array(to_numpy(tensor))

    def to_raw(self, held: Any) -> Raw:
        dtype, values = held
        description = {"dtype": dtype, "stored": values.dtype.name, "shape": list(values.shape)}
        return description, np.ascontiguousarray(values).reshape(-1).view(np.uint8)

    def from_raw(self, raw: Raw) -> Tensor:
        description, data = raw
        tensor = Tensor(data.view(description["stored"]).reshape(description["shape"]))
        return tensor.astype(mindspore.bfloat16) if description["dtype"] == "bfloat16" else tensor

    def generators(self) -> dict[str, Any]:
        """That of `mint`. Each kernel of `ops` keeps a state of its own, which cannot be read."""
        return generator_state()

    def set_generators(self, states: dict[str, Any]) -> None:
        set_generator_state(states)
