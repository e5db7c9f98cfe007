"""The entropy of attention and its largest logit, over a step's calls."""

from __future__ import annotations

import re
from typing import Any

from trainprobe.collect.monitor.readings import MAX_CALLS, Readings
from trainprobe.store.run.metrics import Values

QUERIES = 64  # of the first sequence, in every head
MASKED = -1e3  # a row with no larger logit is padding
_NAMED = re.compile("(?i)attn|attention")


def is_attention(path: str, module: Any, axes: int) -> bool:
    """Whether a softmax over the last of so many axes, in this module, is taken for attention."""
    return axes == 4 or (axes == 3 and bool(_NAMED.search(f"{path.rpartition('.')[2]} {type(module).__name__}")))


def chosen_queries(count: int) -> slice:
    """Evenly spread, and with the last, which sees the most keys."""
    stride = -(-count // QUERIES)
    return slice((count - 1) % stride, None, stride)


class Attention:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._calls: dict[str, int] = {}
        self._totals: dict[str, tuple[float, int]] = {}

    def wants(self, path: str) -> bool:
        return self._calls.get(path, 0) < MAX_CALLS

    def add(self, path: str, entropies: Any, largest: Any) -> None:
        """For each chosen query: its entropy, and its largest logit."""
        readings = self._readings
        self._calls[path] = self._calls.get(path, 0) + 1

        def use(values: Values) -> None:
            entropy, logit = values.reshape(2, -1)
            if (real := ~(logit < MASKED)).any():
                total, count = self._totals.get(path, (0.0, 0))
                self._totals[path] = total, count = total + float(entropy[real].sum()), count + int(real.sum())
                earlier = readings.of("attention.max_logit").get(path, MASKED)
                readings.put("attention.entropy", total / count, path)
                readings.put("attention.max_logit", max(float(logit.max()), earlier), path)

        readings.later([entropies, largest], use)
