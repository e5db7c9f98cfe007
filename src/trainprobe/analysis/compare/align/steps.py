"""Which step of the benchmark the target's step 0 is. A resumed job counts its steps from 0 again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from trainprobe.analysis.compare import thresholds as th
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.store.run.reader import Run
from trainprobe.store.steps.point import read_point

# What each kind of evidence counts for. A broken resume gets one of them wrong, and the others outweigh it.
_WEIGHTS, _COUNT, _BATCH = 2.0, 2.0, 1.5


class Position(NamedTuple):
    """What is known of the training as a step begins."""

    weights: list[float] | float | None  # a sketch, or a checksum
    updates: int | None  # as the optimizer has counted them
    batch: float | None  # a checksum


@dataclasses.dataclass
class Timeline:
    positions: dict[int, Position]
    skipped: Collection[int]  # the steps without an update

    def earlier_updates(self) -> int:
        """Those before its step 0."""
        for step, position in sorted(self.positions.items()):
            if position.updates is not None:
                return max(0, position.updates - step + sum(earlier < step for earlier in self.skipped))
        return 0

    def steps_after(self, updates: int) -> Iterator[int]:
        """Those that begin when it has made that many. A skipped step and the next one begin alike."""
        step = updates
        for skipped in sorted(self.skipped):
            step += skipped < step
        yield step
        while step in self.skipped:
            yield (step := step + 1)


class Offset(NamedTuple):
    steps: int = 0  # the target's step 0 is the benchmark's step of this number
    is_shared: bool = True  # some step is then in both runs


def check_shared(offset: int, bench: Collection[int], target: Collection[int]) -> None:
    if offset and {step + offset for step in target}.isdisjoint(bench):
        raise TrainprobeError(
            f"with --offset {offset} the runs share no step: the benchmark has step {format_spans(bench)[:60]} and the "
            f"target step {format_spans(target)[:60]}; give the benchmark's number for the target's step 0"
        )


def offset_words(offset: int) -> str:
    if offset < 0:
        return f"the benchmark's step 0 is the target's step {-offset}"
    return f"the target's step 0 is the benchmark's step {offset}"


def timeline_of(run: Run) -> Timeline:
    """Of its first rank."""
    positions = {}
    for step, folder in run.workers[min(run.workers)].steps.items():
        point = read_point(folder)
        positions[step] = Position(point.weights_sketch or None, point.updates, point.batch_digest or None)
    return Timeline(positions, run.losses.skipped)


def _apart(ours: Position, theirs: Position) -> float:
    """The weights' relative distance, as far as it is known."""
    if isinstance(ours.weights, list) and isinstance(theirs.weights, list):
        is_alike = len(ours.weights) == len(theirs.weights) and any(ours.weights)
        return math.dist(ours.weights, theirs.weights) / math.hypot(*ours.weights) if is_alike else math.inf
    return 0.0 if ours.weights is not None and ours.weights == theirs.weights else math.inf


def find_offset(bench: Timeline, target: Timeline) -> Offset:
    """It is 0 unless the weights, the optimizer's count or the batch show that one run goes on from the other."""
    ours, theirs = bench.positions, target.positions

    def first_pair(offset: int) -> tuple[Position, Position] | None:
        step = min((step for step in theirs if step + offset in ours), default=None)
        return None if step is None else (ours[step + offset], theirs[step])

    ahead = target.earlier_updates() - bench.earlier_updates()
    counted = [*bench.steps_after(ahead)] if ahead > 0 else [-n for n in target.steps_after(-ahead) if ahead]
    in_place = first_pair(0)
    starts = {b: (ours[b], theirs[0]) for b in ours if 0 in theirs}
    starts |= {-t: (ours[0], theirs[t]) for t in theirs if 0 in ours}
    distances = {offset: _apart(*pair) for offset, pair in starts.items()}
    # With a small learning rate, neighbouring steps are within the sketches' rounding too.
    limit = min(th.SAME_POINT_OF_TRAINING, 2 * min(distances.values(), default=math.inf))
    is_in_place = in_place is not None and _apart(*in_place) <= limit
    by_weights = [
        offset
        for offset, apart in distances.items()
        if apart <= limit and not is_in_place and _has_trained(bench if offset > 0 else target, abs(offset))
    ]
    by_batch = [offset for offset, (b, t) in starts.items() if b.batch is not None and b.batch == t.batch]

    def evidence(offset: int) -> float:
        if (pair := first_pair(offset)) is None:
            return -1.0
        batches = pair[0].batch, pair[1].batch
        same_batch = 0.5 if None in batches else batches[0] == batches[1]
        return _WEIGHTS * (_apart(*pair) <= limit) + _COUNT * (offset in counted) + _BATCH * same_batch

    others = {*counted, *sorted(by_weights, key=lambda offset: offset not in by_batch)[: th.TRIED_OFFSETS]}
    others.update(by_batch if in_place is None and len(by_batch) == 1 else ())
    best = max([0, *sorted(others, key=abs)], key=evidence)
    if not best and counted and not is_in_place and first_pair(counted[0]) is None:
        return Offset(counted[0], is_shared=False)
    return Offset(best)


def _has_trained(timeline: Timeline, step: int) -> bool:
    """Weights that no update has changed yet are those of any job with that seed."""
    return step > sum(skipped < step for skipped in timeline.skipped)
