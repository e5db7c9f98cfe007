"""A rank's weights, the gradients that its optimizer takes, and its updates, each beside the reference's."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.sharded.boundaries import Key, RankReport, Side, Update
from trainprobe.analysis.compare.checks.sharded.readings import (
    Memory,
    Reading,
    Way,
    Windows,
    cut_of,
    fused_windows,
    in_window,
    marginal_of,
    read,
    segment_windows,
    sketch_of,
)
from trainprobe.analysis.compare.checks.sharded.reference import Model, Reference
from trainprobe.analysis.compare.error_model.weights import samples_of, samples_of_update
from trainprobe.analysis.compare.origins import Site
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics.placement import Placement


def _tensors(model: Model, name: str) -> dict[Side, int]:
    weight = model.weights[name]
    gradient = {} if weight.update < 0 else {Side.WEIGHT_GRADIENT: model.step.calls.inputs[weight.update][1]}
    return {Side.WEIGHT: weight.tensor, **gradient}


class Parameters:
    def __init__(self, reference: Reference, own: Model, report: RankReport) -> None:
        self._reference, self._own, self._report = reference, own, report
        self._memory: Memory = {}
        self._paired: set[str] = set()

    def read_all(self) -> bool:
        """True if the rank has all of the reference's weights."""
        reference, own, report = self._reference, self._own, self._report
        start = len(report.readings)
        # What has no namesake is fused in one run and split in the other, if they are siblings.
        siblings: dict[tuple[str, str], tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        # A matrix goes first: its bias, all zeros, could lie anywhere.
        for name in sorted(own.weights, key=lambda name: (owner_of(name), len(own.shape_of(name)) < 2)):
            if counterpart := self._counterpart(report.mapping.bench_name(name)):
                self._read_weight(counterpart, name)
        for which, model in enumerate((reference, own)):
            for name in model.weights:
                known = report.mapping.bench_name(name) if which else name
                if not (self._counterpart(known) if which else name in self._paired):
                    siblings[owner_of(owner_of(known)), known.rpartition(".")[2]][which].append(name)
        for _, (ours, theirs) in sorted(siblings.items(), key=lambda item: (item[0][0], item[0][1] == "bias")):
            if len(ours) == len(theirs) == 1:
                self._read_weight(ours[0], theirs[0])
            elif not (ours and theirs and 1 in (len(ours), len(theirs)) and self._read_fused(ours, theirs)):
                report.unpaired_weights += [n for n in theirs if report.mapping.bench_name(n) not in reference.buffers]
        self._undo_common_factor([r for key, _, r in report.readings[start:] if key.side is Side.WEIGHT_GRADIENT])
        return self._paired >= reference.weights.keys()

    def _counterpart(self, name: str) -> str | None:
        """A tied weight has one name in the reference, and another on a pipeline's last stage."""
        if name in self._reference.weights:
            return name
        borrowed = [
            other for other in self._reference.used_by.get(owner_of(name), ()) if owner_of(other) != owner_of(name)
        ]
        return borrowed[0] if len(borrowed) == 1 else None

    def _add(self, counterpart: str, side: Side, tensor: int, reading: Reading) -> None:
        key = Key((_tensors(self._reference, counterpart)[side],), side, owner_of(counterpart), counterpart)
        self._report.readings.append((key, tensor, reading))

    def _note_site(self, counterpart: str, name: str) -> None:
        sites, update = self._report.sites, self._own.weights[name].update
        site = sites.get(self._report.mapping.bench_name(owner_of(name)))
        sites.setdefault(owner_of(counterpart), site or Site.of(self._own.step, max(update, 0)))

    def _read_weight(self, counterpart: str, name: str) -> None:
        reference, step = self._reference.step, self._own.step
        ours, theirs = _tensors(self._reference, counterpart), _tensors(self._own, name)
        whole, update = self._reference.shape_of(counterpart), self._own.weights[name].update
        shard, placement = step.shards.get(update), step.placement(update)
        if placement and placement.whole != whole:  # as with a vocabulary that is padded to divide
            self._report.unpaired_weights.append(name)
            return
        self._paired.add(counterpart)
        self._note_site(counterpart, name)
        if shard and shard.source == "megatron" and self._is_segmented(whole, ours[Side.WEIGHT], theirs[Side.WEIGHT]):
            placement = None
        # Where two groups cut a weight, a window seen on another weight may be the other group's.
        memory = {} if cut_of(whole, self._own.shape_of(name))[0] is Way.ROW_NORMS else self._memory
        for side in (side for side in theirs if side in ours):
            start, is_gradient = placement.start if placement else None, side is Side.WEIGHT_GRADIENT
            reading = read(reference, [ours[side]], step, [theirs[side]], memory, is_gradient=is_gradient, start=start)
            readings = [reading] if reading and not (placement and reading.way.is_of_norms) else []
            if placement and shard and (placed := shard.placed.get(side.value.partition(" ")[0])) is not None:
                size = math.prod(whole)
                values, expected = sketch_of(step, [placed], size), sketch_of(reference, [ours[side]], size)
                readings.append(
                    Reading(Way.PLACED, values, expected, placement, share=math.prod(placement.shape) / size)
                )
            for reading in readings:
                reading.is_term = side is Side.WEIGHT_GRADIENT and shard is not None and shard.is_partial
                self._add(counterpart, side, theirs[side], reading)
        self._note_update(counterpart, name, placement, is_whole=self._own.shape_of(name) == whole)

    def _is_segmented(self, whole: tuple[int, ...], ours: int, theirs: int) -> bool:
        """Megatron's attributes do not say that a gated MLP's shard holds a block of each half."""
        found = cut_of(whole, self._own.step.tensors.shape[theirs])[1]
        reading = read(self._reference.step, [ours], self._own.step, [theirs], self._memory)
        return bool(
            found and reading and reading.relative < th.GROSS and self._memory.get(found) not in (None, *found.blocks)
        )

    def _note_update(self, counterpart: str, name: str, placement: Placement | None, *, is_whole: bool) -> None:
        step, call = self._own.step, self._own.weights[name].update
        if call < 0:
            return
        samples, held, shard = {}, np.zeros(0, bool), step.shards.get(call)
        if placement and shard and not shard.is_partial:
            held = placement.samples()[1]
            samples = samples_of(step.tensors, shard.placed.items())
        elif is_whole and shard is None:
            samples = samples_of_update(step, call)
            held = np.ones(len(samples["update"]), bool)
        self._report.updates[counterpart] = Update(
            self._report.rank, Site.of(step, call), step.calls.args[call], samples, held
        )

    def _read_fused(self, ours: list[str], theirs: list[str]) -> bool:
        shapes = ([self._reference.shape_of(name) for name in ours], [self._own.shape_of(name) for name in theirs])
        every = [*shapes[0], *shapes[1]]
        if {len(shape) for shape in every} not in ({1}, {2}):
            return False
        way, axis = (Way.COLUMNS, -1) if len({shape[:-1] for shape in every}) == 1 else (Way.ROWS, 0)
        if way is Way.ROWS and len({shape[1:] for shape in every}) > 1:
            return False
        whole, own = (tuple(shape[axis] for shape in group) for group in shapes)
        cuts = [
            fused_windows(whole, own[0]) if len(own) == 1 else segment_windows(own, n, whole[0])
            for n in range(len(own))
        ]
        found = [
            list(self._fused_readings(ours, name, way, cut)) if cut else []
            for name, cut in zip(theirs, cuts, strict=True)
        ]
        if not all(found):
            return False
        self._paired.update(ours)
        for entry in (entry for entries in found for entry in entries):
            self._add(*entry)
        for name in ours:
            self._note_site(name, theirs[0])
            self._note_update(name, theirs[0], None, is_whole=False)
        return True

    def _fused_readings(
        self, ours: list[str], name: str, way: Way, found: Windows
    ) -> Iterator[tuple[str, Side, int, Reading]]:
        for side, tensor in _tensors(self._own, name).items():
            counterparts = [_tensors(self._reference, other).get(side) for other in ours]
            marginals = [
                None if n is None else marginal_of(self._reference.step, [n], way, found.by) for n in counterparts
            ]
            segments = [marginal for marginal in marginals if marginal is not None]
            values = marginal_of(self._own.step, [tensor], way, found.by)
            if values is None or len(segments) < len(ours):
                continue
            is_gradient = side is Side.WEIGHT_GRADIENT
            fused = in_window(way, found, values, np.concatenate(segments), self._memory, is_gradient=is_gradient)
            assert isinstance(fused.place, bytes) and fused.covers is not None
            cells, start = np.frombuffer(fused.place, np.int64), 0
            for other, segment in zip(ours, segments, strict=True):
                own, covers = ((start <= n) & (n < start + len(segment)) for n in (cells, fused.covers))
                if own.any():
                    place = cells[own].tobytes(), fused.covers[covers] - start, len(segment)
                    reading = Reading(way, values[own], fused.reference[own], *place, 1.0, found.by, fused.is_sure)
                    yield other, side, tensor, reading
                start += len(segment)

    def _undo_common_factor(self, gradients: list[Reading]) -> None:
        """Clipping spreads one wrong gradient over all as a factor, which would hide the one."""
        own = [reading for reading in gradients if reading.way in (Way.SKETCH, Way.ROWS, Way.COLUMNS)]
        factors = [factor for reading in own if (factor := reading.factor())]
        if 2 * len(factors) > len(own):
            self._report.gradient_factor = statistics.median_low(factors)
            for reading in gradients:
                reading.divide(self._report.gradient_factor)
