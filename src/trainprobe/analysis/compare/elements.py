"""Exact differences, where both runs kept a whole tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 22
_LARGE = 0.1  # an element counts as wrong if its error is this share of the largest


def element_statistics(bench: NDArray[Any] | None, target: NDArray[Any] | None) -> dict[str, Any] | None:
    """Cosine and errors over the elements that are finite in both; the place also counts the others."""
    if bench is None or target is None or bench.size != target.size or not bench.size:
        return None
    ours, theirs = bench.reshape(-1), target.reshape(-1)
    errors = np.empty(ours.size, np.float32)
    products = np.zeros(3)
    largest = largest_relative = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, ours.size, _CHUNK):
            a, b = (values[start : start + _CHUNK].astype(np.float64) for values in (ours, theirs))
            finite = np.isfinite(a) & np.isfinite(b)
            alike = (a == b) | (np.isnan(a) & np.isnan(b))
            a, b = np.where(finite, a, 0.0), np.where(finite, b, 0.0)
            gap = np.abs(a - b)
            errors[start : start + _CHUNK] = np.where(finite | alike, gap, np.inf)
            products += a @ b, a @ a, b @ b
            largest = max(largest, float(gap.max()))
            largest_relative = max(largest_relative, float(np.where(a != 0, gap / np.abs(a), 0.0).max()))
    lengths = float(np.sqrt(products[1]) * np.sqrt(products[2]))
    worst = int(errors.argmax())
    wrong = ((errors >= _LARGE * errors[worst]) & (errors > 0)).reshape(target.shape)
    return {
        "cosine": float(products[0] / lengths) if lengths else float(products[1] == products[2]),
        "max_abs_error": largest,
        "max_rel_error": largest_relative,
        "worst_index": [int(index) for index in np.unravel_index(worst, target.shape)],
        "worst_values": [float(ours[worst]), float(theirs[worst])],
        "where": _where(wrong),
    }


def _where(wrong: NDArray[np.bool_]) -> str:
    """How many elements hold the error, and the smallest box around them."""
    count = int(np.count_nonzero(wrong))
    if not count:
        return "nowhere"
    box = []
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        first, stop = int(hit[0]), int(hit[-1]) + 1
        box.append(":" if stop - first == length else str(first) if stop - first == 1 else f"{first}:{stop}")
    place = "all over the tensor" if set(box) <= {":"} else f"within [{', '.join(box)}]"
    return f"{count:,} of {wrong.size:,} elements, {place}"
