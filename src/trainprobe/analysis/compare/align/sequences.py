"""Aligning two sequences, as diff does, in time close to linear."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from trainprobe.analysis.compare import thresholds as th

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
Pairs = list[tuple[int, int]]
Score = Callable[[int, int], float]


def side_by_side(left: Iterable[tuple[K, T]], right: Iterable[tuple[K, T]]) -> dict[K, tuple[list[T], list[T]]]:
    """Both sides list items behind their keys. Gives each key's items on each side; another key has none."""
    groups: dict[K, tuple[list[T], list[T]]] = collections.defaultdict(lambda: ([], []))
    for side, items in enumerate((left, right)):
        for key, item in items:
            groups[key][side].append(item)
    return groups


def align(left: Sequence[Hashable], right: Sequence[Hashable], score: Score) -> Pairs:
    """Pairs of positions, rising on both sides.

    Equal keys anchor the alignment. Between anchors, the pairs with the highest total `score` win; a score
    of 0 forbids a pair.
    """
    pairs: Pairs = []
    stretches = [(0, len(left), 0, len(right))]
    while stretches:
        i, i_end, j, j_end = stretches.pop()
        while i < i_end and j < j_end and left[i] == right[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        while i < i_end and j < j_end and left[i_end - 1] == right[j_end - 1]:
            i_end, j_end = i_end - 1, j_end - 1
            pairs.append((i_end, j_end))
        if i == i_end or j == j_end:
            continue
        if max(i_end - i, j_end - j) <= th.ALIGNED_AT_ONCE:
            pairs += _best(range(i, i_end), range(j, j_end), score)
        elif anchors := _anchors(left, range(i, i_end), right, range(j, j_end)):
            pairs += anchors
            for anchor_i, anchor_j in anchors:
                stretches.append((i, anchor_i, j, anchor_j))
                i, j = anchor_i + 1, anchor_j + 1
            stretches.append((i, i_end, j, j_end))
        else:
            pairs += _sliding(range(i, i_end), range(j, j_end), score)
    return sorted(pairs)


def _anchors(left: Sequence[Hashable], lefts: range, right: Sequence[Hashable], rights: range) -> Pairs:
    """The longest rising run among keys that both sides hold equally often, the nth with the nth."""
    places = side_by_side(((left[i], i) for i in lefts), ((right[j], j) for j in rights))
    candidates = sorted(pair for a, b in places.values() if len(a) == len(b) for pair in zip(a, b, strict=True))
    tails: list[int] = []
    ends: list[int] = []
    previous: list[int] = []
    for index, (_, j) in enumerate(candidates):
        length = bisect.bisect_left(tails, j)
        previous.append(ends[length - 1] if length else -1)
        tails[length : length + 1], ends[length : length + 1] = [j], [index]
    run, index = [], ends[-1] if ends else -1
    while index >= 0:
        run.append(candidates[index])
        index = previous[index]
    return run[::-1]


def _sliding(lefts: range, rights: range, score: Score) -> Pairs:
    """With nothing to anchor on, settle the first half of one window at a time."""
    pairs: Pairs = []
    while lefts and rights:
        found = _best(lefts[: th.ALIGNED_AT_ONCE], rights[: th.ALIGNED_AT_ONCE], score)
        if max(len(lefts), len(rights)) <= th.ALIGNED_AT_ONCE:
            return pairs + found
        if found:
            pairs += found[: (len(found) + 1) // 2]
            lefts, rights = range(pairs[-1][0] + 1, lefts.stop), range(pairs[-1][1] + 1, rights.stop)
        elif len(lefts) > len(rights):
            lefts = lefts[th.ALIGNED_AT_ONCE :]
        else:
            rights = rights[th.ALIGNED_AT_ONCE :]
    return pairs


def _best(lefts: range, rights: range, score: Score) -> Pairs:
    # Filled from the end, so that among equal alignments the earliest pairs win.
    totals = [[0.0] * (len(rights) + 1) for _ in range(len(lefts) + 1)]
    gains: dict[tuple[int, int], float] = {}
    for a in reversed(range(len(lefts))):
        row, below = totals[a], totals[a + 1]
        for b in reversed(range(len(rights))):
            row[b] = max(below[b], row[b + 1])
            if (gain := score(lefts[a], rights[b])) and below[b + 1] + gain >= row[b]:
                row[b] = gains[a, b] = below[b + 1] + gain
    pairs, a, b = [], 0, 0
    while a < len(lefts) and b < len(rights):
        if (a, b) in gains:
            pairs.append((lefts[a], rights[b]))
            a, b = a + 1, b + 1
        elif totals[a + 1][b] >= totals[a][b + 1]:
            a += 1
        else:
            b += 1
    return pairs
