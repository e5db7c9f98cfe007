"""Judging a pair of calls: is the error that leaves far above what the inputs and rounding explain?"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.align.operator_names import canonical, may_reorder_ties
from trainprobe.analysis.compare.checks.calls.exchanges import note_exchange
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.step_pair import Limits, Link, StepPair
from trainprobe.analysis.compare.checks.calls.unwritten import is_kernel, kernel_behind
from trainprobe.analysis.compare.distance import Distance, between
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.masks import before_masking
from trainprobe.analysis.compare.error_model.precision import spoilt_rows, zeroed_rows
from trainprobe.analysis.compare.error_model.terms import Allowance, Crossings
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.run.schema import Kind, Phase, Role

_ESCAPES = ("item", "tolist", "numpy", "array", "to", "int")
_SET_BY_MODE = ("training", "train", "use_input_stats", "dropout_p", "p")
_NARROWED_EVERYWHERE = re.compile("linear|r?matmul|addmm|baddbmm|conv(_transpose)?[123]d")
_SUMS = (Kind.SUM, Kind.GRADIENT)

Gaps = list[tuple[Link, Distance]]
_ADDITIONS = ("add", "sub", "rsub")
_MULTIPLES = ("to", "clone", "contiguous", "neg", "mul", "div")  # of their one tensor
_DTYPES = {"float64", "float32", "bfloat16"}  # the others underflow at ordinary values


class PairedCalls:
    def __init__(self, pair: StepPair, regions: Regions) -> None:
        self._pair = pair
        self._regions = regions
        self._rewritten: set[int] = set()  # calls whose arguments or inputs are not the benchmark's
        self._undoing: set[int] = set()  # those with a differing input, whose gradient must then differ too
        self._held_constants: list[tuple[int, Difference]] = []
        self._trains = Kind.LOSS in pair.target.calls.kind

    def judge(self, t: int) -> None:
        pair, target = self._pair, self._pair.target
        calls = target.calls
        pair.bench.accounted[target.partner[t]] = target.accounted[t] = True
        if calls.forward[t] in self._regions.held:
            return  # its gradient belongs to the region as well
        open_links, differences = self._take_inputs(t)
        if open_links or differences or calls.forward[t] in self._rewritten or self._sums_unmeasured_parts(t):
            self._rewritten.add(t)
        if pair.padded and not pair.padded.isdisjoint(calls.inputs[t]):
            self._rewritten.add(t)  # it is the first to show what the kernel has written
        if open_links:
            self._undoing.add(t)
        links = [link for link in pair.outputs(t) if not pair.is_settled(link)]
        gaps = [(link, gap) for link in links if (gap := pair.distance(link)) is not None]
        differs = any(gap.absolute or gap.mismatch for _, gap in gaps)
        is_sharpened = pair.tally.sharpness.wants(pair.number, calls.module[t])
        limits = self._explain(t, differences, gaps) if differs or (gaps and is_sharpened) else {}
        explained = {tensor: found.of_an_origin for tensor, found in limits.items()}
        if not differs and gaps and calls.kind[t] in _SUMS and t in self._rewritten:
            self._regions.predict(pair.bench.reads(target.partner[t]), target.reads(t))  # what led here is right
        if pair.observe is not None:
            for link, gap in gaps:
                pair.observe(t, link, gap, explained.get(link.bench, 0.0))
        if calls.phase[t] == Phase.COMMUNICATION:
            note_exchange(pair, self._regions, t, gaps, differences)
        elif wrong := [found for found in gaps if differs and self._is_wrong(t, *found, limits[found[0].bench])]:
            link, gap = max(wrong, key=lambda found: (not found[1].mismatch, found[1].relative))
            if self._blame_or_hold(t, link, gap, explained[link.bench], open_links, differences):
                gaps = [found for found in gaps if found not in wrong]
        elif differs and self._may_fit(t) and self._blame_linear_call(t, gaps):
            pass
        elif differences or (differs and calls.phase[t] == Phase.FORWARD):
            self._check_silent_differences(t, gaps, differences, undoes=bool(open_links))
        for link, gap in gaps:
            if limits and calls.phase[t] != Phase.COMMUNICATION and not self._is_plain_view(t, link, gap):
                pair.note_judged(t, link, gap, limits[link.bench])
            pair.accept(link, gap, limits[link.bench].of_a_match if limits else 0.0)

    def _may_fit(self, t: int) -> bool:
        """In a follower, a second fault is looked for even in what the first has reached."""
        return t not in self._rewritten and (self._pair.tally.is_followed or not self._pair.disturbed)

    def _blame_linear_call(self, t: int, gaps: Gaps) -> bool:
        pair = self._pair
        for link, gap in gaps:
            found = None if self._is_plain_view(t, link, gap) else _own_error(pair, t, link, gap)
            if found is not None and (origin := self._cause(t, link, gap, [])) is not None:
                pair.report(pair.with_evidence(origin, link, *found))
                return True
        return False

    def remark_on_undone_differences(self) -> None:
        for t, difference in () if self._pair.disturbed else self._held_constants:
            message = (
                f"`{self._pair.target.calls.op[t]}` has different arguments, with no effect on the model: {difference}"
            )
            self._pair.remark(Cause.ARGUMENT.value, t, message, "Check that both forms mean the same.")

    def note_escape(self, t: int) -> None:
        """A number that Python takes from a tensor may come back as an argument, with its error."""
        if self._is_escape(t):
            target, tally = self._pair.target, self._pair.tally
            floats = [tensor for tensor in target.calls.inputs[t] if is_float(target.tensors.dtype[tensor])]
            target.predict(floats)
            tally.escaped = max(tally.escaped, min(target.relative_error(floats), th.MOST_ESCAPED))
            for call in target.region(target.calls.inputs[t]) if self._regions.held else ():
                if (origin := self._regions.held.get(call)) is not None and not origin.is_fault:
                    self._pair.escaped_chance = self._pair.escaped_chance or origin

    def _is_escape(self, t: int) -> bool:
        calls = self._pair.target.calls
        return calls.kind[t] == Kind.API and canonical(calls.op[t]) in _ESCAPES and not calls.outputs[t]

    def _take_inputs(self, t: int) -> tuple[list[Link], list[Difference]]:
        pair, b = self._pair, self._pair.target.partner[t]
        ours, theirs = pair.bench.calls, pair.target.calls
        kind = theirs.kind[t]
        if kind in _SUMS:  # parts arrive in no fixed order
            self._regions.settle_parts(t)
            return [], []
        links = pair.inputs(t)
        # With no loss, what the script takes out of the model is the result.
        is_result = not self._trains and self._is_escape(t)
        final = is_result or kind in (Kind.LOSS, Kind.SAVED, Kind.COLLECTIVE)
        open_links = [link for link in links if not self._regions.settle(link, t, final=final, faults_only=is_result)]
        if links and theirs.phase[t] == Phase.FORWARD and family(theirs.op[t]).is_softmax:
            open_links += self._differing_scores(links[0], t)
        if kind == Kind.SAVED:
            pair.show(t, links)
        differences = [] if theirs.phase[t] == Phase.BACKWARD else arguments.differences(ours.args[b], theirs.args[t])
        if len(links) < max(len(ours.inputs[b]), len(theirs.inputs[t])):
            differences = arguments.with_tensors(differences, ours.input_names[b], theirs.input_names[t])
        return open_links, arguments.across_frameworks(differences) if pair.crosses_frameworks else differences

    def _differing_scores(self, logits: Link, t: int) -> list[Link]:
        """A large fill value hides any difference in the masked logits' fingerprints."""
        pair = self._pair
        ours, theirs = before_masking(pair.bench.step, logits.bench), before_masking(pair.target.step, logits.target)
        if ours is None or theirs is None or ours.factor != theirs.factor:
            return []
        scores = Link(logits.name, ours.tensor, theirs.tensor)
        return [] if self._regions.settle(scores, t, final=False) else [scores]

    def _sums_unmeasured_parts(self, t: int) -> bool:
        bench, target = self._pair.bench, self._pair.target
        return target.calls.kind[t] in _SUMS and not all(
            side.is_measured(tensor)
            for side, call in ((bench, target.partner[t]), (target, t))
            for tensor in side.calls.inputs[call]
        )

    def _explain(self, t: int, differences: list[Difference], gaps: Gaps) -> dict[int, Limits]:
        """By the benchmark's output tensor."""
        pair, bench, target = self._pair, self._pair.bench, self._pair.target
        b, is_backward = target.partner[t], target.calls.forward[t] >= 0
        ours, theirs = bench.calls.outputs[b], target.calls.outputs[t]
        if target.calls.forward[t] in target.blamed:
            return dict.fromkeys(ours, Limits(math.inf, math.inf))
        # A gradient is computed in the dtype in which it arrives.
        arrived: tuple[Sequence[int], ...] = (
            (bench.calls.inputs[b], target.calls.inputs[t]) if is_backward else ((), ())
        )
        if not is_backward and family(target.calls.op[t]).rounds_as_its_input:
            sides = (bench, b), (target, t)
            arrived = tuple(side.calls.inputs[call][:1] if side.step.device != "cpu" else () for side, call in sides)
        rounding = pair.precision.allowed(bench.dtypes([*ours, *arrived[0]]), target.dtypes([*theirs, *arrived[1]]))
        if pair.disturbed:  # a lower dtype that has been reported travels on
            rounding = max(rounding, FLOAT32, *map(unit, target.dtypes(target.reads(t))))
        if t in self._rewritten or not all(map(bench.is_measured, bench.reads(b))):
            self._regions.predict(bench.reads(b), target.reads(t))
        # The rules are of first order. They hold no longer for an input that is another value altogether.
        is_far = any(bench.error(tensor) > th.GROSS * bench.tensors.norm[tensor] for tensor in bench.reads(b))
        if is_far and pair.disturbed:
            return dict.fromkeys(ours, Limits(math.inf, math.inf))
        errors = bench.explain(b, rounding, self._crossings(t, gaps) if is_backward else Crossings.UNKNOWN)
        allowances = dict(zip(ours, errors, strict=False))
        if is_far or t in self._rewritten:
            others = dict(zip(theirs, target.explain(t, rounding), strict=False))
            for link in pair.outputs(t):
                both = allowances[link.bench], others[link.target]
                allowances[link.bench] = Allowance(*map(max, *both))
        if is_backward:
            forward = bench.calls.args[bench.calls.forward[b]], target.calls.args[target.calls.forward[t]]
            differences = arguments.differences(*forward)
        inherited = sum(difference.gap for difference in differences if self._is_inherited(difference))
        widened = {n: Allowance(likely + inherited * bench.tensors.norm[n], s) for n, (likely, s) in allowances.items()}
        is_held = t in self._undoing or (
            target.calls.kind[t] in _SUMS and any(target.tensors.call[n] in self._regions.held for n in target.reads(t))
        )
        return {link.bench: pair.limits(link, widened[link.bench], is_held=is_held) for link, _ in gaps}

    def _crossings(self, t: int, gaps: Gaps) -> Crossings:
        bench, target = self._pair.bench, self._pair.target
        signs = [
            [side.tensors.digest[tensor] for tensor in side.calls.outputs[side.calls.forward[call]][-1:]]
            for side, call in ((bench, target.partner[t]), (target, t))
        ]
        if all(signs[0]) and all(signs[1]):
            return Crossings.NONE if signs[0] == signs[1] else Crossings.SOME
        return Crossings.MANY_OR_NONE if all(gap.is_noise for _, gap in gaps) else Crossings.UNKNOWN

    def _is_inherited(self, difference: Difference) -> bool:
        return difference.gap <= th.ESCAPE_GAIN * self._pair.tally.escaped

    def _is_wrong(self, t: int, link: Link, gap: Distance, limits: Limits) -> bool:
        pair, calls = self._pair, self._pair.target.calls
        # A kernel's backward pass has slack for a kink that it may hide, but a kink gives no constant factor.
        is_for_kinks = calls.phase[t] == Phase.BACKWARD and is_kernel(calls.kind[t], calls.op[t])
        of_a_factor = limits.of_a_match if is_for_kinks and calls.kind[t] != Kind.OPAQUE else limits.of_an_origin
        is_large = pair.exceeds(gap, limits.of_an_origin) or pair.is_scaled(link, gap, of_a_factor)
        return is_large and not self._is_plain_view(t, link, gap)

    def _is_plain_view(self, t: int, link: Link, gap: Distance) -> bool:
        tensors = self._pair.bench.tensors, self._pair.target.tensors
        runs_no_kernel = tensors[0].role[link.bench] is tensors[1].role[link.target] is Role.VIEW
        return runs_no_kernel and t not in self._rewritten and not gap.is_gross

    def _blame_or_hold(
        self,
        t: int,
        link: Link,
        gap: Distance,
        explained: float,
        open_links: list[Link],
        differences: list[Difference],
    ) -> bool:
        """True if the difference is held open, to be judged where it leaves its module."""
        pair, target = self._pair, self._pair.target
        if open_links:
            origin = self._regions.suspect([f.bench for f in open_links], [f.target for f in open_links], t)
        else:
            origin = self._cause(t, link, gap, differences)
        if origin is not None:
            if open_links and origin.tensors is None:
                origin.details += [str(difference) for difference in differences if not difference.is_guess]
            pair.with_evidence(origin, link, gap, explained)
        is_chance = origin is not None and not origin.is_fault and not open_links
        is_constant = not target.calls.inputs[t]  # which may be only a number to log
        may_be_undone = (gap.is_gross and (t in self._rewritten or is_constant)) or (is_constant and bool(differences))
        # An edited line may only have moved a constant. It shows later if it has not, being so far above noise.
        is_edited = pair.bench.calls.source[target.partner[t]] != target.calls.source[t]
        follows_rewrite = target.calls.forward[t] in self._undoing
        may_be_undone |= (
            follows_rewrite
            or bool(open_links)
            or (is_edited and bool(differences) and gap.absolute > th.FAR_ABOVE_NOISE * explained)
        )
        lasts = target.calls.kind[t] == Kind.GRADIENT or bool(target.tensors.name[link.target])
        if (is_chance or may_be_undone) and not lasts:
            self._regions.held[t] = origin
            if open_links and is_edited and gap.is_gross and family(target.calls.op[t]).rearranges:
                self._regions.coincidences.add(t)
            if formulas := [difference for difference in differences if difference.changes_formula]:
                self._held_constants.append((t, formulas[0]))
            return True
        if origin is not None:
            pair.report(origin)
        return False

    def _cause(self, t: int, link: Link, gap: Distance, differences: list[Difference]) -> Origin | None:
        bench, target = self._pair.bench, self._pair.target
        calls, b = target.calls, target.partner[t]
        stated = sorted((d for d in differences if not d.is_guess), key=lambda d: not d.changes_formula)
        states = bench.calls.random_state[b], calls.random_state[t]
        if stated and (stated[0].changes_formula or not all(states)):
            return self._other_arguments(t, stated)
        if all(states) and (gap.mismatch in ("integer", "shape") or th.REDRAWN < gap.relative < math.inf):
            seeds = "were in different states" if states[0] != states[1] else "draw differently from the same state"
            return Origin.at(Cause.RANDOM, target, t, f"the generators {seeds}")
        if gap.mismatch in ("integer", "shape") and self._may_be_tie(t, link, gap):
            return Origin.at(Cause.TIE, target, t)
        if calls.phase[t] == Phase.FORWARD and (rows := zeroed_rows(bench.step, b, target.step, t)):
            return Origin.at(Cause.MASKED_ROW, target, t, f"{rows} of the rows are fully masked")
        if (kernel := kernel_behind(self._pair, t)) is not None:
            return None if kernel in target.blamed else Origin.at(Cause.RESULT, target, kernel)
        if calls.kind[t] in _SUMS and t in self._rewritten:
            return self._regions.suspect(bench.calls.inputs[b], calls.inputs[t], t)
        if calls.phase[t] == Phase.BACKWARD:
            return dataclasses.replace(Origin.at(Cause.RESULT, target, t), tensor=link.name)
        lower = unit(target.tensors.dtype[link.target]) > unit(bench.tensors.dtype[link.bench])
        cause = Cause.DTYPE if lower and not self._pair.precision.run_wide else Cause.RESULT
        return Origin.at(cause, target, t, *spoilt_rows(bench.step, b, target.step, t))

    def _other_arguments(self, t: int, differences: list[Difference]) -> Origin:
        is_mode = self._pair.tally.modes_differ and all(difference.name in _SET_BY_MODE for difference in differences)
        origin = Origin.at(Cause.MODE if is_mode else Cause.ARGUMENT, self._pair.target, t, *map(str, differences))
        origin.is_constant = differences[0].changes_formula and self._pair.target.calls.parent[t] >= 0
        origin.is_constant &= not self._pair.tally.escaped
        return origin

    def _may_be_tie(self, t: int, link: Link, gap: Distance) -> bool:
        """An error of r in a call's input flips about that share of its discrete results."""
        target = self._pair.target
        if may_reorder_ties(target.calls.op[t]) or target.calls.kind[t] != Kind.API:
            return True
        moved = target.relative_error(target.calls.inputs[t])
        share = 0.0 if gap.mismatch == "shape" else gap.relative**2 - th.FREE_TIES / target.tensors.size[link.target]
        return moved > 0 and share < th.TIES_PER_ERROR * moved

    def _check_silent_differences(self, t: int, gaps: Gaps, differences: list[Difference], *, undoes: bool) -> None:
        """Another constant or a lower dtype is a fault even where its error hides in the noise.

        Unless the call `undoes` a difference in its inputs: then its constant is the other half of a rewrite.
        """
        pair, target = self._pair, self._pair.target
        stated = [d for d in differences if not (d.is_guess or self._is_inherited(d))]
        formulas = [difference for difference in stated if difference.changes_formula]
        origin = self._lower_dtype(t, *gaps[0]) if gaps else None
        if formulas and self._feeds_training(t) and not undoes:
            origin = self._other_arguments(t, formulas)
        elif pair.crosses_frameworks:
            pass  # each spells its arguments in its own way
        elif stated and not pair.disturbed and any(target.tensors.role[link.target] is Role.RESULT for link, _ in gaps):
            message = f"`{target.calls.op[t]}` has different arguments, but the same result: {stated[0]}"
            pair.remark(Cause.ARGUMENT.value, t, message, "Check that both forms mean the same.")
        if origin is not None:
            pair.report(pair.with_evidence(origin, *gaps[0], 0.0) if gaps else origin)

    def _lower_dtype(self, t: int, link: Link, gap: Distance) -> Origin | None:
        pair, bench, target = self._pair, self._pair.bench, self._pair.target
        dtypes = bench.tensors.dtype[link.bench], target.tensors.dtype[link.target]
        if dtypes[0] == dtypes[1] or pair.precision.run_wide or target.calls.phase[t] != Phase.FORWARD:
            return None
        if bench.dtypes(bench.calls.inputs[target.partner[t]]) != target.dtypes(target.calls.inputs[t]):
            return None  # it began earlier
        # Every device's autocast narrows a product of two matrices, so no policy explains a difference there.
        is_of_matrices = sum(len(target.tensors.shape[tensor]) > 1 for tensor in target.calls.inputs[t]) > 1
        is_everywhere = is_of_matrices and _NARROWED_EVERYWHERE.fullmatch(canonical(target.calls.op[t]))
        is_policy = pair.precision.other_policy and (pair.crosses_frameworks or not is_everywhere)
        if unit(dtypes[1]) > unit(dtypes[0]) and self._feeds_training(t) and not is_policy:
            return Origin.at(Cause.DTYPE, target, t) if gap.absolute else None
        message = f"`{target.calls.op[t]}` returns a different dtype: {Difference('its result', *dtypes)}"
        pair.remark("dtype-differs", t, message, "Check that this is intended.")
        return None

    def _feeds_training(self, t: int) -> bool:
        """False for what the script computes only to log it."""
        target = self._pair.target
        if target.calls.parent[t] >= 0 or target.calls.phase[t] != Phase.FORWARD or not self._trains:
            return True
        return any(target.tensors.requires_grad[tensor] for tensor in target.calls.outputs[t])


def _own_error(pair: StepPair, t: int, result: Link, gap: Distance) -> tuple[Distance, float] | None:
    """The part of the difference that did not come in, and what rounding explains. None unless it is too large.

    A cast or a sum passes its inputs' differences on exactly, and sketches are linear. What is left is its own error.
    """
    ours, theirs, calls = pair.bench.tensors, pair.target.tensors, pair.target.calls
    name, source = canonical(calls.op[t]), calls.forward[t] if calls.forward[t] >= 0 else t
    is_linear = name in _ADDITIONS or (name in _MULTIPLES and len(calls.inputs[source]) == 1)
    if not is_linear or calls.kind[t] != Kind.API or gap.mismatch or ours.size[result.bench] < th.LINEAR_FIT_SIZE:
        return None
    inputs, shape = pair.inputs(t), ours.shape[result.bench]
    tensors = [(side, n) for link in (result, *inputs) for side, n in ((ours, link.bench), (theirs, link.target))]
    if not 0 < len(inputs) == len(calls.inputs[t]) or any(
        side.shape[n] != shape
        or side.dtype[n] not in _DTYPES
        or side.role[n] is Role.UNREAD
        or side.nans[n] + side.infs[n] + side.extremes[n]
        for side, n in tensors
    ):
        return None
    norm = float(ours.norm[result.bench])
    terms = math.hypot(*(ours.norm[link.bench] for link in inputs)) if name in _ADDITIONS else norm
    rounding = math.hypot(max(unit(side.dtype[n]) for side, n in tensors), gap.blur / (norm or 1.0))
    explained = pair.limits(result, Allowance(rounding * max(norm, terms))).of_an_origin
    if not pair.exceeds(gap, explained):
        return None
    values = ours.sketch[[link.bench for link in (result, *inputs)]].astype(np.float64)
    # A write through a view changes only a part, and an added number is no multiple of anything.
    if (factors := _fit(values)) is None or between(values[0], factors @ values[1:], shape, norm).absolute > explained:
        return None
    differences = theirs.sketch[[link.target for link in (result, *inputs)]] - values
    # Where the factors are known, a fit would take up a part of the call's own error.
    is_plain = bool((np.abs(np.abs(factors) - 1) < th.PLAIN_TERM).all()) and name in _ADDITIONS
    if (factors := np.sign(factors) if is_plain else _fit(differences)) is None:
        return None
    rest = between(differences[0], factors @ differences[1:], shape, norm)
    return (rest, explained) if pair.exceeds(rest, explained) else None


def _fit(sketches: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """The multiples of the others whose sum is nearest to the first."""
    return np.linalg.lstsq(sketches[1:].T, sketches[0], rcond=None)[0] if np.isfinite(sketches).all() else None
