"""In its saturation mode, Ascend gives float16's largest value where others give an infinity."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.overflow.reading import Reading
from trainprobe.findings import Finding
from trainprobe.store.run.schema import Kind

CODE = "saturated"
_FILL = 1e4  # an argument this large is a mask's value, or a bound


def first_saturation(reading: Reading) -> Finding | None:
    """The first call that reaches the limit from inputs that are not there. A skipped update has done no harm."""
    tensors, calls = reading.tensors, reading.calls
    if reading.step.device != "npu":
        return None
    for tensor in np.flatnonzero(tensors.extremes).tolist():
        call = tensors.call[tensor]
        if call < 0 or tensors.dtype[tensor] != "float16" or tensors.infs[tensor] or calls.kind[call] == Kind.ALIAS:
            continue
        inputs = reading.floats(reading.inputs(call))
        is_given = any(tensors.extremes[n] or tensors.infs[n] for n in inputs)
        is_filled = reading.is_filled_like_a_mask(tensor) or any(abs(n) >= _FILL for n in reading.numbers(call))
        is_skipped = reading.step.update_skipped and reading.is_backward(call)
        if inputs and not (is_given or is_filled or is_skipped):
            message = (
                f"{reading.describe(call)} puts {tensors.extremes[tensor]:.0f} values at the limit of float16; "
                "on a device that saturates, that is an overflow"
            )
            advice = "Compute this call in float32, or record with INF_NAN_MODE_ENABLE=1 if the chip has that mode."
            place = calls.module[call], calls.op[call], calls.file[call], calls.line[call]
            return Finding("warning", CODE, message, advice, reading.rank, reading.number, *place)
    return None
