"""Parallel layouts that fit a number of workers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

Degrees = dict[str, int]
MAX_WORKERS = 1 << 20
_SHOWN = 3
_MAX_TRIED = 50_000


def arithmetic(degrees: Degrees) -> str:
    """As in `tp * pp = 2 * 4 = 8`."""
    product = f" = {math.prod(degrees.values())}" if len(degrees) > 1 else ""
    return f"{' * '.join(degrees)} = {' * '.join(map(str, degrees.values()))}{product}"


def nearest_layouts(asked: Degrees, workers: int, works: Callable[[Degrees], bool]) -> list[Degrees]:
    """The fewest and smallest changes to `asked` whose product divides `workers`, and that `works` accepts."""

    def distance(degrees: Degrees) -> tuple[int, float]:
        ratios = [abs(math.log(degrees[name] / asked[name])) for name in asked if degrees[name] != asked[name]]
        return len(ratios), sum(ratios)

    fitting = (dict(zip(asked, values, strict=True)) for values in _factors(workers, len(asked)))
    candidates = sorted(itertools.islice(fitting, _MAX_TRIED), key=distance)
    return list(itertools.islice(filter(works, candidates), _SHOWN))


def _factors(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 0:
        yield ()
        return
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    for divisor in sorted({*small, *(number // divisor for divisor in small)}):
        for rest in _factors(number // divisor, count - 1):
            yield divisor, *rest


def spell(degrees: Degrees) -> str:
    """Degrees of 1 are left out, unless all are."""
    named = {name: value for name, value in degrees.items() if value > 1} or degrees
    return " ".join(f"{name}={value}" for name, value in named.items())
