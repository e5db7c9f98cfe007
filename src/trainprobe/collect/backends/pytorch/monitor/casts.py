"""Finding casts of a weight that a pass uses although the weight has been updated since they were made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_CAST = "ToCopyBackward0"
_UPDATES = "trainprobe.updates"
_NODES = 20_000


def is_inside_autocast() -> bool:
    """Autocast keeps its casts until the outermost block ends, whether or not that block is enabled."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def stale_casts(roots: Any, updates: Mapping[int, int], step: int) -> Iterator[torch.Tensor]:
    """The weights behind them. `updates` counts each weight's, by its id; a cast's node remembers that count."""
    waiting = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
    seen = set(waiting)
    while waiting and len(seen) < _NODES:
        node = waiting.pop()
        earlier = [other for other, _ in node.next_functions if other is not None]
        weight = getattr(earlier[0], "variable", None) if earlier and type(node).__name__ == _CAST else None
        if weight is not None and (count := updates.get(id(weight))) is not None:
            first_count, first_step = node.metadata.setdefault(_UPDATES, (count, step))
            if first_count != count and first_step != step:  # within a step, two losses may share one forward pass
                yield weight
        else:
            waiting += [other for other in earlier if other not in seen]
            seen.update(earlier)
