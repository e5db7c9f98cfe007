"""How many updates an optimizer has counted. After a resume, that tells where in the training a job is."""

from __future__ import annotations

from typing import Any

import torch

_KEYS = ("step", "count", "t")


def step_count(optimizer: Any, group: dict[str, Any], weight: torch.Tensor) -> torch.Tensor | int | None:
    """None if it keeps no count, or none yet. Fused optimizers keep one for each group."""
    for holder in (optimizer.state.get(weight) or {}, group):
        for key in _KEYS:
            count = holder.get(key)
            if type(count) is int or (key == "step" and isinstance(count, torch.Tensor) and count.numel() == 1):
                return count
    return None
