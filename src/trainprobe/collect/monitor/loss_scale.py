"""Whether a factor that the script puts on its loss is a loss scale: it is, if the gradients lose it again."""

from __future__ import annotations

import math

_EXACT = 1e-2
_SMALLEST_UNPROVEN = 2**7  # no loss weight is this large, and a scale below it does little


class ScaleEvidence:
    """It lasts for the whole job, since a step that is clipped or skipped shows nothing."""

    def __init__(self) -> None:
        self._verdict: bool | None = None

    def is_scale(self, factor: float, shrinkage: float | None) -> bool:
        """`shrinkage` is the size of a gradient as it is applied, over its size after the backward pass."""
        if shrinkage is not None and factor >= 2:
            if math.isclose(shrinkage * factor, 1, rel_tol=_EXACT):
                self._verdict = True
                return True
            if shrinkage * math.sqrt(factor) > 1:
                self._verdict = False
        if factor <= 1 or math.frexp(factor)[0] != 0.5:
            return False
        return factor >= _SMALLEST_UNPROVEN if self._verdict is None else self._verdict
