"""Judging the tensors that no recorded call made: weights, batches, and what earlier steps left."""

from __future__ import annotations

import functools
import math

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.checks.calls.weights.optimizer_state import resumed_run
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.weights import samples_of_update, update_bound
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import FLOAT32, is_float
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import parse_arguments


class Sources:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._weights = [
            {name: n for n, name in reversed(list(enumerate(side.tensors.name))) if name and side.tensors.call[n] < 0}
            for side in (pair.bench, pair.target)
        ]
        for side in (pair.bench, pair.target):
            side.measure_source = functools.partial(self._judge_by_name, side)

    def _judge_by_name(self, side: Side, tensor: int) -> None:
        """A weight that only unpaired calls use."""
        pair, name = self._pair, side.tensors.name[tensor]
        if name in self._weights[0] and name in self._weights[1]:
            link = Link(name, self._weights[0][name], self._weights[1][name])
            gap = pair.distance(link)
            if gap is not None and gap.mismatch != "shape" and not pair.is_settled(link):
                self.judge(link, gap, pair.position)
        elif name and pair.number and side.tensors.requires_grad[tensor]:
            side.set_error(tensor, self._drift_of_unpaired(side, tensor))

    def _drift_of_unpaired(self, side: Side, tensor: int) -> float:
        """A matrix drifts as the paired ones do. A vector's gradient may be pure noise, and so its whole update."""
        if len(side.tensors.shape[tensor]) > 1:
            return float(self._drift_of_matrices * side.tensors.norm[tensor])
        if (call := side.updates.get(side.tensors.name[tensor])) is None:
            return 0.0
        return self._pair.number * update_bound(side.step, call, abs(samples_of_update(side.step, call)["update"]))

    @functools.cached_property
    def _drift_of_matrices(self) -> float:
        pair, (ours, theirs) = self._pair, self._weights
        matrices = (name for name, n in theirs.items() if name in ours and len(pair.target.tensors.shape[n]) > 1)
        gaps = (pair.distance(Link(name, ours[name], theirs[name])) for name in matrices)
        return max((gap.relative for gap in gaps if gap is not None and not gap.is_gross), default=0.0)

    def judge(self, link: Link, gap: Distance, consumer: int) -> None:
        pair = self._pair
        explained = self._explained(link, gap)
        pair.accept(link, gap)
        if not pair.exceeds(gap, explained):
            return
        ours, theirs, calls = pair.bench.tensors, pair.target.tensors, pair.target.calls
        name = theirs.name[link.target] or ours.name[link.bench]
        if name and (resumed := resumed_run(pair)):
            detail = f"only the {resumed} was resumed, and {name} differs"
            origin = Origin.at(Cause.RESUMED, pair.target, consumer, detail, phase=Phase.WEIGHT)
        elif name or theirs.role[link.target] is Role.PARAMETER:
            origin = Origin.at(Cause.WEIGHT, pair.target, consumer, phase=Phase.WEIGHT)
            origin.module = name.rpartition(".")[0] if name else origin.module
        elif calls.kind[consumer] == Kind.SAVED:
            origin = Origin.at(Cause.SAVED, pair.target, consumer)
            name = str(parse_arguments(calls.args[consumer]).get("name"))
        else:
            origin = Origin.at(Cause.INPUT, pair.target, consumer, phase=Phase.INPUT)
        origin.tensor = name or link.name
        pair.report(pair.with_evidence(origin, link, gap, explained))

    def _explained(self, link: Link, gap: Distance) -> float:
        pair, (_, b, t) = self._pair, link
        ours, theirs, history = pair.bench.tensors, pair.target.tensors, pair.tally.weights
        name, norm = theirs.name[t], float(ours.norm[b])
        rounding = 2 * pair.precision.allowed([ours.dtype[b]], [theirs.dtype[t]]) * norm
        if name and ours.name[b]:
            drift = history.allowance(name, pair.number, norm)
            if pair.number and not history.has_seen(name) and theirs.role[t] is Role.PARAMETER:
                drift = self._drift_without_history(name, gap, norm) if len(theirs.shape[t]) > 1 else drift
            history.observe(name, pair.number, gap.absolute * gap.doubt, norm)
            return rounding + drift
        if Role.CARRIED in (ours.role[b], theirs.role[t]) or (pair.number and ours.requires_grad[b]):
            return math.inf
        # Preprocessing rounds too, and the script may have fed back what the model computed.
        return 2 * rounding + th.ESCAPE_GAIN * pair.tally.escaped * norm if is_float(ours.dtype[b]) else 0.0

    def _drift_without_history(self, name: str, gap: Distance, norm: float) -> float:
        """Earlier steps were not recorded, so only a wholly different weight is known to be wrong."""
        pair = self._pair
        if (
            gap.relative > (th.PARTED_WEIGHT if pair.precision.working == FLOAT32 else th.PARTED_NARROW_WEIGHT)
            and not pair.disturbed
        ):
            message = f"{name} already differs by {gap.relative:.1e} at step {pair.number}, when it is first compared"
            pair.doubt(
                "parted-earlier",
                message,
                "Record both runs from step 0, or from a checkpoint that they share.",
            )
        return th.GROSS * norm
