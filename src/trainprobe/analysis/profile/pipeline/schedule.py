"""All ranks' passes as one pipeline: each stage's busy time, and where its bubbles are."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.summary import Pass
from trainprobe.common.units import milliseconds

Row = dict[str, Any]
PERIODS = ("warmup", "steady", "cooldown")
_SURE = 0.9  # of a pass's time, what certainly precedes its send


def ideal_bubble(depth: int, passes: int) -> float:
    """The share of its time in which a rank waits, if `depth` ranks are equally fast and sending takes no time.

    `passes` is the number of micro-batches times that of the stages on a rank.
    """
    return (depth - 1) / (passes + depth - 1)


@dataclasses.dataclass
class Turn:
    """One rank's part in one step. busy + bubble is the same for all ranks."""

    passes: list[Pass]
    compute: int  # in the whole step
    lead: int = 0  # from the start of the pipeline to its first pass
    tail: int = 0  # from its last pass to the end

    @property
    def span(self) -> int:
        return self.busy + sum(one.wait for one in self.passes[1:])

    @property
    def busy(self) -> int:
        return sum(one.time for one in self.passes)

    @property
    def other_compute(self) -> int:
        """Before its first pass and after its last, as in the optimizer."""
        return max(self.compute - sum(one.compute for one in self.passes), 0)

    @property
    def waits(self) -> list[int]:
        return [self.lead, *(one.wait for one in self.passes[1:])]

    @property
    def bubble(self) -> int:
        return sum(self.waits) + self.tail

    @property
    def periods(self) -> list[str]:
        """The warm-up lasts until a gradient has come back. The cool-down follows the last forward pass."""
        kinds = [one.kind for one in self.passes]
        filled = kinds.index("backward") if "backward" in kinds else 0
        last = max((place for place, kind in enumerate(kinds) if kind == "forward"), default=-1)
        return [PERIODS[2 if place > last else int(place > filled)] for place in range(len(kinds))]


class Pipeline:
    """Ranks that hold the same stages are replicas. A rank's `position` is its first stage, where that is known."""

    def __init__(self, job: Job) -> None:
        self.turns: dict[int, dict[int, Turn]] = collections.defaultdict(dict)  # by step and rank
        for number, rank in job.ranks.items():
            for one in rank.passes:
                self.turns[one.step].setdefault(number, Turn([], rank.steps[one.step].compute)).passes.append(one)
        passes = {number: rank.passes for number, rank in job.ranks.items() if rank.passes}
        stages = {rank: {one.stage for one in own if one.stage is not None} for rank, own in passes.items()}
        self.position = {rank: min(own) for rank, own in stages.items() if own}
        has_all = len(passes) == job.world_size
        if has_all and not self.position:
            self.position = self._in_order_of_start()
        own = next(iter(passes.values()))
        self.chunks = max(*map(len, stages.values()), 1)
        self.micro_batches = len({one.micro_batch for one in own})
        seen = len(set(self.position.values()))
        self.depth = own[0].stages // self.chunks if own[0].stages else seen if has_all and seen > 1 else None
        self.is_complete = seen == self.depth
        self.splits_backward = any(one.kind == "weights" for each in passes.values() for one in each)
        for turns in self.turns.values():
            self._align(turns)

    def _in_order_of_start(self) -> dict[int, int]:
        """A stage cannot begin before the one before it has finished a micro-batch."""
        votes = collections.defaultdict(list)
        for turns in self.turns.values():
            position, finished = -1, 0
            for rank, turn in sorted(turns.items(), key=lambda item: item[1].passes[0].start):
                first = turn.passes[0]
                if first.start >= finished:
                    position, finished = position + 1, first.start + round(first.time * _SURE)
                votes[rank].append(position)
        found = {rank: statistics.median_low(own) for rank, own in votes.items()}
        sizes = collections.Counter(found.values())
        return found if len(sizes) > 1 and len(set(sizes.values())) == 1 else {}

    def _align(self, turns: dict[int, Turn]) -> None:
        """The first stage works longest, and so tells how long the others wait at the two ends together."""
        stages = collections.defaultdict(list)
        for rank in sorted(turns):
            stages[self.position.get(rank, 0)].append(turns[rank])
        if not any(self.position.get(rank) == 0 for rank in turns):
            for position, replicas in stages.items():
                for turn in replicas:
                    # The wait after the last pass may also be for the gradients' reduction, which is no bubble.
                    last = turn.passes[-1]
                    way_back = position * last.time * (last.kind == "backward")
                    turn.lead, turn.tail = turn.passes[0].wait, min(last.wait_after, way_back)
            return
        longest = max(turns.values(), key=lambda turn: turn.span)
        before = [longest]
        for position in sorted(stages):
            for turn, earlier in zip(stages[position], itertools.cycle(before)):
                lead = earlier.lead + turn.passes[0].start - earlier.passes[0].start
                lead -= _clock_error(earlier, turn) if position else 0
                turn.lead = min(max(lead, 0), longest.span - turn.span)
                turn.tail = longest.span - turn.span - turn.lead
            before = stages[position]

    @property
    def ideal(self) -> float | None:
        """For a schedule that splits its backward passes, this is only an upper bound."""
        return ideal_bubble(self.depth, self.micro_batches * self.chunks) if self.depth else None

    def _schedule(self) -> str:
        if self.splits_backward or self.chunks > 1:
            return "zero-bubble" if self.splits_backward else "interleaved"
        turns = [turn for turns in self.turns.values() for turn in turns.values()]
        if all(one.kind == "forward" for turn in turns for one in turn.passes):
            return "forward only"
        first_round = ([one.kind for one in turn.passes[: self.micro_batches]] for turn in turns)
        return "1F1B" if any("backward" in kinds for kinds in first_round) else "GPipe"

    def of_rank(self, rank: int) -> list[Turn]:
        return [turns[rank] for turns in self.turns.values() if rank in turns]

    @property
    def ranks(self) -> list[int]:
        ranks = {rank for turns in self.turns.values() for rank in turns}
        return sorted(ranks, key=lambda rank: (self.position.get(rank, 0), rank))

    def summary(self) -> Row:
        turns = [turn for turns in self.turns.values() for turn in turns.values()]
        return {
            "schedule": self._schedule(),
            "stages": self.depth and self.depth * self.chunks,
            "stages_per_rank": self.chunks,
            "micro_batches": self.micro_batches,
            "time_ms": milliseconds(statistics.fmean(turn.busy + turn.bubble for turn in turns)),
            "bubble_share": _bubble_share(turns),
            "ideal_bubble_share": None if self.ideal is None else round(self.ideal, 4),
        }

    def _stage_of(self, one: Pass, rank: int) -> int | None:
        return self.position.get(rank) if one.stage is None else one.stage

    def stage_rows(self) -> list[Row]:
        """A bubble is a rank's: the stages that share a rank show the same one."""
        rows = []
        for rank in self.ranks:
            turns = self.of_rank(rank)
            bubbles = collections.Counter(cooldown=sum(turn.tail for turn in turns))
            times: dict[int | None, collections.Counter[str]] = collections.defaultdict(collections.Counter)
            for turn in turns:
                for one, wait, period in zip(turn.passes, turn.waits, turn.periods, strict=True):
                    bubbles[period] += wait
                    times[self._stage_of(one, rank)]["forward" if one.kind == "forward" else "backward"] += one.time
            for stage, own in times.items():
                parts = {"busy": own.total(), "forward": own["forward"], "backward": own["backward"]}
                parts |= {"bubble": bubbles.total()} | {f"{period}_bubble": bubbles[period] for period in PERIODS}
                means = {f"{name}_ms": milliseconds(time / len(turns)) for name, time in parts.items()}
                rows.append({"stage": stage, "rank": rank, **means, "bubble_share": _bubble_share(turns)})
        return sorted(rows, key=lambda row: (row["stage"] or 0, row["rank"]))

    def schedule_rows(self, step: int) -> list[Row]:
        """Each rank's passes in one step, in nanoseconds. `at` counts from the start of the pipeline."""
        rows = []
        for rank in filter(self.turns[step].__contains__, self.ranks):
            turn, at, passes = self.turns[step][rank], 0, []
            for one, wait, period in zip(turn.passes, turn.waits, turn.periods, strict=True):
                passes.append(
                    {"stage": self._stage_of(one, rank), "micro_batch": one.micro_batch, "kind": one.kind}
                    | {"period": period, "wait": wait, "at": at + wait, "time": one.time, "start": one.start}
                )
                at += wait + one.time
            rows.append({"rank": rank, "passes": passes, "end": at + turn.tail, "bubble_share": _bubble_share([turn])})
        return rows

    def micro_batch_rows(self) -> list[Row]:
        """In the order in which each rank runs them."""
        rows = []
        for rank in self.ranks:
            turns = self.of_rank(rank)
            found = collections.defaultdict(list)
            for turn in turns:
                for one, wait, period in zip(turn.passes, turn.waits, turn.periods, strict=True):
                    found[self._stage_of(one, rank), one.micro_batch, one.kind].append((period, one.time, wait))
            for (stage, micro_batch, kind), each in found.items():
                periods, times, waits = zip(*each, strict=True)
                rows.append(
                    {"stage": stage, "rank": rank, "micro_batch": micro_batch, "pass": kind, "period": periods[0]}
                    | {
                        "time_ms": milliseconds(sum(times) / len(turns)),
                        "wait_ms": milliseconds(sum(waits) / len(turns)),
                    }
                )
        return rows


def _clock_error(earlier: Turn, later: Turn) -> int:
    """How far a later stage's clock is ahead, if by the clocks it works on a micro-batch that has not yet been sent."""
    sent, received = earlier.passes[0], later.passes[0]
    there = received.start - sent.start - sent.time
    # The first gradient is waited for, as the first micro-batch is, so both gaps are the time of a transfer.
    taken, given = (
        next((one for one in turn.passes if one.kind == "backward" and one.stage == turn.passes[0].stage), None)
        for turn in (earlier, later)
    )
    if taken is None or given is None:
        return min(there, 0)
    back = taken.start - given.start - given.time
    return (there - back) // 2 if min(there, back) < (_SURE - 1) * sent.time else 0


def _bubble_share(turns: Sequence[Turn]) -> float:
    return round(sum(turn.bubble for turn in turns) / max(sum(turn.bubble + turn.busy for turn in turns), 1), 4)


def find_pipeline(job: Job) -> Pipeline | None:
    """Also gives each rank its `stage`."""
    if not any(rank.passes for rank in job.ranks.values()):
        return None
    pipeline = Pipeline(job)
    for rank, position in pipeline.position.items():
        job.ranks[rank].stage = position
    return pipeline
