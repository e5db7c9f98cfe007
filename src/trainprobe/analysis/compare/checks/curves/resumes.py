"""Naming what a monitored job's resume has not restored. Each step holds a few readings for this."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.steps import Position, Timeline
from trainprobe.analysis.compare.origins import Cause
from trainprobe.analysis.compare.readers.metrics import MOMENTS, Curves
from trainprobe.analysis.compare.restoring import DRIFTED, HOST_GENERATORS, MAY_BE_DRAWN, Part, numbers_differ
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding

WEIGHT = "weight"  # among the names of `point.checksum`; the others are the optimizer's states


def timeline_of(curves: Curves) -> Timeline:
    positions = {}
    for step in curves.steps:
        updates = curves.values("point.updates", step).get("")
        weights = curves.values("point.checksum", step).get(WEIGHT)
        is_counted = updates is not None and math.isfinite(updates)
        positions[step] = Position(weights, round(updates or 0) if is_counted else None, curves.batches.get(step))
    return Timeline(positions, curves.skipped)


def _finding(part: Part, step: int, detail: str, module: str | None = None) -> Finding:
    evidence = {"phase": part.phase, "part": part.value}
    return Finding(
        "error", Cause.UNRESTORED.value, part.message(detail), part.advice, step=step, module=module, evidence=evidence
    )


class Resume:
    """The benchmark's steps have the target's numbers already."""

    def __init__(self, bench: Curves, target: Curves) -> None:
        self._runs = bench, target
        self._shared = sorted({*bench.steps} & {*target.steps})
        self._first = self._shared[0]
        # The readings are taken as an update begins, so a skipped step has none.
        self._update = next((s for s in self._shared if s not in bench.skipped | target.skipped), self._first)
        is_in_step = not any(step <= self._update for step in bench.skipped ^ target.skipped if step >= self._first)
        self._has_same_shards = bench.ranks == target.ranks and is_in_step
        checksums = self._both("point.checksum", self._update) if self._has_same_shards else ({}, {})
        self._same = {name: checksums[0][name] == checksums[1][name] for name in checksums[0].keys() & checksums[1]}
        self.has_same_weights = self._same.get(WEIGHT, False)

    def _both(self, metric: str, step: int) -> tuple[dict[str, float], dict[str, float]]:
        return self._runs[0].values(metric, step), self._runs[1].values(metric, step)

    def findings(self) -> list[Finding]:
        """Errors, and warnings that forbid `match`."""
        found = [*self._weights(), *self._loss_scale(), *self._state(), *self._schedule()]
        if self.has_same_weights and self._other_weight() is None:
            found += self._data_and_generators()
        order = [part.value for part in Part]
        return sorted(found, key=lambda f: (f.step or 0, order.index(f.evidence.get("part", order[-1]))))

    def _gap(self, metric: str, step: int) -> float:
        """The median one, as the logarithm of a ratio."""
        ours, theirs = self._both(metric, step)
        ratios = [abs(theirs[name] / ours[name]) for name in ours.keys() & theirs.keys() if ours[name] and theirs[name]]
        return float(np.median([abs(math.log(ratio)) for ratio in ratios if 0 < ratio < math.inf] or [0.0]))

    def _weights(self) -> Iterator[Finding]:
        if WEIGHT not in self._same:
            return
        if self.has_same_weights:
            # The step has written the buffers, so another batch or other draws show in them too.
            buffers = iter(()) if self._gap("loss", self._first) > th.SAME_POINT else self._others("buffer.rms")
            if (name := self._other_weight() or next(buffers, None)) is not None:
                yield _finding(Part.WEIGHTS, self._first, f"`{name}` differs", owner_of(name))
            return
        sizes = self._both("point.rms", self._update)
        is_same_job = any(same and sizes[0].get(name) for name, same in self._same.items())
        if is_same_job or self._gap("loss", self._first) > th.FINAL_LOSS_GAP:
            yield _finding(Part.WEIGHTS, self._first, "they differ as the first step begins")
        else:
            message = "the weights differ a little at the resume"
            yield Finding("warning", "parted-earlier", message, DRIFTED, step=self._first)

    def _others(self, metric: str) -> Iterator[str]:
        """The names whose values differ by more than rounding, if both runs have sampled the first step."""
        ours, theirs = self._both(metric, self._first)
        shared = (name for name in ours if name in theirs)
        return (name for name in shared if not math.isclose(ours[name], theirs[name], rel_tol=th.OTHER_READING))

    def _other_moment(self) -> str | None:
        """They are read after the update, so only those count whose gradients agree. Clipping joins them all."""
        ours, theirs = self._both("gradient.probe", self._first)
        alike = {name for name in ours if abs(ours[name] - theirs.get(name, math.inf)) < th.SAME_POINT}
        alike.difference_update(self._others("gradient.norm"))
        if max(self._gap(metric, self._first) for metric in ("gradient.norm", "loss_scale")) > th.SAME_POINT:
            return None
        return next((name for metric in MOMENTS for name in self._others(metric) if name in alike), None)

    def _other_weight(self) -> str | None:
        """Only a sample reads all weights. Between two samples, each lies near its values in those."""
        resumed, other = sorted(self._runs, key=lambda run: -run.steps[0])
        own, steps = resumed.values("weight.probe", self._first), sorted(other.readings["weight.probe"])
        near = [s for s in steps if s <= self._first][-1:] + [s for s in steps if s >= self._first][:1]
        if len(near) < 2 or not self._gap("loss", self._first):
            return None
        before, after, initial = (other.values("weight.probe", step) for step in (*near, steps[0]))
        moves = {name: abs(after[name] - before[name]) for name in own if name in before and name in after}
        usual, gaps = (
            float(np.median([*moves.values()] or [0.0])),
            {name: abs(own[name] - before[name]) for name in moves},
        )
        wrong = [
            name
            for name, gap in gaps.items()
            if gap > th.SUDDEN * max(moves[name], usual) or (gap and own[name] == initial.get(name))
        ]
        return max(wrong, key=gaps.__getitem__, default=None)

    def _state(self) -> Iterator[Finding]:
        sizes, counts = self._both("point.rms", self._update), self._both("point.updates", self._update)
        held = [any(size for name, size in own.items() if name != WEIGHT) for own in sizes]
        is_counted_once = bool(counts[0]) != bool(counts[1]) and not any(held) and any((counts[0] | counts[1]).values())
        if all(sizes) and (held[0] != held[1] or is_counted_once):
            lacks = "target" if held[0] or (counts[0] and not held[1]) else "benchmark"
            yield _finding(Part.STATE, self._update, f"the {lacks} has none")
            return
        if self.has_same_weights and (wrong := sorted(name for name, same in self._same.items() if not same)):
            yield _finding(Part.STATE, self._update, f"`{wrong[0]}` differs")
        elif self.has_same_weights and (weight := self._other_moment()) is not None:
            yield _finding(Part.STATE, self._first, f"a moment of `{weight}` differs", owner_of(weight))
        if all(counts) and counts[0] != counts[1] and self._update == self._first:
            yield _finding(Part.COUNT, self._update, numbers_differ("the count", counts[0][""], counts[1][""]))

    def _first_other(self, metric: str, least: float) -> Iterator[tuple[int, float, float]]:
        """An update that only one run skips delays its schedule, and lowers its loss scale."""
        bench, target = self._runs
        for step in self._shared:
            ours, theirs = self._both(metric, step)
            for name in (name for name in ours if name in theirs):
                if abs(ours[name] - theirs[name]) > least * max(abs(ours[name]), abs(theirs[name])):
                    yield step, ours[name], theirs[name]
                    return
            if (step in bench.skipped) != (step in target.skipped):
                return

    def _schedule(self) -> Iterator[Finding]:
        for step, *rates in self._first_other("lr", th.SAME_SETTING):
            yield _finding(Part.SCHEDULE, step, numbers_differ("the learning rate", *rates))

    def _loss_scale(self) -> Iterator[Finding]:
        for step, *scales in self._first_other("loss_scale", 0.0):
            yield _finding(Part.LOSS_SCALE, step, numbers_differ("the loss scale", *scales))

    def _data_and_generators(self) -> Iterator[Finding]:
        """With the same weights, the first loss is the same unless the batch or the draws are others."""
        (bench, target), step = self._runs, self._first
        if not (gap := self._gap("loss", step)):
            return
        ours, theirs = self._both("point.generator", self._update)
        later = bench.values("point.generator", self._update + 1) or target.values("point.generator", self._update + 1)
        is_used = {name: later.get(name) not in (None, ours.get(name), theirs[name]) for name in theirs}
        drawn = [
            name for name in theirs if ours.keys() == theirs.keys() and is_used[name] and ours[name] != theirs[name]
        ]
        batches = bench.batches.get(step), target.batches.get(step)
        is_other_batch = None not in batches and batches[0] != batches[1]
        if drawn:
            # The model's own draws move the framework's generator too, so that one may have no part in the batch.
            if is_other_batch and set(drawn).isdisjoint(HOST_GENERATORS):
                yield _finding(Part.DATA, step, f"the batch differs{MAY_BE_DRAWN.format(drawn[0])}")
            also = ", and the batch differs" * is_other_batch
            yield _finding(Part.GENERATORS, step, f"the generator `{drawn[0]}` is in another state{also}")
        elif gap <= th.SAME_POINT:
            return
        elif is_other_batch:
            yield _finding(Part.DATA, step, "the batch differs")
        elif None in batches:
            detail = f"the first loss differs by {math.expm1(gap):.1e}, although the weights and the generators agree"
            if self._gap("gradient.norm", step) > th.OTHER_BATCH:
                yield _finding(Part.DATA, step, detail)
            else:
                advice = "The batch or the kernels differ. Record both jobs at that step, and compare those runs."
                yield Finding("warning", Cause.RESUMED.value, detail, advice, step=step)
