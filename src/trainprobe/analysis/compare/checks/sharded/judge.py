"""Finding the first boundary whose difference reaches what must be equal in every layout.

Some tensors rightly differ, such as the rows that reach a rank's experts. So a gross difference is only a suspect,
until a later boundary that agrees clears it, or a wrong gradient convicts it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.checks.sharded.blame import Blame, Gap
from trainprobe.analysis.compare.checks.sharded.boundaries import Key, Measure, Side
from trainprobe.analysis.compare.checks.sharded.flow import NOTHING, Flow, Trace
from trainprobe.analysis.compare.checks.sharded.read_ranks import Reports
from trainprobe.analysis.compare.checks.sharded.reference import Reference
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.terms import ROUNDOFF
from trainprobe.analysis.compare.error_model.weights import WeightHistory, samples_of_update, update_bound, weigh
from trainprobe.analysis.compare.origins import Origin
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.run.schema import Phase


@dataclasses.dataclass
class Terms:
    """What holds for all steps of a comparison."""

    tolerance: float
    reference_name: str
    has_trained: bool = False
    history: WeightHistory = dataclasses.field(default_factory=WeightHistory)


class Judge:
    def __init__(self, number: int, reference: Reference, reports: Reports, terms: Terms) -> None:
        self._number, self._reference, self._reports, self._terms = number, reference, reports, terms
        self._tensors, self._precision = reference.step.tensors, reports.precision
        self._flow = Flow(reference.step, reports.precision)
        self._blame = Blame(reference, reports, terms.reference_name)
        self._suspects: dict[int, Origin] = {}
        self._routed: set[int] = set()  # those of them that lie behind a router, and so have a reason to differ
        self._diluted: set[int] = set()  # those that a later activation still showed, within the margin
        # By suspect, the modules whose float output differed. Only a later activation that agrees removes one.
        self._unconfirmed: dict[int, tuple[str, Origin]] = {}
        self._usual = 0.0  # the largest relative error among the activations that agreed
        self._weights_drift = 0.0  # the same among the matrices
        self._latest = 0.0
        self._measured_backward: set[str] = set()  # the modules at whose boundaries a gradient was compared
        self.gaps: list[Gap] = []
        self.drifted: Gap | None = None  # a weight that differs already when it is first seen
        self.unsure: Gap | None = None  # too far off for a match, and not far enough for an origin

    def origin(self) -> Origin | None:
        boundaries = self._reports.boundaries
        gradients, has_all = [], self._reports.has_all_ranks and self._reports.is_complete
        for key in sorted(
            boundaries, key=lambda key: (key.side is not Side.WEIGHT, max(key.tensors), boundaries[key].order)
        ):
            may_be_sum = key.side not in (Side.WEIGHT, Side.WEIGHT_GRADIENT)
            measure = boundaries[key].measure(has_all_ranks=has_all, may_be_sum=may_be_sum)
            if measure is None or (self._is_void and key.side not in (Side.WEIGHT, Side.INPUT, Side.OUTPUT)):
                continue
            if key.side is Side.WEIGHT_GRADIENT:
                gradients.append((key, measure))
            elif origin := (self._weight if key.side is Side.WEIGHT else self._activation)(key, measure):
                return self._forward_cause(origin)
        if not gradients:  # so nothing can convict; an evaluation after training may be spread in any way
            return None if self.is_partial or self._terms.has_trained else next(iter(self._suspects.values()), None)
        self._terms.has_trained = True
        return self._forward_cause(origin) if (origin := self._gradients(gradients)) else self._updates()

    def _forward_cause(self, origin: Origin) -> Origin:
        """An output that feeds only an auxiliary loss reaches no later activation. Its module's gradients convict it.

        The backward pass meets the last layer first, so the cause is the first such output of that kind of module.
        """
        key = next((gap.key for gap in self.gaps if gap.origin is origin), None)
        if key is None or key.side in (Side.WEIGHT, Side.INPUT, Side.OUTPUT):
            return origin
        # The rows of experts, which rightly differ, may have been blamed for a gradient that several suspects reach.
        modules = {key.module, *(self.gaps[suspect - 1].key.module for suspect in self.gaps[-1].trace.suspects)}
        kinds = {(own.op, own.tensor) for module, own in self._unconfirmed.values() if module in modules}
        return next((own for _, own in self._unconfirmed.values() if (own.op, own.tensor) in kinds), origin)

    @property
    def is_partial(self) -> bool:
        return self._is_void or not (self._reports.is_complete and self._reference.step.complete)

    @property
    def _is_void(self) -> bool:
        """Gradients that overflowed under a loss scale say nothing."""
        return self._reference.step.update_skipped or self._reports.update_skipped

    def _gap(self, key: Key, measure: Measure, explained: float, trace: Trace = NOTHING) -> Gap:
        norm = math.hypot(*(self._tensors.norm[tensor] for tensor in key.tensors))
        # The marginals are sums too, and each rank has rounded its own terms.
        shape = self._tensors.shape[key.tensors[0]] or (1,)
        summing = 4 * FLOAT32 + ROUNDOFF * math.sqrt(max(math.prod(shape[:-1]), shape[-1])) / 2
        working = self._precision.working * (th.RUN_WIDE_ROUNDINGS if self._precision.run_wide else 1)
        dtype = self._tensors.dtype[key.tensors[0]]
        rounding = summing + max(unit(dtype), 0.0 if key.side is Side.WEIGHT else working)
        explained = explained + rounding * norm if is_float(dtype) else th.EXACT_READING * norm
        gap = Gap(key, measure, norm, explained, trace, self._latest)
        is_large = measure.error > th.LAYOUT_MARGIN * measure.doubt * explained and gap.relative > self._terms.tolerance
        gap.exceeds = is_large or bool(measure.mismatch) or measure.is_incomplete
        self.gaps.append(gap)
        return gap

    def _weight(self, key: Key, measure: Measure) -> Origin | None:
        history, norm = self._terms.history, self._tensors.norm[key.tensors[0]]
        drift = history.allowance(key.name, self._number, norm)
        is_unknown, is_matrix = drift == math.inf, len(self._tensors.shape[key.tensors[0]]) > 1
        gap = self._gap(key, measure, th.GROSS / th.LAYOUT_MARGIN * norm if is_unknown and is_matrix else drift)
        has_parted = gap.relative > max(th.PARTED_WEIGHT, th.PARTED_UNITS * self._precision.working)
        if is_unknown and is_matrix and has_parted and not history.has_seen(key.name):
            self.drifted = self.drifted or gap
        # Replicas have taken the same updates, so normal drift does not part them.
        gap.exceeds |= measure.spread > th.REPLICA_ROUNDINGS * unit(self._tensors.dtype[key.tensors[0]]) * norm > 0
        unseen = min(th.DRIFT_BEHIND_NORMS * drift, th.GROSS * norm)
        error = measure.error * measure.doubt if measure.is_exact else max(measure.error, unseen)
        if is_matrix:
            self._weights_drift = max(self._weights_drift, gap.relative)
        history.observe(key.name, self._number, error, norm)
        self._flow.settle([*key.tensors, *self._reference.uses[key.name]], error, NOTHING)
        return self._blame.weight(gap) if gap.exceeds else None

    def _reach(self, key: Key, measure: Measure) -> Gap:
        explained, trace = self._flow.reach(key.tensors)
        trace = dataclasses.replace(trace, suspects=frozenset(trace.suspects & self._suspects.keys()))
        norm = math.hypot(*(self._tensors.norm[tensor] for tensor in key.tensors))
        largest = self._largest_gradient if key.side is Side.WEIGHT_GRADIENT else 0.0
        size, usual = max(norm, largest / th.SMALL_GRADIENT), max(self._usual, self._precision.working)
        # A bound that has come a long way, or through tensors that could not be compared, bounds nothing.
        if key.side is Side.WEIGHT_GRADIENT and self._reference.is_sharded:  # other ranks made most of it
            explained = min(th.GROSS / 10, th.OVER_USUAL * max(usual, self._weights_drift)) * size
        elif self._is_far_from_measured(key) and not trace.suspects:
            explained = min(explained, self._ceiling(key) * size)
        elif trace.suspects or not explained < th.RUNAWAY * max(norm, largest):
            explained = min(explained, min(th.GROSS / 10, th.RUNAWAY_OVER_USUAL * usual) * size)
        elif not measure.is_exact:
            explained = min(explained, self._ceiling(key) * size)
        return self._gap(key, measure, explained, trace)

    def _is_far_from_measured(self, key: Key) -> bool:
        return key.side is Side.WEIGHT_GRADIENT and key.module not in self._measured_backward

    def _ceiling(self, key: Key) -> float:
        """The most relative error that is explained where no boundary has corrected the prediction."""
        usual = max(self._usual, self._weights_drift, self._precision.working, *self._precision.products.values())
        if key.side is not Side.WEIGHT_GRADIENT:
            return max(self._usual, min(th.GROSS / 10, math.sqrt(usual)))
        # The few elements that cross a kink change wholly.
        factor = th.BEHIND_KINKS if self._has_kinks else 1
        return max(self._usual, min(th.UNMEASURED_GRADIENT, factor * math.sqrt(usual)))

    @functools.cached_property
    def _has_kinks(self) -> bool:
        calls = self._reference.step.calls
        ops = {op for op, phase in zip(calls.op, calls.phase, strict=True) if phase == Phase.BACKWARD}
        return any(family(op).has_kink for op in ops)

    @functools.cached_property
    def _largest_gradient(self) -> float:
        keys = (key for key in self._reports.boundaries if key.side is Side.WEIGHT_GRADIENT)
        return float(max(self._tensors.norm[key.tensors[0]] for key in keys))

    def _activation(self, key: Key, measure: Measure) -> Origin | None:
        gap = self._reach(key, measure)
        trace, has_floats = gap.trace, is_float(self._tensors.dtype[key.tensors[0]])
        if measure.is_exact and key.side in (Side.OUTPUT_GRADIENT, Side.INPUT_GRADIENT):
            self._measured_backward.add(key.module)
        if not gap.exceeds and not measure.is_exact:
            self._flow.settle(key.tensors, None, dataclasses.replace(trace, module=None))
        elif not gap.exceeds and (upheld := self._uphold(gap)):
            self._flow.settle(key.tensors, gap.explained, Trace(upheld))
        elif not gap.exceeds:
            # Other scores may give the same choices, and a gradient need not depend on what its call saved.
            is_forward = key.side in (Side.INPUT, Side.OUTPUT)
            is_choice = is_forward and trace.is_routed and not self._tensors.requires_grad[key.tensors[0]]
            for suspect in trace.suspects.difference(self._unconfirmed) if is_choice else trace.suspects:
                del self._suspects[suspect]
                if is_forward:
                    self._unconfirmed.pop(suspect, None)
            sums = (trace.sums or frozenset([key.module])) if measure.is_sum else frozenset()
            # Choices that agree still route the rows, and a rank counts and sorts only its own.
            routes = trace.is_routed and not has_floats
            left = Trace(sums=sums, is_routed=routes) if sums or routes else NOTHING
            # What is measured in integers that agree is the rounding of their marginals.
            self._flow.settle(key.tensors, measure.error * measure.doubt if has_floats else 0.0, left)
            self._latest = gap.relative
            self._usual = max(self._usual, min(gap.relative, th.RUNAWAY * self._precision.working))
        else:
            suspect = self._likeliest(trace.suspects) if trace.suspects else len(self.gaps)
            if trace.is_routed and not trace.suspects:
                self._routed.add(suspect)
            origin = self._suspects.get(suspect) or self._suspects.setdefault(suspect, self._blame.activation(gap))
            if key.side is Side.OUTPUT and has_floats and not (trace.suspects or trace.is_routed):
                self._unconfirmed[suspect] = key.module, origin
            if measure.mismatch == "nan" or not self._may_be_layout(gap):
                return origin
            self._flow.settle(key.tensors, gap.explained, Trace(trace.suspects | {suspect}))
        return None

    def _uphold(self, gap: Gap) -> frozenset[int]:
        """The suspects that a boundary within the margin does not clear, as when a residual sum has diluted a fault."""
        is_usual = gap.measure.error <= max(gap.explained, th.UPHOLDS_OVER_USUAL * self._usual * gap.norm)
        upheld = frozenset[int]() if is_usual or gap.trace.is_routed else gap.trace.suspects - self._routed
        if gap.measure.error > gap.measure.doubt * gap.explained:
            suspects = (self.gaps[suspect - 1] for suspect in sorted(upheld))
            self.unsure = self.unsure or next((suspect for suspect in suspects if suspect.measure.is_exact), None)
        if gap.key.side in (Side.INPUT, Side.OUTPUT):
            self._diluted |= upheld
            return upheld
        # The labels make most of a loss's gradient, so it may agree though the logits do not.
        return upheld | (gap.trace.suspects & self._diluted)

    def _likeliest(self, suspects: Iterable[int]) -> int:
        """The first, unless it is routed and the same module has one that is not, as a shared expert is."""
        first, *others = sorted(suspects)
        inside = f"{self._suspects[first].module}."
        plain = (n for n in others if n not in self._routed and self._suspects[n].module.startswith(inside))
        return next(plain, first) if first in self._routed else first

    def _may_be_layout(self, gap: Gap) -> bool:
        """Another layout puts other values in a tensor; it does not change them a little, or scale them."""
        key, measure = gap.key, gap.measure
        if not (is_float(self._tensors.dtype[key.tensors[0]]) and measure.is_exact) or measure.is_incomplete:
            return True
        # Rows in another order may still be much alike.
        if gap.trace.suspects or gap.trace.is_routed or "expert" in key.module:
            return gap.relative > th.GROSS / 4
        return gap.relative > 2 * th.GROSS and (measure.factor is None or key.side not in (Side.INPUT, Side.OUTPUT))

    def _gradients(self, measures: list[tuple[Key, Measure]]) -> Origin | None:
        gaps = []
        for key, measure in measures:
            gaps.append(self._reach(key, measure))
            self._flow.settle(key.tensors, measure.error * measure.doubt if measure.is_exact else None, NOTHING)
        wrong = [gap for gap in gaps if gap.exceeds]
        for gap in gaps:
            self._uphold(gap)
            size = max(gap.norm, self._largest_gradient / th.SMALL_GRADIENT)
            if gap.measure.error > th.GROSS * size and self._is_far_from_measured(gap.key):
                self.unsure = self.unsure or gap
        allowed = th.OVER_USUAL * max(self._usual, self._precision.working, self._terms.tolerance) + th.LEAST_FACTOR
        low, high = self._reports.gradient_factors.span()
        if not wrong and max(abs(low - 1), abs(high - 1)) <= allowed:
            return None
        if convicted := [suspect for gap in wrong for suspect in gap.trace.suspects]:
            return self._suspects[self._likeliest(convicted)]
        if self._suspects and 2 * len(wrong) > len(gaps):  # the way from it to the gradients was not recorded
            return self._suspects[self._likeliest(self._suspects)]
        return self._blame.samples(allowed) or (
            self._blame.gradients(wrong, len(gaps)) if wrong else self._blame.factor(allowed)
        )

    def _updates(self) -> Origin | None:
        step, found = self._reference.step, None
        for name, weight in self._reference.weights.items():
            if weight.update < 0:
                continue
            bound = update_bound(step, weight.update, np.abs(samples_of_update(step, weight.update)["update"]))
            for _, update in self._reports.updates.get(name, {}).values():
                differences = [
                    difference
                    for difference in arguments.differences(step.calls.args[weight.update], update.args)
                    if difference.is_given_in_both and difference.changes_formula
                ]
                update_check = None
                if update.held.any() and {"weight", "gradient"} <= update.samples.keys():
                    rounding = unit(self._tensors.dtype[weight.tensor])
                    update_check = weigh(self._flow.side, weight.update, update.samples, rounding, update.held)
                    bound = max(bound, update_check.bound)
                if found is None and (differences or (update_check and update_check.is_wrong)):
                    found = self._blame.update(name, update, update_check, differences)
            self._terms.history.updated(name, bound)
        return found or self._blame.lone_update()
