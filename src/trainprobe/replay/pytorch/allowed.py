"""The functions of PyTorch that a run may name."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.replay.operator_names import COMPUTING

_NAMESPACES = ("", "Tensor.", "nn.functional.", "linalg.", "special.", "fft.", "ops.aten.")
_PROPERTIES = {"T", "mT", "H", "mH", "data", "real"}


@functools.lru_cache(maxsize=4096)
def find(op: str) -> Callable[..., Any] | None:
    """In-place, operator and `_foreach_` forms count as the plain one."""
    match = re.fullmatch(r"torch\.((?:\w+\.)*)(\w+)", op)
    if not match or match[1] not in _NAMESPACES or match[2].strip("_").removeprefix("foreach_") not in COMPUTING:
        return None
    name = match[2]
    if match[1] == "Tensor." and name in _PROPERTIES:
        return lambda tensor: getattr(tensor, name)
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), op.split(".")[1:], torch)
    return found if callable(found) and not isinstance(found, type) else None
