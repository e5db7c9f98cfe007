"""Which calls a pre-check looks at: the first of each signature, and those whose inputs leave the range seen."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

GROWTH = 1.5
SHRINKAGE = 256  # kernels also fail on small values, but far less abruptly


class Signatures:
    def __init__(self) -> None:
        # For each input: the least and the greatest of the largest magnitudes that it had in admitted calls.
        self._ranges: dict[Hashable, list[tuple[float, float]]] = {}
        self._settled: dict[Hashable, list[tuple[float, float]]] = {}

    def admit(self, signature: Hashable, magnitudes: Sequence[float]) -> bool:
        """`magnitudes` are the largest of each input."""
        ranges = self._ranges.get(signature)
        if ranges is None:
            self._ranges[signature] = [(size, size) for size in magnitudes]
            return True
        pairs = list(zip(ranges, magnitudes, strict=True))
        if not any(size > high * GROWTH or 0 < size < low / SHRINKAGE for (low, high), size in pairs):
            return False
        self._ranges[signature] = [(min(low or size, size or low), max(high, size)) for (low, high), size in pairs]
        return True

    def end_step(self, *, counts: bool) -> None:
        """A step that overflowed does not count: its gradients cannot be judged."""
        if counts:
            self._settled = dict(self._ranges)
        else:
            self._ranges = dict(self._settled)
