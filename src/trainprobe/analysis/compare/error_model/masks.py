"""Large finite masks. A fill value such as -1e4 makes all of a tensor's norm and rounding, and none of its softmax."""

from __future__ import annotations

from typing import NamedTuple

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.steps.step import Step, parse_arguments


class Scores(NamedTuple):
    """What a masked tensor holds where it is not masked: `tensor` times `factor`."""

    tensor: int
    factor: float = 1.0


def before_masking(step: Step, masked: int) -> Scores | None:
    """None if the tensor holds no mask."""
    calls, tensors = step.calls, step.tensors
    found, current, factor = None, masked, 1.0
    for _ in range(th.CALLS_AFTER_MASK):
        call = tensors.call[current]
        if call < 0 or tensors.absmax[current] < th.SMALLEST_FILL:
            break
        kind, floats = family(calls.op[call]), [t for t in calls.inputs[call] if is_float(tensors.dtype[t])]
        inputs = [t for t in floats if tensors.size[t] == tensors.size[masked] and t < current]
        other = parse_arguments(calls.args[call]).get("other")
        is_scaling = canonical(calls.op[call]) in ("mul", "div") and len(floats) == 1
        if is_scaling and isinstance(other, int | float) and other:
            factor *= abs(other if kind.multiplies else 1 / other)
        elif not (kind.adds or kind.rearranges or kind.has_kink):
            break
        if not inputs:
            break
        fill, current = tensors.absmax[current], min(inputs, key=tensors.absmax.__getitem__)
        is_fill = kind.rearranges or fill >= th.SURE_FILL or any(is_plain_mask(step, t) for t in floats)
        if is_fill and (kind.adds or kind.rearranges) and fill > th.FILL_OVER_SCORES * tensors.absmax[current]:
            found = Scores(current, factor)
    return found


def is_plain_mask(step: Step, tensor: int) -> bool:
    """Nothing but zeros and a fill value, or the sum of two such masks."""
    tensors = step.tensors
    if tensors.requires_grad[tensor] or tensors.absmax[tensor] < th.SMALLEST_FILL:
        return False
    quarters = 4 * (tensors.norm[tensor] / tensors.absmax[tensor]) ** 2
    return bool(tensors.absmax[tensor] >= th.SURE_FILL or abs(quarters - round(quarters)) < 1e-5 * quarters)
