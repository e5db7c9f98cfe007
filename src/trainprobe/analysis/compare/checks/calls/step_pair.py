"""One step of both runs: which tensors correspond, how far apart they are, and what has been found."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.align.calls import Pairing
from trainprobe.analysis.compare.align.operator_names import align_arguments
from trainprobe.analysis.compare.align.sequences import side_by_side
from trainprobe.analysis.compare.checks.calls.tally import Tally
from trainprobe.analysis.compare.distance import Distance, distance, factor_between
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.error_model.terms import Allowance
from trainprobe.analysis.compare.origins import Cause, Origin, module_words
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.store.run.schema import COMPILED, OVERWRITTEN, Kind, Phase, Role
from trainprobe.store.steps.step import Step

_FRAMEWORK_LAYER = r"(torch|mindspore)\.nn\.(?!DataParallel)"  # one layer, though it has several matrices
UNSURE = "bound-too-wide"
_WHATEVER_THE_DATA = (Cause.SETTING, Cause.MODE, Cause.DTYPE, Cause.TIED, Cause.RECOMPUTE, Cause.COMPILED)
_SOURCES = (Cause.WEIGHT, Cause.INPUT, Cause.SAVED)


class Link(NamedTuple):
    """Two tensors that stand in the same place."""

    name: str
    bench: int
    target: int


class Limits(NamedTuple):
    """The errors that are explained, before the margin."""

    of_a_match: float
    of_an_origin: float


# Told of each compared output: the target's call, the link, its distance, and the error that was explained.
Observer = Callable[[int, Link, Distance, float], None]


def matched(names: Sequence[str], ours: Sequence[int], other_names: Sequence[str], theirs: Sequence[int]) -> list[Link]:
    """Tensors pair up by name, where both calls have that name equally often."""
    names, other_names = names or [""] * len(ours), other_names or [""] * len(theirs)
    if len(ours) == len(theirs) and (names == other_names or set(names).isdisjoint(other_names)):
        return list(map(Link, other_names, ours, theirs))
    groups = side_by_side(zip(names, ours, strict=False), zip(other_names, theirs, strict=False))
    return [Link(name, *pair) for name, (a, b) in groups.items() if len(a) == len(b) for pair in zip(a, b, strict=True)]


def _pass_over_hidden_writes(step: Step) -> None:
    """The other run is older. It holds a tensor as it was before a kernel overwrote it, and so must this one."""
    calls, first = step.calls, np.arange(step.tensors.count, dtype=np.int32)
    for call, names in enumerate(calls.input_names):
        if names[:1] == (OVERWRITTEN,):
            first[calls.outputs[call][0]] = first[calls.inputs[call][0]]
    for tensors in (calls.inputs.flat, calls.outputs.flat):
        tensors[:] = first[tensors]


class StepPair:
    """Paired calls are named by the target's, `t`; the benchmark's is `target.partner[t]`."""

    def __init__(self, number: int, bench: Step, target: Step, tally: Tally) -> None:
        self.crosses_frameworks = bench.is_mindspore != target.is_mindspore
        if self.crosses_frameworks:
            align_arguments(bench)
            align_arguments(target)
        if bench.sees_hidden_writes != target.sees_hidden_writes and not self.crosses_frameworks:
            _pass_over_hidden_writes(bench if bench.sees_hidden_writes else target)
        pairing = Pairing(bench, target, crosses_frameworks=self.crosses_frameworks)
        self.number = number
        self.tally = tally
        self.observe: Observer | None = None
        self.precision = Precision(bench, target)
        self.bench = Side(bench, self.precision, pairing.of_bench, is_benchmark=True)
        self.target = Side(target, self.precision, pairing.of_target, is_benchmark=False)
        self.position = 0
        self.margin, self.later_margin = th.MARGIN, th.LATER_MARGIN
        self.disturbed = bool(tally.origins) or tally.parted
        # Overflow under a loss scale is routine, unless the benchmark bears the same scale without it.
        self.gradients_are_void = bench.update_skipped or (
            target.update_skipped and bench.loss_scale != target.loss_scale
        )
        self.gradients_are_void |= any(origin.cause is Cause.TIED for origin in tally.origins.values())
        self.escaped_chance: Origin | None = None  # other draws or choices, which Python has taken out of a tensor
        self.padded: set[int] = set()  # the target's results that are partly unwritten
        self.counterparts: dict[int, list[int]] = {}  # in a follower, by the benchmark's tensor
        self.reported: list[Origin] = []
        self._settled: set[int] = set()

    def inputs(self, t: int) -> list[Link]:
        ours, theirs, b = self.bench.calls, self.target.calls, self.target.partner[t]
        return matched(ours.input_names[b], ours.inputs[b], theirs.input_names[t], theirs.inputs[t])

    def outputs(self, t: int) -> list[Link]:
        ours, theirs, b = self.bench.calls, self.target.calls, self.target.partner[t]
        return matched(ours.output_names[b], ours.outputs[b], theirs.output_names[t], theirs.outputs[t])

    def distance(self, link: Link) -> Distance | None:
        return distance(self.bench.tensors, link.bench, self.target.tensors, link.target)

    def is_settled(self, link: Link) -> bool:
        return link.bench << 32 | link.target in self._settled

    def accept(self, link: Link, gap: Distance, explained: float = 0.0) -> None:
        """From here on, this error is inherited. One in few rows has few samples, and may be small by luck."""
        self._settled.add(link.bench << 32 | link.target)
        self.tally.counts.tensors += 1
        if self.tally.is_followed:
            self.counterparts.setdefault(link.bench, []).append(link.target)
        self.tally.differs |= bool(gap.absolute)
        error = math.inf if gap.mismatch else gap.absolute * max(gap.doubt**0.5, th.DOUBT_OF_NOISE * (gap.doubt > 1))
        if gap.is_shared_by_rows:
            error = max(error, min(th.USUAL_SHARE * explained, gap.absolute * gap.doubt**1.5))
        for side, tensor in ((self.bench, link.bench), (self.target, link.target)):
            side.set_error(tensor, error)
            if gap.is_shared_by_rows:
                side.low_rank.add(tensor)

    def limits(self, link: Link, allowance: Allowance, *, is_held: bool = False) -> Limits:
        """With `is_held`, a gross difference has led here. An estimate that has grown to meet it has not undone it."""
        tensors = self.bench.tensors
        if is_held and tensors.size[link.bench] > SKETCH and len(tensors.shape[link.bench]) > 1:
            most = th.UNDONE / th.MARGIN * tensors.norm[link.bench]
            return Limits(*(min(limit, most) if limit < math.inf else limit for limit in self.limits(link, allowance)))
        # The error of a few elements is a few draws, and not their average.
        likely = allowance.likely * math.hypot(1, th.ONE_DRAW * self.bench.term(link.bench, "").peak)
        if (call := self.target.tensors.call[link.target]) >= 0:
            # An error far above the rounding is amplified or biased, and travels less regularly than noise.
            units = self.target.relative_error(self.target.calls.inputs[call]) / self.precision.coarsest
            likely *= min(th.IRREGULAR, math.sqrt(max(1.0, units / th.UNITS_OF_NOISE)))
        return Limits(likely * min(allowance.slack, th.SLACK_OF_A_MATCH), likely * allowance.slack)

    def exceeds(self, gap: Distance, explained: float) -> bool:
        if gap.mismatch:
            return explained < math.inf
        is_few = gap.doubt == 1  # stored whole. A sum in a narrow dtype may be off by whole roundings.
        is_few |= gap.relative < self.precision.working  # it comes from the few roundings that went the other way
        margin = (th.MARGIN if is_few else self.margin) * (self.later_margin if self.disturbed else 1)
        return gap.relative > self.tally.tolerance and gap.least > margin * max(explained, gap.blur)

    def is_scaled(self, link: Link, gap: Distance, explained: float) -> bool:
        """Rounding hardly ever gives a constant factor, so one that did not come in needs a smaller margin."""
        norm = self.bench.tensors.norm[link.bench]
        if self.target.tensors.dtype[link.target].startswith("float8") and explained < math.inf:
            explained = min(explained, th.FP8_FACTOR * norm)
        least = th.MARGIN_OF_A_FACTOR * max(explained, gap.blur)
        if self.disturbed or gap.mismatch or gap.absolute * gap.doubt <= least or gap.relative <= self.tally.tolerance:
            return False
        factor = factor_between(*self._sketches(link)) if self.bench.tensors.size[link.bench] > SKETCH / 2 else None
        if factor is None or abs(factor - 1) * norm <= least:
            return False
        if self.target.tensors.call[link.target] < 0:
            return True
        read = {n for call in self.target.region([link.target]) for n in self.target.reads(call)}
        links = (Link("", key >> 32, key & 0xFFFFFFFF) for key in self._settled if key & 0xFFFFFFFF in read)
        return th.POWER_OF_A_CALL * sum(map(self._shift, links)) < abs(factor - 1)

    def _sketches(self, link: Link) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        count = min(self.bench.tensors.size[link.bench], SKETCH)
        return self.bench.tensors.sketch[link.bench, :count], self.target.tensors.sketch[link.target, :count]

    def _shift(self, link: Link) -> float:
        """The part of its relative difference that is a factor."""
        ours, theirs = (sketch.astype(np.float64) for sketch in self._sketches(link))
        return float(abs(ours @ (theirs - ours)) / (ours @ ours or 1.0))

    def note_judged(self, t: int, link: Link, gap: Distance, limits: Limits, *, norm: float | None = None) -> None:
        """For a difference that is no origin. `t` is the target's call that made it."""
        calls, norm = self.target.calls, self.bench.tensors.norm[link.bench] if norm is None else norm
        if self.disturbed or (self.gradients_are_void and calls.phase[t] != Phase.FORWARD):
            return
        # An origin must be beyond doubt. A `match` gets only half the benefit of it.
        if not gap.mismatch and self.exceeds(gap._replace(doubt=math.sqrt(gap.doubt)), limits.of_a_match):
            message = (
                f"{module_words(calls.module[t])} differs by {gap.relative:.1e} in the {calls.phase[t]} pass, after "
                f"`{calls.op[t]}`; that is more than rounding usually causes, but too little is known about that "
                "code to call it a fault"
            )
            advice = "Record both runs in float32, or make this module's code the same in both."
            self._doubt_at(t, UNSURE, message, advice)
        is_coarse = gap.absolute and th.MARGIN * limits.of_a_match > th.COARSE * norm
        if is_coarse and (side := self._with_unseen_layers(link)):
            is_compiled = COMPILED in side.step.notes
            reason = "is compiled" if is_compiled else "runs several layers where they cannot be recorded"
            message = (
                f"{module_words(calls.module[t])} {reason}, so only its results are seen; they differ by "
                f"{gap.relative:.1e}, and rounding in this dtype could hide a fault inside it"
            )
            eagerly = "with TORCH_COMPILE_DISABLE=1, or MS_JIT=0 on MindSpore, or " * is_compiled
            self._doubt_at(t, UNSURE, message, f"Record both runs {eagerly}in float32.", is_compiled=is_compiled)
        # A result that is nothing but noise, as an attention key's bias gradient is, has no relative error to give.
        if norm and not gap.is_gross and is_float(self.target.tensors.dtype[link.target]):
            floor = self.margin * max(gap.doubt, th.DOUBT_OF_NOISE) * max(limits.of_a_match, gap.blur) / norm
            self.tally.sharpness.note(self.number, calls.module[t], max(floor, self.tally.tolerance))

    def _with_unseen_layers(self, link: Link) -> Side | None:
        """The run that made it in compiled code, on another thread, under `torch.func`, or in one large kernel."""
        for side, tensor in ((self.bench, link.bench), (self.target, link.target)):
            call, tensors = side.tensors.call[tensor], side.tensors
            if call < 0 or side.calls.kind[call] != Kind.OPAQUE or side.calls.is_left_over(call):
                continue
            is_by_choice = side.step.level == "module" or re.match(_FRAMEWORK_LAYER, side.calls.op[call])
            matrices = {n for n in side.reads(call) if tensors.role[n] is Role.PARAMETER and len(tensors.shape[n]) > 1}
            if len(matrices) > 1 and (COMPILED in side.step.notes or not is_by_choice):
                return side
        return None

    def show(self, t: int, links: list[Link]) -> None:
        """For the table: tensors that were judged where they were made."""
        if self.observe is not None:
            for link in links:
                if (gap := self.distance(link)) is not None:
                    self.observe(t, link, gap, math.nan)

    def report(self, origin: Origin) -> None:
        if origin.cause is Cause.INPUT and self.escaped_chance is not None:  # sampled tokens come back as a batch
            origin, self.escaped_chance = self.escaped_chance, None
        side = self.bench if origin.in_benchmark else self.target
        if self.gradients_are_void and origin.phase not in (Phase.FORWARD, Phase.WEIGHT, Phase.INPUT):
            return
        if side.step.unreadable and origin.cause not in _WHATEVER_THE_DATA and self._reads_unknown_values(side, origin):
            self.disturbed = self.tally.parted = True  # `judge_step` has raised a doubt
            return
        if origin.cause not in _SOURCES:
            if origin.call in side.blamed:
                return
            side.blamed.add(origin.call)
        if (self.disturbed and origin.follows_from_any_error) or self._follows_from_chance(origin):
            return
        side.origins.add(origin.call)
        self.disturbed = True
        self.reported.append(origin)
        self.tally.add_origin(self.placed(origin))

    @staticmethod
    def _reads_unknown_values(side: Side, origin: Origin) -> bool:
        return any(side.tensors.role[tensor] is Role.UNREAD for tensor in side.reads(origin.call))

    def _follows_from_chance(self, origin: Origin) -> bool:
        """After other draws or choices, the runs take other paths with other data."""
        earlier = {found.cause for found in self.tally.origins.values() if not found.is_fault}
        if not earlier or origin.cause in _WHATEVER_THE_DATA or not origin.is_fault:
            return False
        if origin.cause is Cause.ARGUMENT:  # a size or a number that was taken from a tensor is no setting
            return Cause.RESUMED in earlier or not origin.is_constant
        return Cause.RESUMED in earlier or origin.cause not in (Cause.RESULT, Cause.NAN, Cause.WEIGHT)

    def placed(self, origin: Origin) -> Origin:
        origin.step, origin.rank, origin.position = self.number, self.tally.rank, self.position
        origin.evidence |= {"benchmark_call_index" if origin.in_benchmark else "call_index": origin.call}
        return origin

    def with_evidence(self, origin: Origin, link: Link, gap: Distance, explained: float) -> Origin:
        """An origin keeps the first, and nearest, tensors that showed it."""
        if origin.tensors is not None:
            return origin
        ours, theirs, b, t = self.bench.tensors, self.target.tensors, link.bench, link.target
        origin.error, origin.tensors = gap.relative, (b, t)
        origin.expected = explained / ours.norm[b] if ours.norm[b] else 0.0
        is_choice = origin.cause is Cause.CODE and gap.mismatch in ("mask", "integer")
        origin.follows_from_any_error = (
            origin.cause is Cause.TIE or is_choice or (gap.mismatch == "shape" and origin.cause is not Cause.WEIGHT)
        )
        origin.is_handed_over = self._is_handed_over(t)
        if origin.cause not in _SOURCES:
            side = self.bench if origin.in_benchmark else self.target
            origin.inherited = side.relative_error(side.calls.inputs[origin.call])
        if gap.mismatch == "shape":
            origin.details.append(str(Difference("the shape", list(ours.shape[b]), list(theirs.shape[t]))))
        elif gap.mismatch in ("nan", "mask"):
            counts = [
                f"{side.nans[n]:.0f} NaN, {side.infs[n]:.0f} infinite and {side.extremes[n]:.0f} extreme values"
                for side, n in ((ours, b), (theirs, t))
            ]
            differ = f"the target has {counts[1]}; the benchmark has {counts[0]}"
            origin.details.append("different elements are masked" if counts[0] == counts[1] else differ)
            if origin.cause is Cause.RESULT and theirs.nans[t] + theirs.infs[t] > ours.nans[b] + ours.infs[b]:
                origin.cause = Cause.NAN
        elif not gap.mismatch:
            origin.factor = factor_between(*self._sketches(link))
        if ours.dtype[b] != theirs.dtype[t] and not (origin.details and origin.cause is Cause.DTYPE):
            origin.details.append(str(Difference("the dtype", ours.dtype[b], theirs.dtype[t])))
        return origin

    def _is_handed_over(self, tensor: int) -> bool:
        """A stage's first input may arrive before recording begins. It has the shape of what the stage sends."""
        calls, tensors = self.target.calls, self.target.tensors
        maker, shape = tensors.call[tensor], tensors.shape[tensor]
        if (maker >= 0 and calls.kind[maker] != Kind.LOSS) or tensors.name[tensor] or len(shape) < 2:
            return False
        sent = (
            n for call in self.target.calls_of(Kind.COLLECTIVE) if calls.parent[call] < 0 for n in calls.inputs[call]
        )
        return is_float(tensors.dtype[tensor]) and any(tensors.shape[n] == shape for n in sent)

    def remark(self, code: str, t: int, message: str, advice: str) -> None:
        self.tally.remark(self._warning_at(t, code, message, advice))

    def _doubt_at(self, t: int, code: str, message: str, advice: str, **evidence: object) -> None:
        self.tally.doubts.setdefault(code, self._warning_at(t, code, message, advice, **evidence))

    def _warning_at(self, t: int, code: str, message: str, advice: str, **evidence: object) -> Finding:
        calls = self.target.calls
        place = self.tally.rank, self.number, calls.module[t], calls.op[t], calls.file[t], calls.line[t]
        return Finding("warning", code, message, advice, *place, evidence | {"call_index": t})

    def doubt(self, code: str, message: str, advice: str) -> None:
        self.tally.doubts.setdefault(code, Finding("warning", code, message, advice, self.tally.rank, self.number))
