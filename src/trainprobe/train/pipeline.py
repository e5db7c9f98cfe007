"""The order in which a pipeline's ranks compute and hand results on, for a framework that has no schedules."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from trainprobe.train.layout import Layout

_BACKWARD_TIME = 2  # that of a forward pass is 1


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool

    @property
    def next(self) -> Pass:
        """The one that takes this one's result."""
        return self._replace(stage=self.stage + (-1 if self.is_backward else 1))


class Transfer(NamedTuple):
    source: Pass


def schedule(layout: Layout, kind: str, pipeline_rank: int, *, trains: bool) -> list[Pass | Transfer]:
    """What one rank does, in order.

    A transfer holds up both of its ranks until they meet. All ranks therefore take their actions from one
    timeline, on which no two can wait for each other.
    """
    last, waiting = len(layout.stages) - 1, [deque(_passes(layout, kind, rank, trains)) for rank in range(layout.pp)]
    ready = {Pass(0, micro_batch, False): 0 for micro_batch in range(layout.micro_batches)}
    free = [0] * layout.pp
    timeline: list[tuple[int, bool, Pass]] = []
    while any(waiting):
        for rank, passes in enumerate(waiting):
            while passes and passes[0] in ready:
                each = passes.popleft()
                start = max(free[rank], ready[each])
                free[rank] = end = start + (_BACKWARD_TIME if each.is_backward else 1)
                timeline.append((start, True, each))
                ready[each._replace(is_backward=True) if each.next.stage > last else each.next] = end
                if 0 <= each.next.stage <= last:
                    timeline.append((end, False, each))
    return [
        each if computes else Transfer(each)
        for _, computes, each in sorted(timeline)
        if pipeline_rank in (each.stage % layout.pp, None if computes else each.next.stage % layout.pp)
    ]


def passes_in_flight(layout: Layout, kind: str, pipeline_rank: int) -> int:
    """The most forward passes that wait for their backward passes."""
    chunks, later = len(layout.stages) // layout.pp, layout.pp - 1 - pipeline_rank
    if layout.pp > 1 and kind == "gpipe":
        return layout.micro_batches
    return min(layout.micro_batches * chunks, 1 + (later if chunks == 1 else (chunks - 1) * _round(layout) + 2 * later))


def _round(layout: Layout) -> int:
    """How many micro-batches pass one of a rank's stages before it turns to the next."""
    return layout.micro_batches // max(1, layout.micro_batches // layout.pp)


def _passes(layout: Layout, kind: str, rank: int, trains: bool) -> list[Pass]:
    stages, size = range(rank, len(layout.stages), layout.pp), _round(layout) if len(layout.stages) > layout.pp else 1
    forward, backward = (
        [
            Pass(stage, first + number, is_backward)
            for first in range(0, layout.micro_batches, size)
            for stage in (reversed(stages) if is_backward else stages)
            for number in range(size)
        ]
        for is_backward in (False, True)
    )
    if not trains:
        return forward
    ahead = passes_in_flight(layout, kind, rank) - 1
    alternating = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return [*forward[:ahead], *alternating, *backward[len(backward) - ahead :]]
