"""msprobe's dumps: their files, and the loss scale by which one's gradients may be larger with no fault."""

from __future__ import annotations

import itertools
import math
import re
from typing import NamedTuple

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.errors import TrainprobeError
from trainprobe.formats.msprobe_dump import Dump, DumpedCall, find_dumps

_SCALING = re.compile(r"(?i)scaler|loss_?scal|scaled?_?loss|grad_?scale")
_UNSCALING = re.compile(r"(?i)unscale|update_scale|all_?finite|float_?status")


class LossScale(NamedTuple):
    ratio: float = 1.0  # the target's over the benchmark's
    is_proven: bool = True


def dump_files(path: str) -> dict[tuple[int, int], str]:
    """Each dump.json, by step and rank."""
    if not (found := find_dumps(path)):
        raise TrainprobeError(f"{path} holds no dump.json; name msprobe's dump_path, or a step or rank in it")
    return found


def take_out_scaling(dump: Dump) -> float | None:
    """Remove the calls by which a scaler multiplies the loss, and give its scale. None if the dump shows none."""
    forward = itertools.takewhile(lambda call: call.direction == "forward", dump.calls)
    first = next((call for call in forward if _scale_of(call)), None)
    if first is None:
        return None
    place = first.op, first.file, first.line
    names = {call.name for call in dump.calls if (call.op, call.file, call.line) == place and _scale_of(call)}
    dump.calls = [call for call in dump.calls if call.forward not in names]
    return _scale_of(first)


def _scale_of(call: DumpedCall) -> float | None:
    is_product = canonical(call.op) == "mul" or "grad_scale" in call.op
    if not (is_product and call.direction == "forward" and (call.in_optimizer or _SCALING.search(call.source))):
        return None
    if len(call.outputs) != 1 or any(tensor.size != 1 for tensor in call.inputs + call.outputs):
        return None
    numbers = [value for value in call.args.values() if type(value) in (int, float)]
    constants = numbers + [tensor.max for tensor in call.inputs if tensor.requires_grad is not True and tensor.max]
    # Where the dump does not say which operand is the loss, the scale is the whole number.
    return next((float(value) for value in constants if 1 <= value < 2**64 and value == int(value)), None)


def relative_scale(
    dumps: tuple[Dump, Dump], scales: list[float | None], pairs: list[tuple[DumpedCall, DumpedCall]]
) -> LossScale:
    shown, seen = (scales[1] or 1.0) / (scales[0] or 1.0), _first_ratio(pairs)
    if None not in scales or seen is None or math.isclose(seen, shown, rel_tol=th.ALIKE):
        return LossScale(shown)
    # What is left may be the scale of a dump that does not show it, if that dump's gradients are the larger.
    power = math.log2(seen / shown)
    larger, ratio = int(power > 0), shown * 2.0 ** round(power)
    if abs(power - round(power)) > th.POWER_OF_TWO or scales[larger] is not None:
        return LossScale(shown)
    calls = dumps[larger].calls
    if any(_UNSCALING.search(call.op) for call in calls):
        return LossScale(ratio)
    has_float16 = any(tensor.dtype == "float16" for call in calls for tensor in call.outputs)
    is_large = 2.0 ** abs(round(power)) >= th.SMALLEST_UNPROVEN_SCALE or scales[1 - larger] is not None
    return LossScale(ratio, is_proven=False) if has_float16 and is_large else LossScale(shown)


def _first_ratio(pairs: list[tuple[DumpedCall, DumpedCall]]) -> float | None:
    for ours, theirs in pairs:
        if theirs.direction == "backward" and ours.inputs and theirs.inputs:
            a, b = ours.inputs[0].norm or 0.0, theirs.inputs[0].norm or 0.0
            return b / a if 1e-30 < a < 1e30 and 1e-30 < b < 1e30 else None
    return None
