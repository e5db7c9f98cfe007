"""Which calls a pre-check looks at: a step's first of each signature, and those whose inputs leave the range seen."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

GROWTH = 1.5
SHRINKAGE = 256  # kernels also fail on small values, but far less abruptly
# A kernel may go wrong only once a cache is warm or memory is reused. Later steps: 12, 16, 24, 32, 48 and so on.
DEFAULT_STEPS = ",".join(["0-9", *(str(base << power) for power in range(2, 19) for base in (3, 4))])
LARGE = 1 << 20  # elements in a call's inputs
_LARGE_EVERY = 5  # recorded steps: each check stores the call's tensors


class Signatures:
    def __init__(self) -> None:
        # For each input: the least and the greatest of the largest magnitudes that it had in admitted calls.
        self._ranges: dict[Hashable, list[tuple[float, float]]] = {}
        self._settled: dict[Hashable, list[tuple[float, float]]] = {}
        self._steps = 0
        self._checked: set[Hashable] = set()  # in this step

    def admit(self, signature: Hashable, magnitudes: Sequence[float], size: int = 0) -> bool:
        """`magnitudes` are the largest of each input, and `size` is the number of their elements."""
        is_due = size <= LARGE or self._steps == 1 or (self._steps + 1) % _LARGE_EVERY == 0
        is_admitted = self._widens(signature, magnitudes) or (is_due and signature not in self._checked)
        self._checked.add(signature)
        return is_admitted

    def _widens(self, signature: Hashable, magnitudes: Sequence[float]) -> bool:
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
        self._steps += counts
        self._checked = set()
        if counts:
            self._settled = dict(self._ranges)
        else:
            self._ranges = dict(self._settled)
