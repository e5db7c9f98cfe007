"""Following the errors through one step, to the calls that make more than they inherit.

A pair of calls with the same arguments and the same inputs is judged by itself. Where the code differs, the
errors are predicted through each run's own calls, and judged at the next tensor that both runs have. A
large difference there is held open until it leaves its module, since equivalent code may yet undo it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

from trainprobe.accuracy import arguments
from trainprobe.accuracy.blame import blame, cut_gradient
from trainprobe.accuracy.distance import GROSS, Distance, distance, is_float
from trainprobe.accuracy.operators import canonical, may_reorder_ties
from trainprobe.accuracy.origins import Cause, Origin
from trainprobe.accuracy.pairing import Pairing
from trainprobe.accuracy.precision import FLOAT32, Precision, unit
from trainprobe.accuracy.side import Side
from trainprobe.accuracy.tally import Exchange, Loss, Tally
from trainprobe.accuracy.weights import judge_update
from trainprobe.findings import Finding
from trainprobe.store.schema import Kind, Phase, Role
from trainprobe.store.step import Step, parse_arguments

MARGIN = 2.2  # an origin's error is at least this many times what is explained
_LATER_MARGIN = 8.0  # on top, once a fault is about: its error is not noise, and travels differently
_REDRAWN = 0.02  # past this, a random call has drawn other numbers rather than computed badly
_ESCAPES = ("item", "tolist", "numpy", "array", "float", "int")

Link = tuple[str, int, int]  # a name, and the tensors that have it in the benchmark and the target
Observer = Callable[[int, int, Link, Distance, float], None]


def matched(names: Sequence[str], ours: Sequence[int], other_names: Sequence[str], theirs: Sequence[int]) -> list[Link]:
    """Tensors pair up by name, where both calls have that name equally often."""
    if names == other_names and len(ours) == len(theirs):
        return list(zip(names or [""] * len(ours), ours, theirs, strict=False))
    groups: dict[str, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for which, (labels, tensors) in enumerate(((names, ours), (other_names, theirs))):
        for label, tensor in zip(labels or [""] * len(tensors), tensors, strict=False):
            groups[label][which].append(tensor)
    links = [(n, *pair) for n, (a, b) in groups.items() if len(a) == len(b) for pair in zip(a, b, strict=True)]
    if len(links) < len(ours) == len(theirs) and not set(names) & set(other_names):
        return list(zip(other_names or [""] * len(ours), ours, theirs, strict=False))
    return links


class StepJudge:
    def __init__(self, number: int, bench: Step, target: Step, tally: Tally, observe: Observer | None) -> None:
        pairing = Pairing(bench, target)
        self.precision = Precision(bench, target)
        self.bench = Side(bench, self.precision, pairing.of_bench)
        self.target = Side(target, self.precision, pairing.of_target)
        self.origin_calls: set[int] = set()
        self._number = number
        self._tally = tally
        self._observe = observe
        self._position = 0
        self._settled: set[int] = set()
        self._rewritten: set[int] = set()  # target calls whose arguments or inputs are not the benchmark's
        self._held: dict[int, Origin | None] = {}  # those whose result differs too, and the suspected cause
        self._blamed: set[tuple[bool, int]] = set()
        self._gradients_are_void = bool(bench.marker.get("update_skipped")) or (
            bool(target.marker.get("update_skipped")) and not bench.marker.get("loss_scale")
        )
        self._trains = Kind.LOSS in target.calls.kind
        self._disturbed = bool(tally.origins)
        self._is_first_fault_step = False
        self._weights = [
            {n: t for t, n in reversed(list(enumerate(step.tensors.name))) if n and step.tensors.call[t] < 0}
            for step in (bench, target)
        ]
        self.bench.measure_source = lambda tensor: self._settle_by_name(self.bench, tensor)
        self.target.measure_source = lambda tensor: self._settle_by_name(self.target, tensor)

    def run(self) -> None:
        calls = self.target.calls
        ends = list(range(calls.count))
        for call in reversed(range(calls.count)):
            if (parent := calls.parent[call]) >= 0:
                ends[parent] = max(ends[parent], ends[call])
        modules: list[int] = []
        for t in range(calls.count):
            self._position = t
            b, kind = self.target.partner[t], calls.kind[t]
            if calls.phase[t] == Phase.RECOMPUTE:
                self._check_recomputation(t)
            elif b < 0:
                self._note_escape(t)
            elif kind == Kind.MODULE and calls.phase[t] == Phase.FORWARD:
                self._enter_module(b, t)
                modules.append(t)
            elif kind == Kind.MODULE:
                self._show(b, t, self._outputs(b, t))
            elif kind == Kind.UPDATE:
                self._judge_update(b, t)
            else:
                self._judge_call(b, t)
            while modules and ends[modules[-1]] <= t:
                self._leave_module(modules.pop())
        self._check_unpaired_gradients()
        for side in (self.bench, self.target):
            for tensor, name in enumerate(side.tensors.name):
                if name and side.tensors.role[tensor] is Role.RESULT:
                    self._tally.weights.written(name)

    # Measuring

    def _inputs(self, b: int, t: int) -> list[Link]:
        ours, theirs = self.bench.calls, self.target.calls
        return matched(ours.input_names[b], ours.inputs[b], theirs.input_names[t], theirs.inputs[t])

    def _outputs(self, b: int, t: int) -> list[Link]:
        ours, theirs = self.bench.calls, self.target.calls
        return matched(ours.output_names[b], ours.outputs[b], theirs.output_names[t], theirs.outputs[t])

    def _distance(self, link: Link) -> Distance | None:
        return distance(self.bench.tensors, link[1], self.target.tensors, link[2])

    def _is_settled(self, link: Link) -> bool:
        return link[1] << 32 | link[2] in self._settled

    def _accept(self, link: Link, gap: Distance) -> None:
        """From here on, this error is inherited."""
        self._settled.add(link[1] << 32 | link[2])
        self._tally.counts.tensors += 1
        error = math.inf if gap.mismatch else gap.absolute * gap.doubt
        self.bench.set_error(link[1], error)
        self.target.set_error(link[2], error)

    def _exceeds(self, gap: Distance, explained: float) -> bool:
        if gap.mismatch:
            return explained < math.inf
        margin = MARGIN * (_LATER_MARGIN if self._disturbed else 1)
        return gap.relative > self._tally.tolerance and gap.absolute / gap.doubt > margin * explained

    def _show(self, b: int, t: int, links: list[Link]) -> None:
        for link in links if self._observe else ():
            if self._observe and (gap := self._distance(link)) is not None:
                self._observe(b, t, link, gap, math.nan)

    # Reporting

    def _report(self, origin: Origin, link: Link | None = None, gap: Distance | None = None, explained: float = 0.0) -> None:
        if origin.phase != Phase.FORWARD and origin.cause is not Cause.WEIGHT and self._gradients_are_void:
            return
        if (origin.in_benchmark, origin.call) in self._blamed and origin.cause not in (Cause.WEIGHT, Cause.INPUT):
            return
        if self._disturbed and origin.cause is Cause.TIE:
            return  # any large error breaks ties
        if self._disturbed and gap is not None and gap.mismatch == "shape" and origin.cause is not Cause.WEIGHT:
            return
        self._blamed.add((origin.in_benchmark, origin.call))
        if not origin.in_benchmark:
            self.origin_calls.add(origin.call)
        if link is not None and gap is not None:
            self._describe(origin, link, gap, explained)
        origin.step, origin.rank, origin.position = self._number, self._tally.rank, self._position
        self._is_first_fault_step |= not self._tally.origins
        self._disturbed = True
        self._tally.add_origin(origin)

    def _describe(self, origin: Origin, link: Link, gap: Distance, explained: float) -> None:
        _, b, t = link
        ours, theirs = self.bench.tensors, self.target.tensors
        origin.error, origin.tensors = gap.relative, (b, t)
        origin.expected = explained / ours.norm[b] if ours.norm[b] else 0.0
        if origin.cause not in (Cause.WEIGHT, Cause.INPUT):
            side = self.bench if origin.in_benchmark else self.target
            origin.inherited = side.relative_error(side.calls.inputs[origin.call])
        if gap.mismatch == "shape":
            origin.details.append(str(arguments.Difference("the shape", list(ours.shape[b]), list(theirs.shape[t]))))
        elif gap.mismatch in ("nan", "mask"):
            counts = [
                f"{side.nans[n]:.0f} NaN, {side.infs[n]:.0f} infinite and {side.extremes[n]:.0f} extreme values"
                for side, n in ((ours, b), (theirs, t))
            ]
            same = counts[0] == counts[1]
            origin.details.append(
                "other elements are masked" if same else f"the target has {counts[1]}, the benchmark {counts[0]}"
            )
            if origin.cause is Cause.RESULT and theirs.nans[t] + theirs.infs[t] > ours.nans[b] + ours.infs[b]:
                origin.cause = Cause.NAN
        if ours.dtype[b] != theirs.dtype[t] and origin.cause is not Cause.DTYPE:
            origin.details.append(str(arguments.Difference("the dtype", ours.dtype[b], theirs.dtype[t])))

    def _remark(self, code: str, t: int, message: str, advice: str) -> None:
        calls = self.target.calls
        place = self._tally.rank, self._number, calls.module[t], calls.op[t], calls.file[t], calls.line[t]
        self._tally.remark(Finding("warning", code, message, advice, *place))

    # Tensors that reach a call from outside the paired calls

    def _settle(self, link: Link, consumer: int, *, final: bool) -> bool:
        """Judge a pair of tensors on arrival. False if they differ grossly and that is held open."""
        _, b, t = link
        if self._is_settled(link) or (gap := self._distance(link)) is None:
            return True
        if self.bench.tensors.call[b] < 0 and self.target.tensors.call[t] < 0:
            self._judge_source(link, gap, consumer)
            return True
        explained = self._predict([b], [t])
        if gap.absolute and self._exceeds(gap, explained):
            if not final and (gap.mismatch or gap.relative > GROSS):
                return False
            if (origin := self._suspect([b], [t], consumer)) is not None:
                self._report(origin, link, gap, explained)
        self._accept(link, gap)
        return True

    def _predict(self, ours: Sequence[int], theirs: Sequence[int]) -> float:
        """The error to expect where two runs reach these tensors by different code."""
        bench, target = self.bench, self.target
        region = bench.predict(ours)
        made = [tensor for call in region for tensor in bench.calls.outputs[call]]
        coarsest = max(map(unit, bench.dtypes([*ours, *made])), default=FLOAT32)
        if self.precision.run_wide or self.precision.other_policy:
            coarsest = max(coarsest, self.precision.working)
        other_region = target.predict(theirs, coarsest)
        errors = [max(map(side.error, tensors), default=0.0) for side, tensors in ((bench, ours), (target, theirs))]
        # A bound carried through a whole model is worthless; the run that saw only borders has a better one.
        if max(len(region), len(other_region)) > 50 * max(1, min(len(region), len(other_region))) and region and other_region:
            return errors[len(other_region) < len(region)]
        return math.hypot(*errors) if errors[0] != errors[1] else errors[0]

    def _suspect(self, ours: Sequence[int], theirs: Sequence[int], consumer: int) -> Origin | None:
        """What made these tensors differ. None if it is a fault that has been reported."""
        regions = self.bench.region(ours), self.target.region(theirs)
        for in_benchmark, side, region in ((True, self.bench, regions[0]), (False, self.target, regions[1])):
            for call in region:
                if {(in_benchmark, call), (in_benchmark, side.calls.forward[call])} & self._blamed:
                    return None
        # A call that does nothing in the target, such as dropout in eval mode, shows only in the benchmark.
        for call in sorted({*regions[1], *(self.bench.partner[b] for b in regions[0])} - {-1}):
            held = call if call in self._held else self.target.calls.forward[call]
            if held in self._held:
                return self._held[held]
        origin = blame(self.bench, regions[0], self.target, regions[1])
        if origin is None:
            origin = Origin.at(Cause.ARGUMENT, self.target.step, consumer)
            origin.details.append("it is given another tensor than in the benchmark")
        return origin

    def _settle_by_name(self, side: Side, tensor: int) -> None:
        """A weight that only unpaired calls use."""
        name = side.tensors.name[tensor]
        if name in self._weights[0] and name in self._weights[1]:
            link = name, self._weights[0][name], self._weights[1][name]
            gap = self._distance(link)
            if gap is not None and gap.mismatch != "shape" and not self._is_settled(link):
                self._judge_source(link, gap, self._position)

    def _judge_source(self, link: Link, gap: Distance, consumer: int) -> None:
        label, b, t = link
        ours, theirs, tally = self.bench.tensors, self.target.tensors, self._tally
        name, norm = theirs.name[t], ours.norm[b]
        explained = 2 * self.precision.allowed([ours.dtype[b]], [theirs.dtype[t]]) * norm
        if name and ours.name[b]:
            is_new = not tally.weights.has_seen(name)
            explained += tally.weights.allowance(name, self._number, norm)
            tally.weights.observe(name, self._number, gap.absolute * gap.doubt, norm)
            if is_new and self._number and theirs.role[t] is Role.PARAMETER and len(theirs.shape[t]) > 1:
                explained = self._allowance_without_history(name, gap, norm)
        elif Role.CARRIED in (ours.role[b], theirs.role[t]) or (self._number and ours.requires_grad[b]):
            explained = math.inf
        elif is_float(ours.dtype[b]):
            # Preprocessing rounds too, and the script may have fed back what the model computed.
            explained = 2 * explained + 4 * tally.escaped * norm
        self._accept(link, gap)
        if (gap.absolute or gap.mismatch) and self._exceeds(gap, explained):
            is_weight = bool(name or ours.name[b]) or theirs.role[t] is Role.PARAMETER
            origin = Origin.at(Cause.WEIGHT if is_weight else Cause.INPUT, self.target.step, consumer)
            origin.phase = Phase.WEIGHT if is_weight else Phase.INPUT
            origin.tensor = name or ours.name[b] or label
            origin.module = name.rpartition(".")[0] if name else origin.module
            self._report(origin, link, gap, explained)

    def _allowance_without_history(self, name: str, gap: Distance, norm: float) -> float:
        """Earlier steps were not recorded, so only a wholly different weight is known to be wrong."""
        if gap.relative > (1e-3 if self.precision.working == FLOAT32 else 5e-2) and not self._tally.origins:
            message = f"{name} already differs by {gap.relative:.1e} at step {self._number}, before anything was compared"
            advice = "Record both runs from step 0, or from a checkpoint that they share."
            finding = Finding("warning", "parted-earlier", message, advice, self._tally.rank, self._number)
            self._tally.doubts.setdefault(finding.code, finding)
        return GROSS * norm

    # Modules

    def _enter_module(self, b: int, t: int) -> None:
        calls = self.target.calls
        for link in self._inputs(b, t):
            self._settle(link, t, final=False)
        ours, theirs = parse_arguments(self.bench.calls.args[b]), parse_arguments(calls.args[t])
        if ours.get("training") != theirs.get("training") and None not in (ours.get("training"), theirs.get("training")):
            mode = "train" if theirs["training"] else "eval"
            message = f"{calls.module[t] or 'the model'} is in {mode} mode in the target only"
            finding = Finding("warning", "mode-differs", message, "Call train() or eval() in both runs.")
            self._tally.remark(finding)

    def _leave_module(self, t: int) -> None:
        b, calls = self.target.partner[t], self.target.calls
        links = self._outputs(b, t)
        for link in links:
            self._settle(link, t, final=True)
        self._show(b, t, links)
        floats = [link for link in links if is_float(self.target.tensors.dtype[link[2]])]
        is_model = calls.parent[t] < 0
        if floats and (is_model or self._is_first_fault_step):
            gaps = [gap.relative for link in floats if (gap := self._distance(link)) is not None]
            error = max(gaps, default=0.0)
            if self._is_first_fault_step:
                self._tally.spread.append((calls.module[t], error))
            if is_model:
                self._is_first_fault_step = False
                self._tally.largest_output_error = max(self._tally.largest_output_error, error)
                if self.target.step.marker.get("level") == "module":  # the script's own calls are unseen
                    self._tally.escaped = max(self._tally.escaped, error)

    # Calls

    def _judge_call(self, b: int, t: int) -> None:
        bench, target = self.bench, self.target
        kind, forward = target.calls.kind[t], target.calls.forward[t]
        bench.accounted[b] = target.accounted[t] = True
        if forward in self._held:
            return  # its gradient belongs to the region as well
        open_links, differences = self._take_inputs(b, t)
        rewritten = bool(open_links or differences) or forward in self._rewritten
        if kind in (Kind.SUM, Kind.GRADIENT):
            parts = bench.calls.inputs[b], target.calls.inputs[t]
            rewritten = not (all(map(bench.is_measured, parts[0])) and all(map(target.is_measured, parts[1])))
        if rewritten:
            self._rewritten.add(t)
        links = [link for link in self._outputs(b, t) if not self._is_settled(link)]
        gaps = [(link, gap) for link in links if (gap := self._distance(link)) is not None]
        explained = self._explain(b, t, rewritten) if any(gap.absolute or gap.mismatch for _, gap in gaps) else {}
        if kind == Kind.COLLECTIVE or target.calls.phase[t] == Phase.COMMUNICATION:
            self._record_exchange(b, t, gaps, differences)
            wrong = []
        else:
            wrong = [(link, gap) for link, gap in gaps if explained and self._exceeds(gap, explained[link[1]])]
        for link, gap in gaps if self._observe else ():
            if self._observe:
                self._observe(b, t, link, gap, explained.get(link[1], 0.0))
        if wrong:
            link, gap = max(wrong, key=lambda found: (is_float(target.tensors.dtype[found[0][2]]), found[1].relative))
            origin = self._cause(b, t, link, gap, open_links, differences)
            is_gross = bool(gap.mismatch) or gap.relative > GROSS
            if origin is not None and not origin.is_fault and origin.call == t:
                is_gross = rewritten = True
            if rewritten and is_gross and kind != Kind.GRADIENT and not target.tensors.name[link[2]]:
                self._hold(t, origin, link, gap, explained[link[1]])
                gaps = [found for found in gaps if found not in wrong]
            elif origin is not None:
                self._report(origin, link, gap, explained[link[1]])
        elif differences or explained or target.calls.phase[t] == Phase.FORWARD:
            self._check_silent_differences(b, t, gaps, differences)
        for link, gap in gaps:
            self._accept(link, gap)
        self._note_escape(t)
        if kind == Kind.LOSS:
            self._note_loss(b, t)

    def _hold(self, t: int, origin: Origin | None, link: Link, gap: Distance, explained: float) -> None:
        if origin is not None and origin.tensors is None:
            self._describe(origin, link, gap, explained)
        self._held[t] = origin

    def _take_inputs(self, b: int, t: int) -> tuple[list[Link], list[arguments.Difference]]:
        ours, theirs = self.bench.calls, self.target.calls
        kind = theirs.kind[t]
        if kind in (Kind.SUM, Kind.GRADIENT):  # parts arrive in no fixed order
            return [], []
        links = self._inputs(b, t)
        final = kind in (Kind.LOSS, Kind.SAVED, Kind.COLLECTIVE) or (not self._trains and self._is_escape(t))
        open_links = [link for link in links if not self._settle(link, t, final=final)]
        if kind == Kind.SAVED:
            self._show(b, t, links)
        differences = [] if theirs.phase[t] == Phase.BACKWARD else arguments.differences(ours.args[b], theirs.args[t])
        if len(links) < max(len(ours.inputs[b]), len(theirs.inputs[t])):
            names = set(ours.input_names[b]), set(theirs.input_names[t])
            described = {difference.name for difference in differences}
            differences += [
                arguments.Difference(name, *("a tensor" if name in given else "(not given)" for given in names))
                for name in sorted(names[0] ^ names[1])
                if name not in described
            ]
        return open_links, differences

    def _explain(self, b: int, t: int, rewritten: bool) -> dict[int, float]:
        """By the benchmark's output tensor."""
        bench, target = self.bench, self.target
        ours, theirs = bench.calls.outputs[b], target.calls.outputs[t]
        sources = bench.calls.forward[b], target.calls.forward[t]
        if sources[0] >= 0 and bench.calls.kind[b] != Kind.SUM:  # a gradient is computed in its result's dtype
            dtypes = bench.dtypes([*ours, *bench.calls.inputs[b]]), target.dtypes([*theirs, *target.calls.inputs[t]])
        else:
            dtypes = bench.dtypes(ours), target.dtypes(theirs)
        rounding = self.precision.allowed(*dtypes)
        if self._disturbed:  # a lower dtype that has been reported travels on
            rounding = max(rounding, *map(unit, target.dtypes(target.reads(t))), FLOAT32)
        if rewritten or sources[0] >= 0:
            self._predict(bench.reads(b), target.reads(t))
        errors = bench.explain(b, rounding)
        if (False, sources[1]) in self._blamed:
            errors = [math.inf] * len(errors)
        explained = dict(zip(ours, errors, strict=False))
        if rewritten or sources[0] >= 0:
            others = dict(zip(theirs, target.explain(t, rounding), strict=False)) if rewritten else {}
            for _, tensor, other in self._outputs(b, t) if others else ():
                explained[tensor] = max(explained[tensor], others[other])
        # A number that Python computed from an earlier tensor brings that tensor's error along.
        for difference in arguments.differences(bench.calls.args[b], target.calls.args[t]):
            if difference.gap <= 4 * self._tally.escaped:
                explained = {n: error + difference.gap * bench.tensors.norm[n] for n, error in explained.items()}
        return explained

    def _cause(
        self, b: int, t: int, link: Link, gap: Distance, open_links: list[Link], differences: list[arguments.Difference]
    ) -> Origin | None:
        bench, target = self.bench, self.target
        calls = target.calls
        stated = [str(d) for d in sorted(differences, key=lambda d: not d.changes_formula)]
        is_opaque = calls.kind[t] == Kind.OPAQUE
        if is_opaque:  # its "inputs" are only a guess at what it read
            stated = [text for text in stated if not text.startswith("recent.")]
        if open_links:
            origin = self._suspect([found[1] for found in open_links], [found[2] for found in open_links], t)
            if origin is None or not stated or origin.tensors is not None or not is_opaque:
                if origin is not None and origin.tensors is None:
                    origin.details += stated
                return origin
        states = bench.calls.random_state[b], calls.random_state[t]
        if stated and not (all(states) and not any(d.changes_formula for d in differences)):
            origin = Origin.at(Cause.ARGUMENT, target.step, t)
            origin.details += stated
            return origin
        if all(states) and (gap.mismatch in ("integer", "shape") or _REDRAWN < gap.relative < math.inf):
            origin = Origin.at(Cause.RANDOM, target.step, t)
            origin.details.append("the generators were in different states" if states[0] != states[1] else "the generators were in the same state, but draw differently")
            return origin
        if gap.mismatch in ("integer", "shape") and self._may_be_tie(t, link, gap):
            return Origin.at(Cause.TIE, target.step, t)
        if calls.kind[t] in (Kind.SUM, Kind.GRADIENT) and t in self._rewritten:
            return self._suspect(bench.calls.inputs[b], calls.inputs[t], t)
        lower = unit(target.tensors.dtype[link[2]]) > unit(bench.tensors.dtype[link[1]]) and not self.precision.run_wide
        origin = Origin.at(Cause.DTYPE if lower else Cause.RESULT, target.step, t)
        if lower:
            origin.details.append(self._dtype_detail(link))
        if calls.phase[t] == Phase.BACKWARD and link[0]:
            origin.details.append(f"the gradient for {link[0]}")
        if not calls.inputs[t]:  # a constant, or a value from Python: wrong only if it reaches the model
            self._rewritten.add(t)
        return origin

    def _dtype_detail(self, link: Link) -> str:
        dtypes = self.bench.tensors.dtype[link[1]], self.target.tensors.dtype[link[2]]
        return str(arguments.Difference("the result", *dtypes))

    def _may_be_tie(self, t: int, link: Link, gap: Distance) -> bool:
        """An error of r in a call's input flips about that share of its discrete results."""
        target = self.target
        if may_reorder_ties(target.calls.op[t]):
            return True
        moved = target.relative_error(target.calls.inputs[t])
        if gap.mismatch == "shape" or target.calls.kind[t] != Kind.API:
            return moved > 0 or target.calls.kind[t] != Kind.API
        return moved > 0 and gap.relative**2 < 200 * moved + 16 / target.tensors.size[link[2]]

    def _check_silent_differences(
        self, b: int, t: int, gaps: list[tuple[Link, Distance]], differences: list[arguments.Difference]
    ) -> None:
        """Another constant or a lower dtype is a fault even where the error hides in the noise."""
        bench, target, precision = self.bench, self.target, self.precision
        calls = target.calls
        link, gap = gaps[0] if gaps else (None, None)
        matters = bool(calls.module[t]) or calls.parent[t] >= 0 or not self._trains
        matters |= calls.phase[t] != Phase.FORWARD or any(target.tensors.requires_grad[n] for n in calls.outputs[t])
        formulas = [d for d in differences if d.changes_formula and d.gap > 4 * self._tally.escaped]
        if formulas and matters and (bench.calls.source[b] == calls.source[t] or not self._inputs_were_rewritten(t)):
            origin = Origin.at(Cause.ARGUMENT, target.step, t)
            origin.details += map(str, formulas)
            self._report(origin, link, gap)
        elif shown := [d for d in differences if d.gap > 4 * self._tally.escaped and calls.kind[t] != Kind.OPAQUE]:
            if not self._disturbed and not all(target.tensors.role[n] is Role.VIEW for n in calls.outputs[t]):
                message = f"{calls.op[t]} has other arguments, but the same result: {shown[0]}"
                self._remark(Cause.ARGUMENT.value, t, message, "Check that both forms mean the same.")
        if link is None or gap is None or precision.run_wide or calls.phase[t] != Phase.FORWARD:
            return
        units = unit(bench.tensors.dtype[link[1]]), unit(target.tensors.dtype[link[2]])
        if units[0] != units[1] and bench.dtypes(bench.calls.inputs[b]) == target.dtypes(calls.inputs[t]):
            if units[1] > units[0] and gap.absolute and matters and not precision.other_policy:
                origin = Origin.at(Cause.DTYPE, target.step, t)
                origin.details.append(self._dtype_detail(link))
                self._report(origin, link, gap)
            else:
                message = f"{calls.op[t]} returns another dtype: {self._dtype_detail(link)}"
                self._remark("dtype-differs", t, message, "Check that this is meant.")

    def _inputs_were_rewritten(self, t: int) -> bool:
        target = self.target
        return not all(target.is_measured(n) or target.tensors.role[n] is Role.UNREAD for n in target.calls.inputs[t])

    def _is_escape(self, t: int) -> bool:
        calls = self.target.calls
        return calls.kind[t] == Kind.API and not calls.outputs[t] and canonical(calls.op[t]) in (*_ESCAPES, "to")

    def _note_escape(self, t: int) -> None:
        if self._is_escape(t):
            target = self.target
            target.predict(target.calls.inputs[t])
            floats = [n for n in target.calls.inputs[t] if is_float(target.tensors.dtype[n])]
            self._tally.escaped = max(self._tally.escaped, min(target.relative_error(floats), 0.02))

    def _note_loss(self, b: int, t: int) -> None:
        for _, ours, theirs in self._inputs(b, t)[:1]:
            if self.bench.tensors.size[ours] == self.target.tensors.size[theirs] == 1:
                values = [_scalar(side, n) for side, n in ((self.bench, ours), (self.target, theirs))]
                self._tally.losses.append(Loss(self._number, *values))

    def _record_exchange(
        self, b: int, t: int, gaps: list[tuple[Link, Distance]], differences: list[arguments.Difference]
    ) -> None:
        calls = self.target.calls
        values = parse_arguments(calls.args[t])
        if calls.kind[t] == Kind.GRADIENT:
            key = self._number, calls.micro_step[t], calls.output_names[t]
        elif canonical(calls.op[t]) in ("send", "recv"):
            key = self._number, 0, ("point to point",)
        else:
            key = self._number, values.get("sequence", 0), (str(values.get("group")),)
        self._predict(self.bench.calls.inputs[b], calls.inputs[t])
        parts = [n for n, name in zip(calls.inputs[t], calls.input_names[t], strict=False) if name != "parameter"]
        rounding = self.precision.allowed(self.bench.dtypes(self.bench.calls.inputs[b]), self.target.dtypes(parts))
        explained = sum(self.target.error(n) + 2 * rounding * self.target.tensors.norm[n] for n in parts)
        link, gap = max(gaps, key=lambda found: found[1].absolute, default=(None, None))
        origin = None
        if link is not None and gap is not None and self._exceeds(gap, explained) and not self._gradients_are_void:
            origin = Origin.at(Cause.EXCHANGE, self.target.step, t)
            origin.details += map(str, differences)
            origin.step, origin.rank, origin.position = self._number, self._tally.rank, t
            self._describe(origin, link, gap, explained)
            self._disturbed = True
        error = gap.absolute / gap.doubt if gap is not None else 0.0
        self._tally.exchanges.append(Exchange(key, explained, error, origin))

    def _judge_update(self, b: int, t: int) -> None:
        bench, target = self.bench, self.target
        bench.accounted[b] = target.accounted[t] = True
        weight, gradient = [link for link in self._inputs(b, t) if link[0] in ("weight", "gradient")]
        self._settle(weight, t, final=True)
        self._settle(gradient, t, final=True)
        units = self.precision.allowed(bench.dtypes([weight[1]]), target.dtypes([weight[2]]))
        verdict = judge_update(bench, b, target, t, units)
        name = target.calls.output_names[t][0]
        self._tally.weights.updated(name, verdict.bound if verdict else math.inf)
        if verdict is None:
            self._tally.weights.written(name)
            return
        link = name, bench.calls.outputs[b][0], target.calls.outputs[t][0]
        gap = Distance(verdict.error * bench.tensors.norm[link[1]], verdict.error)
        if self._observe:
            self._observe(b, t, link, gap, verdict.expected * bench.tensors.norm[link[1]])
        differences = arguments.differences(bench.calls.args[b], target.calls.args[t])
        differences = [d for d in differences if "(not given)" not in (d.bench, d.target)]
        formulas = [d for d in differences if d.changes_formula and d.gap > 4 * self._tally.escaped * (d.name == "lr")]
        if formulas or (verdict.is_wrong and not self._disturbed) or (verdict.is_wrong and verdict.error > 0.5 > 20 * verdict.expected):
            origin = Origin.at(Cause.ARGUMENT if differences else Cause.UPDATE, target.step, t)
            origin.tensor = name
            origin.details += map(str, differences)
            if bench.calls.op[b] != target.calls.op[t]:
                origin.details.append(f"the benchmark uses {bench.calls.op[b]}")
            origin.error, origin.expected = verdict.error, verdict.expected
            origin.inherited = bench.relative_error([gradient[1]])
            self._report(origin)

    def _check_recomputation(self, t: int) -> None:
        """A recomputed call must repeat its own run's forward pass."""
        target = self.target
        target.accounted[t] = True
        found = None if self._gradients_are_void else recomputation_gap(target, t)
        if found is None:
            return
        bench, calls = self.bench, self.bench.calls
        if any(calls.phase[b] == Phase.RECOMPUTE and recomputation_gap(bench, b) for b in range(calls.count)):
            message = f"in both runs, {target.calls.op[t]} gives another result when it is recomputed"
            self._remark(Cause.RECOMPUTE.value, t, message, "Restore the random state before recomputing.")
        else:
            origin = Origin.at(Cause.RECOMPUTE, target.step, t)
            origin.error = found.relative
            if target.calls.random_state[t]:
                origin.details.append("it drew new random numbers")
            self._report(origin)
        self._gradients_are_void = True

    def _check_unpaired_gradients(self) -> None:
        """A parameter that has a gradient, or an update, in one run only."""
        if self._disturbed or not (self.bench.step.complete and self.target.step.complete):
            return
        for side, other in ((self.bench, self.target), (self.target, self.bench)):
            calls = side.calls
            for kind in (Kind.GRADIENT, Kind.UPDATE):
                present = {other.calls.output_names[c] for c in range(other.calls.count) if other.calls.kind[c] == kind}
                lone = [
                    call
                    for call in range(calls.count)
                    if calls.kind[call] == kind and side.partner[call] < 0 and calls.output_names[call] not in present
                ]
                lone = [call for call in lone if side.tensors.norm[calls.outputs[call][0]]]
                if not lone or other.step.marker.get("update_skipped"):
                    continue
                where = "benchmark" if side is self.bench else "target"
                origin = cut_gradient(side, side.region(calls.inputs[lone[0]]), other) if kind == Kind.GRADIENT else None
                if origin is None:
                    cause = Cause.GRADIENT if kind == Kind.GRADIENT else Cause.UPDATE
                    origin = Origin.at(cause, side.step, lone[0], in_benchmark=True)
                origin.in_benchmark = origin.in_benchmark == (side is self.bench)
                origin.tensor, origin.error = calls.output_names[lone[0]][0], 1.0
                more = f" and {len(lone) - 1} more" if len(lone) > 1 else ""
                origin.details.append(f"only the {where} has {'a' if kind == Kind.GRADIENT else 'an'} {kind} for {origin.tensor}{more}")
                self._report(origin)
                return


def recomputation_gap(side: Side, call: int) -> Distance | None:
    original = side.calls.forward[call]
    names = side.calls.output_names[call] or ("",)
    for name, first, again in zip(names, side.calls.outputs[original], side.calls.outputs[call], strict=False):
        gap = distance(side.tensors, first, side.tensors, again)
        # Kernels that add in no fixed order repeat themselves only to within rounding.
        if gap and not name.startswith("running") and (gap.mismatch or gap.relative > max(1e-4, 10 * unit(side.tensors.dtype[first]))):
            return gap
    return None


def _scalar(side: Side, tensor: int) -> float:
    tensors = side.tensors
    if tensors.nans[tensor] or tensors.infs[tensor] or tensors.extremes[tensor]:
        return math.nan if tensors.nans[tensor] else math.inf
    return float(tensors.sketch[tensor, 0])
