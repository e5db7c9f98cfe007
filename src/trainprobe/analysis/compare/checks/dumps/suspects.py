"""What made a tensor differ, as far as a dump can tell."""

from __future__ import annotations

import dataclasses
import re

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.align.operator_names import canonical, may_reorder_ties
from trainprobe.analysis.compare.checks.dumps.pairing import Gap, Pair
from trainprobe.analysis.compare.origins import Cause
from trainprobe.formats.msprobe_dump import DumpedCall
from trainprobe.numerics.dtypes import is_float

_RANDOM = re.compile(r".*dropout.*|rand.*|bernoulli|multinomial|normal|uniform")


@dataclasses.dataclass
class Suspect:
    cause: Cause
    index: int  # of the pair that showed it
    call: DumpedCall
    gap: Gap
    expected: float = 0.0
    details: list[str] = dataclasses.field(default_factory=list)
    tensor: str = ""
    module: str | None = None  # where it is not the call's
    message: str = ""  # where the cause's own would mislead
    in_benchmark: bool = False


def blame_weight(index: int, call: DumpedCall, gap: Gap, expected: float, name: str, steps_before: int) -> Suspect:
    suspect = Suspect(Cause.WEIGHT, index, call, gap, expected, tensor=name or f"a weight of {call.op}")
    suspect.module = name.rpartition(".")[0] if name else None
    if steps_before:
        suspect.details.append("an earlier step changed it, so compare the optimizers")
    return suspect


def blame_result(
    pairs: list[Pair], index: int, gap: Gap, expected: float, differences: list[Difference], is_boundary: bool
) -> Suspect:
    pair = pairs[index]
    call, name = pair.target, canonical(pair.target.op)
    suspect = Suspect(Cause.RESULT, index, call, gap, expected, list(map(str, differences)))
    lone_inputs = len(pair.bench.inputs) != len(call.inputs) and pair.bench.op == call.op and not call.is_module
    if differences and (differences[0].changes_formula or not call.is_module):
        suspect.cause = Cause.ARGUMENT
    elif lone_inputs and call.direction == "forward":
        counts = Difference("the number of tensors", len(pair.bench.inputs), len(call.inputs))
        suspect.cause, suspect.details = Cause.ARGUMENT, [str(counts)]
    elif _RANDOM.fullmatch(name) and call.direction == "forward" and gap.mismatch != "nan":
        suspect.cause = Cause.RANDOM
    elif gap.mismatch == "integer" and (may_reorder_ties(call.op) or _has_float_error(pair)):
        suspect.cause = Cause.TIE
    elif is_boundary:
        return _lone_maker(pairs, index, gap, expected) or _unseen(suspect, f"the code inside {call.op}")
    elif gap.mismatch == "nan":
        suspect.cause = Cause.NAN
    elif earlier := _reordering(pairs, index):
        return earlier
    return suspect


def _has_float_error(pair: Pair) -> bool:
    return any(is_float(gap.bench.dtype) and (gap.error or not gap.is_exact) for gap in pair.inputs)


def blame_input(pairs: list[Pair], index: int, gap: Gap, expected: float) -> Suspect:
    call = pairs[index].target
    if suspect := _lone_maker(pairs, index, gap, expected) or _reordering(pairs, index):
        return suspect
    suspect = Suspect(Cause.INPUT, index, call, gap, expected, tensor=f"{gap.target.name} of {call.op}")
    is_first = not any(pair.target.direction == "forward" and _differentiates(pair.target) for pair in pairs[:index])
    if call.direction == "forward" and (is_first or (gap.target.requires_grad is False and not call.parent)):
        return suspect
    if call.direction == "forward" and not is_float(gap.target.dtype):
        made_integers = any(may_reorder_ties(pair.target.op) for pair in pairs[max(0, index - th.NEARBY_CALLS) : index])
        return dataclasses.replace(suspect, cause=Cause.TIE) if made_integers else suspect
    suspect.module = call.module.rpartition(".")[0] if call.is_module else None
    return _unseen(
        suspect, f"code that the dump leaves out, {'before' if call.direction == 'forward' else 'after'} {call.op},"
    )


def _unseen(suspect: Suspect, what: str) -> Suspect:
    return dataclasses.replace(suspect, cause=Cause.CODE, tensor="", message=f"{what} gives a different result")


def _differentiates(call: DumpedCall) -> bool:
    return any(is_float(tensor.dtype) and tensor.requires_grad is not False for tensor in call.outputs)


def _lone_maker(pairs: list[Pair], index: int, gap: Gap, expected: float) -> Suspect | None:
    """The first of the calls that only one dump has, and that lead to this tensor."""
    for side, tensor in ((1, gap.target), (0, gap.bench)):
        lone = [call for pair in pairs[max(0, index - th.NEARBY_CALLS) : index + 1] for call in pair.lone[side]]
        wanted, first = {tensor.key}, None
        for call in reversed(lone):
            if not call.is_module and not wanted.isdisjoint(output.key for output in call.outputs):
                wanted, first = wanted | {each.key for each in call.inputs}, call
        if first is not None:
            is_random = _RANDOM.fullmatch(canonical(first.op))
            cause = Cause.MISSING if not side else Cause.RANDOM if is_random else Cause.CODE
            return Suspect(cause, index, first, gap, expected, in_benchmark=not side)
    return None


def _reordering(pairs: list[Pair], index: int) -> Suspect | None:
    """Statistics cannot see swapped elements. Where all before had the same checksums, the first other one does."""
    if not any(gap.bits_differ for gap in pairs[index].inputs):
        return None
    gaps = ((n, gap) for n, pair in enumerate(pairs) for gap in pair.inputs + pair.parameters + pair.outputs)
    earlier, gap = next((n, gap) for n, gap in gaps if gap.bits_differ)
    pair = pairs[earlier]
    if gap.error or gap.bench.key != gap.target.key or index - earlier > th.NEARBY_CALLS:
        return None
    # Rounding would have changed some result in between, and not only the last.
    if any(0 < each.error < th.GROSS / 1e4 for pair in pairs[earlier:index] for each in pair.outputs):
        return None
    details = ["its statistics agree and its checksum does not, as with swapped elements"]
    if any(gap is output for output in pair.outputs):
        return Suspect(Cause.RESULT, earlier, pair.target, gap, details=details)
    cause = Cause.WEIGHT if gap.target.requires_grad else Cause.INPUT
    return Suspect(cause, earlier, pair.target, gap, details=details, tensor=f"{gap.target.name} of {pair.target.op}")
