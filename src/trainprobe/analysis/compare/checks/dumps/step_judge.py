"""Following the errors through one rank's dumps, up to the first that nothing explains.

A dump does not say which call made a tensor, and leaves many calls out. So a tensor is recognised by its statistics,
and one that is not may be as wrong as the results just before it.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Hashable, Iterator

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.dumps.pairing import Gap, Pair
from trainprobe.analysis.compare.checks.dumps.suspects import Suspect, blame_input, blame_result, blame_weight
from trainprobe.analysis.compare.error_model.families import backward_error, family, forward_error
from trainprobe.analysis.compare.error_model.families.unknown import UNKNOWN
from trainprobe.analysis.compare.error_model.terms import Allowance, Backward, Call, Crossings, Term
from trainprobe.analysis.compare.origins import Cause
from trainprobe.formats.msprobe_dump import DumpedCall
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit

# Of the float tensors, in order.
_ARGUMENTS = {
    "linear|conv.*|(layer|rms|group)_norm": "input weight bias",
    "(batch|instance)_norm": "input running_mean running_var weight bias",
    "embedding": "weight",
    "addmm|baddbmm": "input first second",
    "scaled_dot_product_attention": "query key value attn_mask",
}
_SPELLINGS = {"gamma": "weight", "beta": "bias"}
WEIGHTS = ("weight", "bias", "running_mean", "running_var")


@dataclasses.dataclass
class _Forward:
    call: Call
    result: Term


class StepJudge:
    def __init__(self, pairs: list[Pair], steps_before: int, tolerance: float) -> None:
        self._pairs, self._steps_before, self._tolerance = pairs, steps_before, tolerance
        self._known: dict[Hashable, float] = {}
        self._recent: collections.deque[float] = collections.deque([0.0], th.RECENT_RESULTS)
        self._gradient_norms: collections.deque[float] = collections.deque([0.0], th.RECENT_RESULTS)
        self._forwards: dict[str, _Forward] = {}
        self._rewritten: set[str] = set()
        self.expected: dict[int, float] = {}  # by the id of an output's gap
        self._weights = {
            gap.target.key: f"{pair.target.module}.{gap.target.name}".lstrip(".")
            for pair in pairs
            for gap in pair.parameters
        }
        self._updated = {gap.target.key for pair in pairs if pair.target.in_optimizer for gap in pair.inputs[:1]}
        self._parents = {call.parent for pair in pairs for call in (pair.target, *pair.lone[1])}
        products = [gap for pair in pairs if _is_product(pair) for gap in pair.outputs[:1]]
        units = [sorted(unit(getattr(gap, side).dtype) for gap in products) for side in ("bench", "target")]
        self.working = [side[len(side) // 2] if side else FLOAT32 for side in units]
        self._floor = max(self.working)
        # Statistics hardly show that weights have drifted apart, though the results do.
        drifts = [gap for pair in pairs if _is_product(pair) for gap in pair.inputs[1:] + pair.parameters]
        has_drifted = any(
            not gap.is_exact and (gap.bench.key, gap.bench.mean) != (gap.target.key, gap.target.mean) for gap in drifts
        )
        self._drift = min(steps_before * th.UNSEEN_DRIFT, th.DUMP_DRIFT) * has_drifted

    @property
    def level(self) -> float:
        return max(self._floor, self._drift, *self._recent)

    def first_suspect(self) -> Suspect | None:
        index = 0
        while index < len(self._pairs):
            pair = self._pairs[index]
            if pair.target.forward not in self._rewritten and (suspect := self._judge(pair, index)):
                if (end := self._undone_at(index, suspect)) is None:
                    return suspect
                self._rewritten.update(pair.target.name for pair in self._pairs[index:end] if not pair.target.is_module)
                index = max(index, end - 1)
            index += 1
        return None

    def _judge(self, pair: Pair, index: int) -> Suspect | None:
        call = pair.target
        floats = [gap for gap in pair.inputs + pair.parameters if is_float(gap.bench.dtype)]
        names = dict(zip(map(id, floats), argument_names(call, floats), strict=True))
        for gap in pair.parameters + pair.inputs:
            if suspect := self._judge_input(pair, index, gap, names.get(id(gap), "")):
                return suspect
        terms = [
            term(gap, names[id(gap)], self._error_of(gap), is_weight=self._is_weight(pair, gap, names[id(gap)]))
            for gap in floats
        ]
        dtypes = [tensor.dtype for gap in pair.outputs for tensor in (gap.bench, gap.target)]
        this = Call(call.op, call.args | _named(call.op, call.args), terms, max([self._floor, *map(unit, dtypes)]))
        differences = self._differences(pair)
        for gap in pair.outputs:
            expected = self.expected[id(gap)] = self._allowance(pair, this, gap)
            if self._exceeds(gap, expected):
                for each in floats if not self._steps_before else ():
                    if each.bits_differ and self._is_weight(pair, each, names[id(each)]):  # transposed, say
                        return blame_weight(index, call, each, 0.0, self._weights.get(each.target.key, ""), 0)
                return blame_result(self._pairs, index, gap, expected, differences, self._is_boundary(pair))
        if pair.outputs and call.direction == "forward" and _feeds_training(pair):
            first = pair.outputs[0]
            if formulas := [found for found in differences if found.changes_formula and found.is_given_in_both]:
                return Suspect(Cause.ARGUMENT, index, call, first, details=list(map(str, formulas)))
            if unit(first.target.dtype) > max(unit(first.bench.dtype), self._floor):
                return Suspect(Cause.DTYPE, index, call, first, details=[f"its result is {first.target.dtype}"])
        self._accept(pair, this)
        return None

    def _judge_input(self, pair: Pair, index: int, gap: Gap, name: str) -> Suspect | None:
        call = pair.target
        if not gap.error or call.in_optimizer or (self._is_boundary(pair) and call.direction == "backward"):
            return None
        if not self._is_weight(pair, gap, name):
            expected = max(self._known.get(_key(gap), 0.0), th.UNSEEN_GAIN * self.level)
            if call.direction == "backward" and gap.norm:  # it may be what is left of larger ones
                expected = max(expected, self.level * min(max(self._gradient_norms) / gap.norm, th.MOST_CANCELLED))
            return blame_input(self._pairs, index, gap, expected) if self._exceeds(gap, expected) else None
        expected = 2 * max(unit(gap.bench.dtype), unit(gap.target.dtype), self._known.get(_key(gap), 0.0))
        if self._steps_before:
            is_firm = len(gap.bench.shape) > 1 and self._floor == FLOAT32
            expected = self._steps_before * th.DUMP_DRIFT / th.DUMP_MARGIN[gap.is_exact] if is_firm else math.inf
        if self._exceeds(gap, expected):
            return blame_weight(index, call, gap, expected, self._weights.get(gap.target.key, ""), self._steps_before)
        return None

    def _is_weight(self, pair: Pair, gap: Gap, name: str) -> bool:
        tensor = gap.target
        if pair.target.direction != "forward" or not is_float(tensor.dtype):
            return False
        if name in WEIGHTS or tensor.key in self._weights or tensor.key in self._updated:
            return True
        # Without modules, only its place tells.
        kind, is_first = family(pair.target.op), tensor.name == "argument 0"
        is_matrix = len(tensor.shape) == 2 and (kind.picks if is_first else kind.is_product)
        is_new = tensor.requires_grad is not False and _key(gap) not in self._known
        return is_new and (is_matrix or len(tensor.shape) == 1)

    def _is_boundary(self, pair: Pair) -> bool:
        """A module whose inside was dumped too, and has been judged."""
        return pair.target.is_module and pair.target.forward in self._parents

    def _error_of(self, gap: Gap) -> float:
        """Statistics may agree by luck."""
        if gap.is_exact:
            return gap.error
        is_weight = gap.target.key in self._weights
        return max(
            gap.error, self._known.get(_key(gap), 0.0), 0.0 if is_weight and not self._steps_before else self.level
        )

    def _allowance(self, pair: Pair, this: Call, gap: Gap) -> float:
        call, known = pair.target, self._known.get(_key(gap), 0.0)
        unseen = max(
            known, th.UNSEEN_GAIN * max([self.level, *(each.relative for each in this.inputs if not each.is_weight)])
        )
        if call.direction == "parameters_grad" or (call.direction == "backward" and self._is_boundary(pair)):
            # A sum of many terms, which may cancel.
            cancelled = max(self._gradient_norms) / gap.norm if gap.norm else 1e9
            return 2 * unseen * max(1.0, cancelled if len(gap.bench.shape) < 2 else min(cancelled, th.MOST_CANCELLED))
        if self._is_boundary(pair) or ".distributed." in call.op or not this.inputs:
            return unseen
        if call.in_optimizer:  # Adam makes whole updates of noise, so its result shows only in the next step
            has_error = self.level > self._floor or any(each.error for each in pair.inputs)
            return math.inf if has_error else th.UNSEEN_OPTIMIZER_GAIN * unseen
        if call.direction == "forward":
            return max(forward_allowance(this, gap), known)
        if (forward := self._forwards.get(call.forward)) is None:
            return th.UNSEEN_FORWARD_GAIN * unseen
        largest = max(out.norm for out in pair.outputs)
        rounded = dataclasses.replace(forward.call, rounding=max(forward.call.rounding, this.rounding))
        return max(backward_allowance(rounded, forward.result, this.inputs, gap, largest), known)

    def _exceeds(self, gap: Gap, expected: float) -> bool:
        if gap.mismatch:
            return True
        rounding = max(unit(gap.bench.dtype), unit(gap.target.dtype))
        return gap.error > max(self._tolerance, th.DUMP_MARGIN[gap.is_exact] * max(expected, rounding))

    def _differences(self, pair: Pair) -> list[arguments.Difference]:
        """A number that Python took from a tensor has that tensor's error."""
        if pair.bench.op != pair.target.op or pair.bench.args == pair.target.args:
            return []
        found = arguments.differences(json.dumps(pair.bench.args), json.dumps(pair.target.args))
        return sorted(
            (d for d in found if d.gap > min(th.DUMP_ESCAPE_GAIN * self.level, th.MOST_ESCAPED)),
            key=lambda d: not d.changes_formula,
        )

    def _accept(self, pair: Pair, this: Call) -> None:
        call = pair.target
        floats = [gap for gap in pair.outputs if is_float(gap.bench.dtype)]
        forward = self._forwards.get(call.forward) if call.direction == "backward" else None
        weight_sizes = {each.size for each in forward.call.inputs if each.is_weight} if forward else set()
        for gap in floats:
            self._known[_key(gap)] = max(gap.error, self._known.get(_key(gap), 0.0))
            flows_on = (
                not call.in_optimizer and call.direction != "parameters_grad" and gap.bench.size not in weight_sizes
            )
            if flows_on and _feeds_training(pair):
                self._recent.append(min(gap.error, 1.0))
            if call.direction == "backward":
                self._gradient_norms.extend([gap.norm, *(each.norm for each in this.inputs)])
        if call.direction == "forward" and floats:
            self._forwards[call.name] = _Forward(this, term(floats[0], "", self._error_of(floats[0])))

    def _undone_at(self, index: int, suspect: Suspect) -> int | None:
        """Where the dumps agree again, if their code differs here: one may scale the queries, and one the scores."""
        pairs, call = self._pairs, self._pairs[index].target
        nearby = pairs[max(0, index - th.REWRITE_NEARBY) : index + th.REWRITE_NEARBY]
        is_edited = pairs[index].bench.source != call.source and suspect.gap.error > th.GROSS
        if suspect.cause is Cause.WEIGHT or not (is_edited or any(any(pair.lone) for pair in nearby)):
            return None
        is_same_call = not is_edited and all(gap.bench.shape == gap.target.shape for gap in pairs[index].inputs)
        if suspect.cause in (Cause.RESULT, Cause.NAN) and is_same_call:
            return None
        if call.in_optimizer or not _feeds_training(pairs[index]):
            return index + 1 if suspect.cause is not Cause.INPUT else None
        if suspect.cause is Cause.ARGUMENT and suspect.gap.error < th.GROSS / 10:
            return None
        limit = min(
            th.MOST_QUIET_GAIN * self.level,
            max(th.COARSE, th.LEAST_QUIET_GAIN * self.level),
            suspect.gap.error / th.QUIET_DROP,
        )
        quiet: list[int] = []
        for later, pair in self._later_results(index):
            is_quiet = all(gap.error <= limit for gap in pair.outputs)
            quiet = [*quiet, later] if is_quiet else []
            if pair.target.forward == call.parent and is_quiet:
                return later
            if len(quiet) == th.QUIET_CALLS:
                return quiet[0]
        return quiet[0] if quiet and index + th.REWRITE_CALLS > len(pairs) else None

    def _later_results(self, index: int) -> Iterator[tuple[int, Pair]]:
        direction = self._pairs[index].target.direction
        for later, pair in itertools.islice(enumerate(self._pairs), index + 1, index + th.REWRITE_CALLS):
            is_same_pass = pair.target.direction == direction and not pair.target.in_optimizer
            if is_same_pass and _feeds_training(pair) and any(is_float(gap.bench.dtype) for gap in pair.outputs):
                yield later, pair


def _key(gap: Gap) -> Hashable:
    return gap.bench.key, gap.target.key


def _is_product(pair: Pair) -> bool:
    return pair.target.direction == "forward" and family(pair.target.op).is_product


def _feeds_training(pair: Pair) -> bool:
    """False for what a script computes only to log it. MindSpore's dumps do not tell."""
    call = pair.target
    is_inside = call.direction != "forward" or call.in_optimizer or call.is_module or bool(call.parent)
    return is_inside or any(tensor.requires_grad is not False for tensor in call.outputs + call.inputs)


def _named(op: str, args: dict[str, object]) -> dict[str, object]:
    """The positional numbers that the rules ask for by name."""
    name = {"pow": "exponent", "div": "other"}.get(canonical(op))
    return {name: args["argument 1"]} if name and isinstance(args.get("argument 1"), int | float) else {}


def argument_names(call: DumpedCall, gaps: list[Gap]) -> list[str]:
    """The rules for runs ask for arguments by name. A dump names none, so their places do."""
    name = canonical(call.op)
    usual = next((words.split() for pattern, words in _ARGUMENTS.items() if re.fullmatch(pattern, name)), [])
    usual = usual[: usual[:1] == ["input"]] if call.is_module else usual
    given = [_SPELLINGS.get(gap.target.name, gap.target.name) for gap in gaps]
    return [usual[n] if n < len(usual) and name.startswith("argument") else name for n, name in enumerate(given)]


def term(gap: Gap, name: str, error: float, *, is_weight: bool = False) -> Term:
    """`error` is relative. The rules multiply norms, which must not overflow."""
    norm, absmax = min(gap.norm, 1e30), min(gap.absmax, 1e30)
    return Term(name, min(error, 1e3) * norm, norm, absmax, gap.bench.size or 1, gap.bench.shape, is_weight)


def forward_allowance(call: Call, out: Gap) -> float:
    call = dataclasses.replace(call, is_opaque=True)
    return _relative(forward_error(family(call.op), call, term(out, "", 0.0)), out)


def backward_allowance(call: Call, result: Term, gradients: list[Term], out: Gap, largest: float) -> float:
    """The dump does not say whose gradient an output is, so it may be that of any input of its size."""
    kind, call = family(call.op), dataclasses.replace(call, is_opaque=True, sums_in_its_dtype=True)
    gradient = dataclasses.replace(
        gradients[0],
        error=math.hypot(*(each.error for each in gradients)),
        norm=math.hypot(*(each.norm for each in gradients)),
    )
    backward = Backward(call, result, gradient, largest, kind.has_kink or not kind.has_rule, Crossings.UNKNOWN)
    names = [each.name for each in call.inputs if each.size == out.bench.size]
    errors = (backward_error(kind if names else UNKNOWN, backward, term(out, name, 0.0)) for name in names or [""])
    return _relative(max(errors, key=lambda error: error.widest), out)


def _relative(allowance: Allowance, out: Gap) -> float:
    """Against nothing, any error is 1."""
    error = allowance.widest
    scale = out.norm or abs(out.target.norm or 0.0)
    return error / scale if scale else 0.0
