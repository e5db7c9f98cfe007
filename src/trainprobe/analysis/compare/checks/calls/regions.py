"""Judging code that the two runs do not share, by the tensors that leave it.

Errors are predicted through each run's own calls, up to the next tensor that both runs have. A large
difference there is held open until it leaves its module, since equivalent code may yet undo it: one run may
scale the queries, and the other the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.dense_experts import without_twins
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.given_tensors import Sources
from trainprobe.analysis.compare.checks.calls.step_pair import Limits, Link, StepPair
from trainprobe.analysis.compare.distance import distance_of_sums, norm_of_sum
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.terms import Allowance
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.common.module_paths import common_module
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.run.schema import Agreement, Kind, Phase, Role
from trainprobe.store.steps.step import parse_arguments

_BOOKKEEPING = (Kind.SUM, Kind.ALIAS, Kind.COMPILED)


class Regions:
    def __init__(self, pair: StepPair, sources: Sources) -> None:
        self._pair = pair
        self._sources = sources
        self.held: dict[int, Origin | None] = {}  # paired calls with an open difference, and its suspect
        self.coincidences: set[int] = set()  # those of them that only reshape, on other lines and with other values

    def settle(self, link: Link, consumer: int, *, final: bool, faults_only: bool = False) -> bool:
        """Judge two tensors as they reach a paired call. False if they differ and that is held open."""
        pair = self._pair
        if pair.is_settled(link) or (gap := pair.distance(link)) is None:
            return True
        if pair.bench.tensors.call[link.bench] < 0 and pair.target.tensors.call[link.target] < 0:
            if pair.crosses_frameworks and gap.is_gross and not final and self._are_masks(link):
                return False
            self._sources.judge(link, gap, consumer)
            return True
        if self._is_gathered_unseen(link):
            self._sources.judge(link, gap, consumer)
            return True
        is_held = pair.target.tensors.call[link.target] in self.held
        limits = pair.limits(link, self.predict([link.bench], [link.target]), is_held=is_held)
        if pair.exceeds(gap, limits.of_an_origin) or pair.is_scaled(link, gap, limits.of_an_origin):
            # Two single numbers, such as running totals, come close by chance too.
            is_loose = pair.crosses_frameworks or pair.target.tensors.size[link.target] == 1
            may_be_chance = gap.is_gross or (is_loose and gap.relative > th.COINCIDENCE)
            if not final and (may_be_chance or is_held):
                return False
            origin = self.suspect([link.bench], [link.target], consumer)
            if origin is not None and (origin.is_fault or not faults_only):
                pair.report(pair.with_evidence(origin, link, gap, limits.of_an_origin))
        elif not final and gap.is_gross and pair.exceeds(gap, limits.of_a_match):
            return False
        else:
            maker = pair.target.tensors.call[link.target]
            pair.note_judged(maker if maker >= 0 else consumer, link, gap, self._within_reason(link, limits))
        pair.accept(link, gap)
        return True

    def _is_gathered_unseen(self, link: Link) -> bool:
        """FSDP's hooks are not seen inside a compiled layer, so there the gathered weight has no history."""
        ends = (self._pair.bench, link.bench), (self._pair.target, link.target)
        for (side, weight), (other, gathered) in (ends, ends[::-1]):
            if side.tensors.role[weight] is Role.PARAMETER and side.tensors.call[weight] < 0:
                region = other.region([gathered]) if Kind.COLLECTIVE in other.kinds else []
                if any(other.calls.kind[call] == Kind.COLLECTIVE for call in region):
                    for call in region:
                        other.accounted[call] = True
                    return True
        return False

    def _within_reason(self, link: Link, limits: Limits) -> Limits:
        """Estimates compound along a region, until they would excuse anything."""
        pair, tensors = self._pair, self._pair.bench.tensors
        norm, call = tensors.norm[link.bench], tensors.call[link.bench]
        # A gradient may cancel to pure noise, and in later steps the weights have drifted.
        may_be_noise = pair.number or call < 0 or pair.bench.calls.phase[call] != Phase.FORWARD
        if limits.of_a_match <= th.GROSS * norm or (may_be_noise and limits.of_a_match < math.inf):
            return limits
        return limits._replace(of_a_match=max(th.REGION_DRIFT, th.REGION_DRIFT_UNITS * pair.precision.coarsest) * norm)

    def settle_parts(self, t: int) -> None:
        """Of a sum of gradients, the parts that came by different code. The others would dilute their error."""
        pair, bench, target = self._pair, self._pair.bench, self._pair.target
        (ours, ours_known), (theirs, theirs_known) = _parts(bench, target.partner[t]), _parts(target, t)
        gap = distance_of_sums(bench.tensors, ours, target.tensors, theirs) if ours and theirs else None
        if gap is None or sorted(map(bench.error, ours_known)) != sorted(map(target.error, theirs_known)):
            return
        if any(target.tensors.call[part] in self.held for part in theirs):
            return
        link = Link("", ours[-1], theirs[-1])
        limits = pair.limits(link, self.predict(ours, theirs))
        if any(side.tensors.call[n] < 0 for side, parts in ((bench, ours), (target, theirs)) for n in parts):
            pass  # an earlier step left it, and it was judged there
        elif not pair.exceeds(gap, limits.of_an_origin):
            maker = max(target.tensors.call[link.target], 0)
            pair.note_judged(maker, link, gap, limits, norm=norm_of_sum(bench.tensors, ours))
        elif not gap.is_gross and (origin := self.suspect(ours, theirs, t)) is not None:
            pair.report(pair.with_evidence(origin, link, gap, limits.of_an_origin))
        else:
            return  # it is judged with the sum, and may be held open
        for side, parts in ((bench, ours), (target, theirs)):
            side.assume(parts, Allowance(gap.absolute * gap.doubt))

    def _are_masks(self, link: Link) -> bool:
        """A port may keep its mask in another form: as booleans, or with another value for "never"."""
        sides = (self._pair.bench.tensors, link.bench), (self._pair.target.tensors, link.target)
        return all(tensors.name[n] and not tensors.requires_grad[n] for tensors, n in sides) and any(
            tensors.dtype[n] == "bool" or tensors.infs[n] or tensors.extremes[n] or tensors.absmax[n] >= th.SURE_MASK
            for tensors, n in sides
        )

    def predict(self, ours: Sequence[int], theirs: Sequence[int]) -> Allowance:
        """The error to expect in the sum of these tensors, which the two runs reach by different code."""
        bench, target, precision = self._pair.bench, self._pair.target, self._pair.precision
        region = bench.predict(ours)
        made = [tensor for call in region for tensor in bench.calls.outputs[call]]
        coarsest = max(map(unit, bench.dtypes([*ours, *made])), default=FLOAT32)
        is_hidden = any(bench.calls.kind[call] in (Kind.OPAQUE, Kind.FUNCTION) for call in region)
        if precision.run_wide or precision.other_policy or is_hidden:
            coarsest = max(coarsest, precision.working)
        estimates, guessed = [], []
        for side, tensors, calls in ((bench, ours, region), (target, theirs, target.predict(theirs, coarsest))):
            for call in calls:
                side.accounted[call] = True
            each = [side.allowance(tensor) for tensor in tensors]
            slack = max((allowance.slack for allowance in each), default=1.0)
            estimates.append(Allowance(math.hypot(*(allowance.likely for allowance in each)), slack))
            guessed.append(not side.guessed.isdisjoint(tensors))
        if any(_compiled_results(side, side.region(tensors)) for side, tensors in ((bench, ours), (target, theirs))):
            # Their errors were measured, so the other run's estimate does not limit them.
            return Allowance(sum(own.likely for own in estimates), max(own.slack for own in estimates))
        if guessed[0] != guessed[1]:
            plain, fused = estimates[guessed[0]], estimates[guessed[1]]
            # One kernel's estimate has not run away, and that kernel may be the less exact of the two.
            is_one_call = len(target.region(theirs) if guessed[0] else bench.region(ours)) == 1
            allowance = (
                plain._replace(slack=max(th.REGION_SLACK, plain.slack)) if is_one_call else _by_plain_form(plain, fused)
            )
            for side, tensors in ((bench, ours), (target, theirs)):
                side.assume([tensor for tensor in tensors if not side.is_measured(tensor)], allowance)
            return allowance
        rounding = coarsest * math.hypot(*(bench.tensors.norm[n] for n in ours))
        return _by_both_forms(min(estimates), max(estimates), rounding)

    def suspect(self, ours: Sequence[int], theirs: Sequence[int], consumer: int) -> Origin | None:
        """What made these tensors differ. None if it is a fault that has been reported."""
        bench, target = self._pair.bench, self._pair.target
        regions = bench.region(ours), target.region(theirs)
        for side, region in zip((bench, target), regions, strict=True):
            if any(call in side.blamed or side.calls.forward[call] in side.blamed for call in region):
                return None
        # A call that does nothing in the target, such as dropout in eval mode, shows only in the benchmark.
        for call in sorted({*regions[1], *(bench.partner[b] for b in regions[0])} - {-1}):
            for candidate in (call, target.calls.forward[call]):
                if candidate in self.held and candidate not in self.coincidences:
                    return self.held[candidate]
        origin = blame(bench, regions[0], target, regions[1])
        sums = [call for call in regions[1] if target.calls.kind[call] == Kind.SUM and target.partner[call] < 0]
        if origin is None and sums and len(target.calls.inputs[sums[0]]) == 1:
            origin = Origin.at(Cause.CODE, target, sums[0], "a hook on its result changes the gradient")
        unjudged = [target.tensors.call[n] for n in theirs if target.tensors.role[n] is Role.UNREAD]
        if origin is None and max(unjudged, default=-1) >= 0:  # it added its result to a total
            origin = Origin.at(Cause.RESULT, target, max(unjudged))
        if origin is None:
            origin = Origin.at(Cause.ARGUMENT, target, consumer)
            origin.details.append("its input is a different tensor from the benchmark's")
        return origin


def _parts(side: Side, call: int) -> tuple[list[int], list[int]]:
    """Those that have not been compared, and those that have."""
    named = zip(side.calls.input_names[call], side.calls.inputs[call], strict=False)
    parts = [tensor for name, tensor in named if name != "parameter"]
    return [n for n in parts if not side.is_measured(n)], [n for n in parts if side.is_measured(n)]


def _by_both_forms(smaller: Allowance, larger: Allowance, rounding: float) -> Allowance:
    """Both estimate the same inherited error. The longer code adds more rounding, and more doubt."""
    likely = min(larger.likely, th.FORMS_APART * math.hypot(smaller.likely, rounding))
    if not 0 < likely < math.inf:
        return larger
    return Allowance(likely, max(th.REGION_SLACK, min(smaller.slack, larger.slack), larger.likely / likely))


def _by_plain_form(plain: Allowance, fused: Allowance) -> Allowance:
    """A fused kernel is judged by the other run's plain code, unless that is so long that its estimate has run away."""
    likely = min(plain.likely, th.FORMS_APART * fused.likely)
    if not 0 < likely < math.inf:
        return Allowance(likely)
    return Allowance(likely, max(th.REGION_SLACK, min(plain.widest, th.FORMS_APART * fused.widest) / likely))


def blame(bench: Side, ours: list[int], target: Side, theirs: list[int]) -> Origin | None:
    """Name one call of a region. `ours` and `theirs` are its calls in each run. None if neither has any of its own."""
    drawn = [call for call in theirs if target.calls.random_state[call]]
    if drawn and any(bench.calls.random_state[call] for call in ours):
        return Origin.at(Cause.RANDOM, target, drawn[0], "the two runs draw them in different calls")
    for side, region in ((target, theirs), (bench, ours)):
        for call in _compiled_results(side, region):
            if parse_arguments(side.calls.args[call]).get("status") == Agreement.CHOICE:
                return Origin.at(Cause.TIE, side, call)
    ours, theirs = _computing(bench, ours), _computing(target, theirs)
    if cut := cut_gradient(bench, ours, target) or cut_gradient(target, theirs, bench):
        return cut
    ours, theirs = without_twins(bench.step, ours, target.step, theirs)
    coarsest = max((_unit(bench, call) for call in ours), default=0.0)
    narrowing = [call for call in theirs if _narrows(target, call) and _unit(target, call) > coarsest]
    if narrowing:
        dtype = target.tensors.dtype[target.calls.outputs[narrowing[0]][0]]
        origin = Origin.at(Cause.DTYPE if is_float(dtype) else Cause.CODE, target, narrowing[0])
        origin.details.append(f"its result is {dtype}")
    elif theirs and (_substantial(target, theirs) or not _substantial(bench, ours)):
        origin = Origin.at(Cause.CODE, target, _foremost(target, theirs))
    elif ours:
        origin = Origin.at(Cause.MISSING, bench, _foremost(bench, ours))
    else:
        return None
    if origin.cause in (Cause.CODE, Cause.MISSING):
        # The first call may lie in a module that only begins the code, such as a fused projection.
        calls = [(side, call) for side, region in ((bench, ours), (target, theirs)) for call in region]
        # A mask that only plain attention needs is made outside its module.
        trained = [(side, call) for side, call in calls if _is_trained(side, call)]
        has_kernel = target.calls.kind[origin.call] == Kind.FUNCTION if origin.cause is Cause.CODE else False
        is_one_runs_own = len({side.name for side, call in calls if not _is_trained(side, call)}) == 1
        is_aside = trained and (has_kernel or (is_one_runs_own and len({side.name for side, _ in trained}) == 2))
        paths = [side.calls.module[call] for side, call in (trained if is_aside else calls)]
        origin.module = common_module(paths) or origin.module
    if len(ours) + len(theirs) > 1:
        origin.details.append(
            f"the target calls {_listing(target, theirs)}; the benchmark calls {_listing(bench, ours)}"
        )
    return origin


def _is_trained(side: Side, call: int) -> bool:
    return any(side.tensors.requires_grad[tensor] for tensor in side.calls.outputs[call])


def cut_gradient(flowing: Side, region: list[int], stopped: Side) -> Origin | None:
    """A call that both runs make, but only one differentiates."""
    for call in region:
        forward = flowing.calls.forward[call]
        if forward < 0 or flowing.partner[call] >= 0 or flowing.calls.kind[call] == Kind.SUM:
            continue
        twin = flowing.partner[forward]
        if twin < 0 or family(flowing.calls.op[forward]).rearranges:
            continue
        origin = Origin.at(Cause.GRADIENT, flowing, call)
        # The gradient stops somewhere after that call, within the views of its result.
        results = set(stopped.calls.outputs[twin])
        for later in range(twin + 1, stopped.calls.count):
            if stopped.calls.phase[later] == Phase.FORWARD and not results.isdisjoint(stopped.calls.inputs[later]):
                if canonical(stopped.calls.op[later]) in ("detach", "data") and stopped.partner[later] < 0:
                    origin = Origin.at(Cause.GRADIENT, stopped, later, phase=Phase.BACKWARD)
                    break
                if family(stopped.calls.op[later]).rearranges:
                    results.update(stopped.calls.outputs[later])
        return origin
    return None


def _compiled_results(side: Side, region: list[int]) -> list[int]:
    return [call for call in region if side.calls.kind[call] == Kind.COMPILED]


def _computing(side: Side, region: list[int]) -> list[int]:
    """Without bookkeeping, and without forward calls that a backward region only reads from."""
    calls = side.calls
    own = [call for call in region if calls.kind[call] not in _BOOKKEEPING and side.partner[call] < 0]
    return [call for call in own if calls.phase[call] == Phase.BACKWARD] or own


def _unit(side: Side, call: int) -> float:
    """Integers and booleans hold less of a float than any float type does."""
    dtypes = side.dtypes(side.calls.outputs[call][:1])
    return max((unit(dtype) if is_float(dtype) else _to_integer(side, call) for dtype in dtypes), default=0.0)


def _to_integer(side: Side, call: int) -> float:
    return float(any(map(is_float, side.dtypes(side.calls.inputs[call]))))


def _narrows(side: Side, call: int) -> bool:
    inputs = [dtype for dtype in side.dtypes(side.calls.inputs[call]) if is_float(dtype)]
    return bool(inputs) and _unit(side, call) > max(map(unit, inputs))


def _substantial(side: Side, region: list[int]) -> list[int]:
    """Calls that do more than change a tensor's shape or dtype."""
    calls = side.calls
    return [
        call
        for call in region
        if canonical(calls.op[call]) not in ("to", "contiguous", "clone")
        and not all(side.tensors.role[tensor] is Role.VIEW for tensor in calls.outputs[call])
    ]


def _foremost(side: Side, region: list[int]) -> int:
    """The first call that computes with the model's values, rather than on masks, indices or shapes."""
    substantial = _substantial(side, region) or region
    differentiable = [call for call in substantial if _is_trained(side, call)]
    kinds = ((call, family(side.calls.op[call])) for call in differentiable)
    computing = [call for call, kind in kinds if not (kind.rearranges or kind.picks)]
    return (computing or differentiable or substantial)[0]


def _listing(side: Side, region: list[int]) -> str:
    names = [side.calls.op[call].rpartition(".")[2] for call in region]
    more = f" and {len(names) - th.LISTED_CALLS} more" if len(names) > th.LISTED_CALLS else ""
    return ", ".join(names[: th.LISTED_CALLS]) + more if names else "nothing"
