"""Reading whole tensors, with no framework."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from trainprobe.store.manifest import damaged
from trainprobe.store.step import Step

_NUMPY_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip
_FILES_IN_MEMORY = 3


class WholeTensors:
    """The tensors that `--tensors` or `trainprobe.save` kept in one step."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._files: dict[str, dict[str, Any]] = {}

    def get(self, tensor: int) -> NDArray[Any] | None:
        """bfloat16 comes back as float32, which holds it exactly."""
        name = self._step.tensors.whole[tensor]
        if not name:
            return None
        try:
            stored = self._load(name)[str(tensor)]
            if stored["dtype"] == "BF16":
                values = (np.frombuffer(stored["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                values = np.frombuffer(stored["data"], _NUMPY_TYPES[stored["dtype"]])
            return values.reshape(stored["shape"])
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise damaged(self._step.folder, name, getattr(error, "strerror", None) or error) from error

    def _load(self, name: str) -> dict[str, Any]:
        if not re.fullmatch(r"whole\d+\.safetensors", name):
            raise ValueError("not a file of this step")
        content = self._files.pop(name, None) or dict(safetensors.deserialize(self._step.folder.read(name)))
        self._files[name] = content
        if len(self._files) > _FILES_IN_MEMORY:
            del self._files[next(iter(self._files))]
        return content
