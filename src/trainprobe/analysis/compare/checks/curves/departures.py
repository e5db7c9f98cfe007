"""Where one curve leaves the other, if no layer can confirm it. Windows of every width are judged, all at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.formats.curves.scalars import Values

_NARROWEST = 4  # points that can show a gap to last
_ONE_SIDED = 0.7  # the mean of some gaps, over their size
_SAMPLED = 20_000


class Departure(NamedTuple):
    row: int
    is_certain: bool
    is_sudden: bool
    shift: float  # the mean gap just after it
    is_one_sided: bool = True
    shown: slice | None = None  # the rows of that mean


def noise_of(gaps: Values) -> float:
    """The standard deviation from point to point, which neither a drift nor a spike enlarges."""
    rows = np.arange(1, len(gaps), len(gaps) // _SAMPLED + 1)
    return 1.05 * float(np.median(np.abs(gaps[rows] - gaps[rows - 1]))) if len(rows) else 0.0


def _by_chance(count: int, width: int) -> float:
    """In standard errors, the largest mean among so many windows of noise."""
    return math.sqrt(2 * math.log(count / width))


def smallest_seen(gaps: Values) -> float:
    """The gap that would forbid `match` if it lasted through the last quarter."""
    width = max(_NARROWEST, 1 << (max(1, len(gaps) // 4).bit_length() - 1))
    noise = max(noise_of(gaps), float(np.std(gaps[-width:])))
    errors = _by_chance(max(len(gaps), width), width) + th.BEYOND_CHANCE[0]
    return max(th.LEAST_GAP["loss"], errors * noise / math.sqrt(width))


class _Windows(NamedTuple):
    width: int
    rows: NDArray[np.int64]  # where each begins
    mean: Values
    size: Values  # the root of the mean square
    before: Values  # the same, of the points before it
    latest: Values  # and of the last few of those
    errors: Values  # how many standard errors the mean is beyond what chance gives


def _windows(gaps: Values, least: float, *, is_rough: bool) -> Iterator[_Windows]:
    """Those whose size is over `least`."""
    count, noise = len(gaps), noise_of(gaps)
    sums, squares = np.zeros(count + 1), np.zeros(count + 1)
    np.cumsum(gaps, out=sums[1:])
    np.cumsum(gaps * gaps, out=squares[1:])
    for width in (1, *(_NARROWEST << power for power in range((count // _NARROWEST).bit_length()))):
        stride = max(1, width // _NARROWEST)
        first = (count - width) % stride  # the last window ends with the curve
        is_large = squares[first + width :: stride] - squares[first : count - width + 1 : stride] > width * least**2
        rows = first + stride * np.flatnonzero(is_large)
        mean, square = ((own[rows + width] - own[rows]) / width for own in (sums, squares))
        starts = np.maximum(rows - max(th.NOISE_STEPS, 2 * width), 0)
        before = np.sqrt((squares[rows] - squares[starts]) / np.maximum(rows - starts, 1))
        # A few gaps may be small by chance, and so may those of different batches.
        is_early = rows < (count if is_rough else _NARROWEST)
        before[is_early] = np.maximum(before[is_early], noise)
        latest = np.sqrt((squares[rows] - squares[np.maximum(rows - _NARROWEST, 0)]) / _NARROWEST)
        scatter = np.maximum(np.sqrt(np.maximum(square - mean**2, 0) * width / max(1, width - 1)), noise + 1e-12)
        errors = np.abs(mean) * math.sqrt(width) / scatter - _by_chance(count, width)
        yield _Windows(width, rows, mean, np.sqrt(square), before, latest, errors)


def _flags(own: _Windows, least: float, lasting: float, *, is_spiky: bool) -> tuple[NDArray[np.bool_], ...]:
    """The windows that show a fault, and those that leave a doubt."""
    shift, none = np.abs(own.mean), np.zeros(len(own.rows), bool)
    factor = th.SUDDEN * (th.LONE_POINT if own.width == 1 else 1)
    jump = own.size / np.maximum(factor * own.before, 1e-12) * (own.width <= th.NOISE_STEPS)
    # Noise grows quickly once experts are routed differently, and in a sparse log that looks like a small jump.
    is_jump = (jump > 1) & (own.size > np.minimum(lasting, factor * own.latest))
    if own.width == 1:
        return (none, none) if is_spiky else (is_jump, jump > np.where(own.size > lasting, th.DOUBTED, 1))
    is_likely, is_sure = (own.errors > margin for margin in th.BEYOND_CHANCE)
    is_new = (shift > least) & (shift > th.LASTING_JUMP * own.before) & (own.rows >= _NARROWEST)
    if is_spiky:
        return is_sure & is_new & (shift > np.maximum(lasting, th.SUDDEN * own.before)), is_sure & (shift > lasting)
    is_fault = is_jump | (is_sure & ((shift > lasting) | is_new))
    return is_fault, (is_likely & (shift > least)) | (jump > th.DOUBTED)


def _beginning(gaps: Values, row: int, width: int, least: float) -> int:
    """The likeliest row at which noise around 0 gives way to the gaps of this window."""
    end, floor = min(len(gaps), row + max(2 * width, _NARROWEST)), (least / 10) ** 2
    reach = max(4 * width, 2 * th.NOISE_STEPS)
    while True:
        start = max(0, row - reach)
        part = gaps[start:end]
        earlier = np.arange(min(len(part), row + width - start))
        later = len(part) - earlier
        sums, squares = (np.concatenate([[0], np.cumsum(own)]) for own in (part, part * part))
        spread = (squares[-1] - squares[earlier]) / later - ((sums[-1] - sums[earlier]) / later) ** 2
        noise = squares[earlier] / np.maximum(earlier, 1)
        # A few points may lie close together by chance, and a fault does not make the gaps steadier.
        pooled = (squares[earlier] + spread * later) / len(part)
        noise, spread = np.where(spread < noise, pooled, noise), np.where(spread < noise, pooled, spread)
        noise = np.where(earlier < _NARROWEST, np.maximum(noise, noise_of(part) ** 2), noise) if start else noise
        costs = earlier * np.log(noise + floor) + later * np.log(spread + floor)
        # Noise grows in healthy runs too, so only gaps on the side of this window lead up to it.
        lead, side = row - start - earlier, np.sign(gaps[row : row + width].sum())
        total, square = sums[row - start] - sums[earlier], squares[row - start] - squares[earlier]
        is_leading = (side * total > _ONE_SIDED * np.sqrt(np.abs(square * lead))) & (width > 1)
        best = int(np.where((lead <= 1) | is_leading, costs, np.inf).argmin())
        if not start or best > th.NOISE_STEPS:
            return start + best
        reach *= 2


def find_departure(
    gaps: Values, least: float, lasting: float, *, is_rough: bool = False, is_spiky: bool = False
) -> Departure | None:
    """The first fault, or else the first doubt.

    Args:
        gaps: The logarithm of the ratio at each point, all finite.
        least: A smaller gap never counts.
        lasting: A gap that stays on one side counts from this size on, however slowly it grew.
        is_rough: Whether the points of a pair had other batches.
        is_spiky: Whether healthy runs differ by much in single points, as their gradient norms do.
    """
    found = _first_departure(gaps, least, lasting, is_rough=is_rough, is_spiky=is_spiky)
    if found is None or not found.is_certain or is_spiky or not len(strays := _strays(gaps, least)):
        return found
    rest = gaps.copy()
    rest[strays] = 0
    later = _first_departure(rest, least, lasting, is_rough=is_rough, is_spiky=False)
    if later is None or not later.is_certain:
        return found._replace(is_certain=False)
    return later if later.row > found.row + th.NOISE_STEPS else found


def _strays(gaps: Values, least: float) -> NDArray[np.int64]:
    """Single points, far from both neighbours but not from the noise. One token's other expert gives such a point."""
    sizes = np.abs(gaps)
    rows = 1 + np.flatnonzero(sizes[1:-1] > np.maximum(least, th.LASTING_JUMP * np.maximum(sizes[:-2], sizes[2:])))
    squares, starts = np.concatenate([[0], np.cumsum(gaps * gaps)]), np.maximum(rows - th.NOISE_STEPS, 0)
    return np.extract(sizes[rows] ** 2 < th.STRAY_POINT**2 * (squares[rows] - squares[starts]) / (rows - starts), rows)


def _first_departure(gaps: Values, least: float, lasting: float, *, is_rough: bool, is_spiky: bool) -> Departure | None:
    if not len(gaps) or max(gaps.max(), -gaps.min()) <= least:
        return None
    found = []
    for own in _windows(gaps, least, is_rough=is_rough):
        for is_doubt, flags in enumerate(_flags(own, least, lasting, is_spiky=is_spiky)):
            if is_rough and own.width < th.NOISE_STEPS:  # a few hard batches in a row are no fault
                flags = flags & (own.size > th.FINAL_LOSS_GAP * (1 if is_doubt else 2))
            if flags.any():
                row = int(own.rows[flags.argmax()])
                found.append((is_doubt, row + own.width, row, own.width))
    if not found:
        return None
    is_doubt, end, row, width = min(found)
    first = _beginning(gaps, row, width, least)
    # A fault that has shown before, if less clearly, began there.
    for _, _, earlier, its_width in sorted(own for own in found if own[0] > is_doubt and own[1] <= end)[:1]:
        if earlier < first and np.mean(gaps[earlier:first] ** 2) > least**2 and not is_spiky:
            first = min(first, _beginning(gaps, earlier, its_width, least))
    shown = slice(max(first, row), end)
    is_sudden = bool(np.abs(gaps[first : first + 2]).max() > np.sqrt(np.mean(gaps[shown] ** 2)) / 2)
    shown = slice(first, first + max(_NARROWEST, min(width, end - first))) if is_sudden else shown
    shift = float(gaps[shown].mean())
    is_one_sided = not is_sudden or abs(shift) > _ONE_SIDED * float(np.abs(gaps[shown]).mean())
    return Departure(first, not is_doubt, is_sudden, shift, is_one_sided, shown)


def find_small_step(gaps: Values) -> Departure | None:
    """A gap too small for `find_departure`. It opens at once, unlike rounding, and then stays on one side."""
    width, count = th.STEP_POINTS, len(gaps)
    if count < 2 * width or max(gaps.max(), -gaps.min()) <= th.LEAST_STEP:
        return None
    sums, sizes, squares = (np.concatenate([[0], np.cumsum(own)]) for own in (gaps, np.abs(gaps), gaps * gaps))
    rows = width + np.flatnonzero(np.abs(sums[2 * width :] - sums[width:-width]) > width * th.LEAST_STEP)
    starts = np.maximum(rows - th.NOISE_STEPS, 0)
    before = np.sqrt(np.maximum(squares[rows] - squares[starts], 0) / (rows - starts))
    shift, rest = (sums[rows + width] - sums[rows]) / width, sums[-1] - sums[rows]
    side = np.sign(shift)
    stays = side * rest > np.maximum(th.STEP_ONE_SIDED * (sizes[-1] - sizes[rows]), th.LEAST_STEP * (count - rows))
    is_step = stays & (side * gaps[rows] > np.abs(shift) / 2) & (np.abs(shift) > th.LASTING_JUMP * before)
    if not is_step.any():
        return None
    first = is_step.argmax()
    row = int(rows[first])
    is_certain = bool(abs(gaps[row]) > th.LONE_POINT * th.SUDDEN * before[first])
    return Departure(row, is_certain, True, float(shift[first]), shown=slice(row, row + width))


def find_other_rate(gaps: Values) -> Departure | None:
    """A schedule has no noise. One point may differ, where the rate drops and one job logs it before its update."""
    is_other = np.abs(gaps) > th.LOGGED_RATE_GAP
    if not (lasts := is_other[:-1] & is_other[1:]).any():
        return None
    row = int(lasts.argmax())
    same = np.flatnonzero(np.abs(gaps[:row]) <= th.LEAST_GAP["lr"])
    first = int(same[-1]) + 1 if len(same) else 0
    return Departure(first, True, first == row, float(gaps[row + 1]), shown=slice(row + 1, row + 2))
