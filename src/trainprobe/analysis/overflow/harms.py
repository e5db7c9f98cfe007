"""What the non-finite values of one step got to, and whether a loss scaler kept them from the weights."""

from __future__ import annotations

import collections
import dataclasses
import re

import numpy as np

from trainprobe.analysis.overflow.flow import Flow
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Attempt, Harm, Harmed, Mask, Taint
from trainprobe.findings import Finding
from trainprobe.store.run.schema import Kind, Phase, Role

_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)$")
MINDSPORE_SCALING = "mindspore.jit(_grad_scale_map)"  # of the scalers in mindspore.amp
_LEAST_SCALE = 4.0  # a smaller factor is the weight of a term
SATURATED = "saturated"
_FILL = 1e4  # an argument this large is a mask's value, or a bound


@dataclasses.dataclass
class _Pass:
    """A backward pass."""

    scale: float | None
    overflow: Harm | None = None


def bounds_by_update(reading: Reading) -> dict[int, list[int]]:
    """The least and greatest values that each update left: in its weight, then in each state."""
    found = collections.defaultdict(list)
    for tensor, (role, call) in enumerate(zip(reading.tensors.role, reading.tensors.call, strict=True)):
        if role is Role.SAMPLE and call >= 0 and tensor not in reading.calls.outputs[call]:
            found[call].append(tensor)
    return found


def state_samples(reading: Reading, update: int) -> dict[str, int]:
    """Of the states that the update began with."""
    samples = {name[7:]: t for name, t in reading.named_inputs(update).items() if name.startswith("sample.")}
    return {name: tensor for name, tensor in samples.items() if name not in ("weight", "gradient")}


class Harms:
    def __init__(self, flow: Flow, *, is_alone: bool) -> None:
        self._flow, self._reading, self._taints = flow, flow.reading, flow.taints
        self._is_alone = is_alone
        self._passes: list[_Pass] = []
        self._bounds = bounds_by_update(flow.reading) if flow.reading.non_finite else {}
        self._is_updated = self._is_applied = False
        self.found: list[Harm] = []
        self.attempts: list[Attempt] = []
        calls = flow.reading.calls
        for call, kind in enumerate(calls.kind):
            if kind == Kind.LOSS:
                self._loss(call)
            elif kind == Kind.GRADIENT:
                for name, tensor in zip(calls.output_names[call], calls.outputs[call], strict=False):
                    self._gradient(tensor, name if name != "grad" else "an input")
            elif kind == Kind.UPDATE:
                self._update(call)
        self._weights()
        self._settle_gradients()
        if self._taints and not self.found:
            self._dead_ends()
        self.found.sort(key=lambda harm: list(Harmed).index(harm.what))

    def _harm(self, what: Harmed, name: str, taint: Taint) -> Harm:
        return Harm(what, name, self._reading.number, self._reading.rank, taint)

    def _loss(self, call: int) -> None:
        reading = self._reading
        scale, scaled_by = self._scale(call)
        self._passes.append(_Pass(scale))
        for loss in reading.calls.inputs[call]:
            # A pipeline's stage starts from its output, whose infinities the next stage may mask away.
            if (taint := self._taints.get(loss)) is not None and (reading.tensors.size[loss] == 1 or self._is_alone):
                if taint.start.step == reading.number and taint.start.call in scaled_by:
                    self._gradient(loss, "the loss")
                else:
                    self.found.append(self._harm(Harmed.LOSS, "", taint))

    def _scale(self, call: int) -> tuple[float | None, list[int]]:
        """The loss scale of a backward pass, and the calls that applied it. Only GradScaler's is on record."""
        reading, tensors = self._reading, self._reading.tensors
        if reading.scale is not None or not reading.calls.inputs[call]:
            return reading.scale, []
        for seed in reading.calls.outputs[call][:1]:
            if tensors.size[seed] == 1 and (reading.peak(seed) > 1 or reading.step.update_skipped):
                return reading.peak(seed) or None, []
        maker, applied = tensors.call[reading.calls.inputs[call][0]], list[int]()
        if maker >= 0 and reading.calls.op[maker] == MINDSPORE_SCALING and reading.inputs(maker):
            return reading.peak(reading.inputs(maker)[0]), [maker]
        while maker >= 0 and reading.name(maker) in ("mul", "div", "to") and len(applied) < 4:
            applied.append(maker)
            inputs = sorted(reading.inputs(maker), key=lambda tensor: tensors.requires_grad[tensor])
            factors = [*reading.numbers(maker), *(reading.peak(t) for t in inputs[:-1] if tensors.size[t] == 1)]
            if reading.name(maker) == "mul" and factors and factors[0] >= _LEAST_SCALE:
                return float(factors[0]), applied
            maker = tensors.call[inputs[-1]] if inputs else -1
        return None, []

    def _gradient(self, tensor: int, name: str) -> None:
        if tensor in self._taints:
            self._passes = self._passes or [_Pass(self._reading.scale)]
            harm, known = self._harm(Harmed.GRADIENT, name, self._taints[tensor]), self._passes[-1].overflow
            self._passes[-1].overflow = min(known or harm, harm, key=lambda found: found.taint.start)

    def _update(self, call: int) -> None:
        reading, inputs = self._reading, self._reading.named_inputs(call)
        self._is_updated = True
        if not reading.non_finite or "weight" not in inputs or not reading.calls.outputs[call]:
            return
        weight, gradient = inputs["weight"], inputs.get("gradient", -1)
        name = reading.tensors.name[weight]
        self._gradient(gradient, name)
        # Runs from before bounds were kept have only the update's sample.
        after, *states = self._bounds.get(call) or reading.calls.outputs[call][:1]
        if weight in reading.non_finite and not self._bounds:
            return
        spoilt = [(Harmed.STATE, state) for state in states if state in reading.non_finite]
        if after in reading.non_finite and (weight not in reading.non_finite or reading.has_nan(after)):
            spoilt.insert(0, (Harmed.WEIGHT, after))
        if not spoilt:
            return
        what, tensor = spoilt[0]
        self._is_applied |= gradient in self._taints
        taint = self._taints.get(gradient) or self._taints.get(weight) or self._older_state(call, states)
        self.found.append(self._harm(what, name, taint or Taint(self._flow.birth(call, tensor))))

    def _older_state(self, call: int, states: list[int]) -> Taint | None:
        """An average of finite values is never NaN, and overflows only if the gradient's square does."""
        reading = self._reading
        gradient = reading.named_inputs(call).get("gradient", -1)
        is_tame = gradient >= 0 and bool(reading.floats([gradient])) and reading.peak(gradient) < 255
        for place, (name, sample) in enumerate(state_samples(reading, call).items()):
            is_average = name.startswith("exp_avg") or name in ("momentum_buffer", "square_avg")
            is_spoilt = is_tame and is_average and any(t in reading.non_finite for t in states[place : place + 1])
            if sample in reading.non_finite or is_spoilt:
                return Taint(self._flow.birth(call, sample, is_given=True))
        return None

    def _weights(self) -> None:
        """A weight may hold -inf on purpose, as a CRF's forbidden transitions do, but never NaN."""
        reading, tensors = self._reading, self._reading.tensors
        for tensor in reading.non_finite & self._taints.keys():
            name, taint = tensors.name[tensor], self._taints[tensor]
            if _STATISTIC.search(name):
                self.found.append(self._harm(Harmed.STATISTIC, name, taint))
            elif tensors.role[tensor] is Role.PARAMETER and (reading.has_nan(tensor) or taint.mask is Mask.NO):
                self.found.append(self._harm(Harmed.WEIGHT, name, taint))

    def _settle_gradients(self) -> None:
        """Non-finite gradients are a fault, unless their loss was scaled and the update left out."""
        reading, passes = self._reading, self._passes
        overflows = [one.overflow for one in passes if one.overflow is not None]
        if reading.step.update_skipped or reading.scale is not None:
            if not overflows and reading.step.update_skipped and self._flow.latest_gradient is not None:
                overflows = [self._harm(Harmed.GRADIENT, "a weight", self._flow.latest_gradient)]
            if self._is_applied:
                self.found += overflows
            is_skipped = reading.step.update_skipped or (bool(overflows) and not self._is_applied)
            scale = passes[-1].scale if passes else None
            self.attempts.append(Attempt(reading.number, is_skipped, scale, next(iter(overflows), None)))
            return
        # The script has a scaler of its own, if any: an update that it leaves out ends no step.
        for one in passes:
            if one.overflow is not None and not self._is_applied and (one.scale or self._hides_scale(one.overflow)):
                self.attempts.append(Attempt(reading.number, True, one.scale, one.overflow))
            elif one.overflow is not None:
                self.found.append(one.overflow)
        if self._is_updated:
            self.attempts.append(Attempt(reading.number, False))

    def _hides_scale(self, overflow: Harm) -> bool:
        """At module level the script's product with its scale is not seen, only that it tried again."""
        reading, start = self._reading, overflow.taint.start
        is_retried = reading.step.level == "module" and self._is_updated and len(self._passes) > 1
        return is_retried and start.step == reading.number and "float16" in reading.tensors.dtype

    def _dead_ends(self) -> None:
        """Where no backward pass follows: in an evaluation, or if the script looks at its loss and gives up."""
        reading, calls, tensors = self._reading, self._reading.calls, self._reading.tensors
        differentiated = {calls.micro_step[call] for call in range(calls.count) if reading.is_backward(call)}
        used, returned = set[int](), set[int]()
        for call in range(calls.count):
            if calls.kind[call] == Kind.MODULE:
                returned.update(calls.outputs[call] if calls.parent[call] < 0 else ())
            elif reading.floats(reading.results(call)) or calls.kind[call] in (Kind.COLLECTIVE, Kind.LOSS):
                used.update(calls.inputs[call])
        # A script that stops at a NaN has often made a copy of it first, to look at.
        for tensor in sorted(reading.non_finite & self._taints.keys() - used, reverse=True):
            taint, call = self._taints[tensor], tensors.call[tensor]
            if taint.mask is not Mask.NO or call < 0 or calls.phase[call] != Phase.FORWARD:
                continue
            if calls.micro_step[call] in differentiated:
                continue
            start = taint.start
            is_from_model = start.is_given or start.step != reading.number or calls.parent[start.call] >= 0
            is_trained_on = tensors.requires_grad[tensor] or (is_from_model or tensors.requires_grad[start.tensor])
            if (tensor in returned or calls.parent[call] < 0) and is_trained_on:
                what = Harmed.LOSS if tensors.size[tensor] == 1 else Harmed.OUTPUT
                self.found.append(self._harm(what, "", taint))
            elif not reading.step.complete and not self.found:
                self.found.append(self._harm(Harmed.LAST_CALL, "", taint))


def first_saturation(reading: Reading) -> Finding | None:
    """The first call that reaches the limit from inputs that are not there. A skipped update has done no harm.

    In its saturation mode, Ascend gives float16's largest value where others give an infinity.
    """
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
            return Finding("warning", SATURATED, message, advice, reading.rank, reading.number, *place)
    return None
