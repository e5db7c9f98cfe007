"""A recorded step, asked about its non-finite values and its magnitudes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.numerics.dtypes import is_float, largest
from trainprobe.numerics.fingerprint import extreme_limit
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step, parse_arguments


class Reading:
    def __init__(self, rank: int, number: int, folder: Folder) -> None:
        self.rank, self.number = rank, number
        self.step = step = Step(folder)
        self.calls, self.tensors = step.calls, step.tensors
        counts = np.asarray(self.tensors.nans) + np.asarray(self.tensors.infs)
        self.non_finite: set[int] = set(np.flatnonzero(counts).tolist())
        # GradScaler's. It has been taken out of the gradients' fingerprints.
        self.scale = None if step.marker["loss_scale"] is None else step.loss_scale

    def name(self, call: int) -> str:
        return canonical(self.calls.op[call])

    def arguments(self, call: int) -> dict[str, Any]:
        return parse_arguments(self.calls.args[self.forward_of(call)])

    def numbers(self, call: int) -> list[float]:
        """The call's arguments that are numbers."""
        return [value for value in self.arguments(call).values() if type(value) in (int, float)]

    def is_backward(self, call: int) -> bool:
        return self.calls.phase[call] == Phase.BACKWARD or self.calls.kind[call] == Kind.LOSS

    def forward_of(self, call: int) -> int:
        return int(self.calls.forward[call]) if self.calls.forward[call] >= 0 else call

    def named_inputs(self, call: int) -> dict[str, int]:
        return dict(zip(self.calls.input_names[call], self.calls.inputs[call], strict=False))

    def inputs(self, call: int) -> list[int]:
        """Those whose values the call uses."""
        skipped = {Kind.GRADIENT: 1, Kind.LOSS: None}.get(self.calls.kind[call], 0)
        return [] if skipped is None else list(self.calls.inputs[call][skipped:])

    def results(self, call: int) -> list[int]:
        """Without the outputs that are only handed on."""
        return [tensor for tensor in self.calls.outputs[call] if self.tensors.call[tensor] == call]

    def floats(self, tensors: Iterable[int]) -> list[int]:
        return [t for t in tensors if is_float(self.tensors.dtype[t]) and self.tensors.role[t] is not Role.UNREAD]

    def has_nan(self, tensor: int) -> bool:
        return bool(self.tensors.nans[tensor])

    def has_inf(self, tensor: int) -> bool:
        return bool(self.tensors.infs[tensor])

    def share(self, tensor: int) -> float:
        """Of its elements, those that are not finite."""
        return float(self.tensors.nans[tensor] + self.tensors.infs[tensor]) / max(1, self.tensors.size[tensor])

    def content(self, tensor: int) -> tuple[int, float, float]:
        """Tells a non-finite tensor again, in another step or on another rank."""
        return self.tensors.size[tensor], self.tensors.nans[tensor], self.tensors.infs[tensor]

    def is_filled_like_a_mask(self, tensor: int) -> bool:
        """Zeros, and otherwise only infinities or the dtype's extremes."""
        is_special = self.has_inf(tensor) or self.tensors.extremes[tensor]
        return bool(is_special) and not self.has_nan(tensor) and not self.tensors.absmax[tensor]

    def peak(self, tensor: int) -> float:
        """The largest finite magnitude, as the job had it. Of extreme values, only a lower bound is known."""
        tensors, call = self.tensors, self.tensors.call[tensor]
        if tensors.extremes[tensor]:
            return extreme_limit(largest(tensors.dtype[tensor]))
        is_scaled = self.scale and call >= 0 and self.calls.phase[call] in (Phase.BACKWARD, Phase.COMMUNICATION)
        peak = float(tensors.absmax[tensor]) * (self.scale or 1.0 if is_scaled else 1.0)
        return peak if math.isfinite(peak) else 0.0

    def narrowest(self, call: int) -> str:
        """The dtype with the least range among those that the call works in."""
        calls, forward = self.calls, self.forward_of(call)
        used = [*calls.inputs[call], *calls.outputs[call], *calls.inputs[forward], *calls.outputs[forward]]
        dtypes = [self.tensors.dtype[tensor] for tensor in self.floats(used)]
        if calls.kind[call] == Kind.OPAQUE and self.step.autocast == "float16":
            dtypes.append("float16")
        return min(dtypes, key=largest, default="float32")

    def phase(self, call: int) -> str:
        """As findings name it."""
        is_backward = self.is_backward(call) or self.calls.phase[call] == Phase.RECOMPUTE
        return Phase.BACKWARD if is_backward else self.calls.phase[call]

    def describe(self, call: int) -> str:
        calls = self.calls
        text = f"the backward pass of {calls.op[call]}" if calls.phase[call] == Phase.BACKWARD else calls.op[call]
        text += f" in {calls.module[call]}" if calls.module[call] else ""
        return text + (f" ({os.path.basename(calls.file[call])}:{calls.line[call]})" if calls.file[call] else "")

    def largest_input(self, call: int) -> int:
        """-1 if the call has no input but masks."""
        inputs = self.calls.inputs[call][1:2] if self.calls.kind[call] == Kind.UPDATE else self.inputs(call)
        values = [
            tensor
            for tensor in self.floats(inputs)
            if self.tensors.role[tensor] is not Role.SAMPLE and not self.is_filled_like_a_mask(tensor)
        ]
        return max(values, key=self.peak, default=-1)
