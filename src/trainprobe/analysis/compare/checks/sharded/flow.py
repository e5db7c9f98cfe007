"""Carrying errors, and suspicions, along the reference's calls from one boundary to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical, may_reorder_ties
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.common.module_paths import common_module
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step

_ROUTING = ("topk", "sort", "argsort", "nonzero", "index_select", "masked_select", "index_add", "index_copy")


@dataclasses.dataclass(frozen=True)
class Trace:
    """What has gone into a tensor since the last boundaries that agreed."""

    suspects: frozenset[int] = frozenset()  # differences that may or may not matter
    sums: frozenset[str] = frozenset()  # the modules that left a sum spread over the ranks
    module: str | None = None  # the innermost that holds all the calls that computed
    is_routed: bool = False  # rows have been sorted or picked, as on their way to experts
    chance: int = -1  # a call that draws random numbers, or that may have met a near tie

    def __or__(self, other: Trace) -> Trace:
        if other is NOTHING or self is NOTHING:
            return self if other is NOTHING else other
        modules = [module for module in (self.module, other.module) if module is not None]
        module = common_module(modules) if modules else None
        is_routed, chance = self.is_routed or other.is_routed, max(self.chance, other.chance)
        return Trace(self.suspects | other.suspects, self.sums | other.sums, module, is_routed, chance)


NOTHING = Trace()


class Flow:
    def __init__(self, step: Step, precision: Precision) -> None:
        self.side = Side(step, precision, [-1] * step.calls.count, is_benchmark=True)
        self._traces: dict[int, Trace] = {}

    def reach(self, tensors: Sequence[int]) -> tuple[float, Trace]:
        """The error that the earlier boundaries and rounding explain in the tensors' sum, and its history."""
        side, calls = self.side, self.side.calls
        for call in side.predict(tensors):
            trace = self._own_trace(call)
            for tensor in calls.inputs[call]:
                trace |= self._traces.get(tensor, NOTHING)
            for tensor in side.reads(call)[len(calls.inputs[call]) :]:  # what a backward call saved
                trace |= Trace(self._traces.get(tensor, NOTHING).suspects)
            for tensor in calls.outputs[call]:
                if side.tensors.call[tensor] == call and not side.is_measured(tensor):
                    self._traces[tensor] = self._handed_on(call, tensor, trace)
        trace = NOTHING
        for tensor in tensors:
            trace |= self._traces.get(tensor, NOTHING)
        return sum(side.allowance(tensor).widest for tensor in tensors), trace

    def _handed_on(self, call: int, result: int, trace: Trace) -> Trace:
        """A custom function that returns one input, as when it attaches a loss, clears no suspect in the others."""
        calls, bits = self.side.calls, self.side.tensors.bit_digest
        if trace.suspects and calls.kind[call] == Kind.FUNCTION and calls.phase[call] == Phase.FORWARD:
            for tensor in calls.inputs[call]:
                if bits[tensor] == bits[result] != 0:
                    return dataclasses.replace(trace, suspects=self._traces.get(tensor, NOTHING).suspects)
        return trace

    def _own_trace(self, call: int) -> Trace:
        side, calls = self.side, self.side.calls
        inputs, op = calls.inputs[call], calls.op[call]
        elements = max((side.tensors.size[tensor] for tensor in inputs), default=0)
        may_tie = may_reorder_ties(op) and calls.phase[call] == Phase.FORWARD
        is_chance = calls.random_state[call] or (may_tie and side.relative_error(inputs) * elements > th.EXPECTED_TIES)
        computes = calls.kind[call] not in (Kind.SUM, Kind.ALIAS) and not family(op).rearranges
        is_model = calls.phase[call] == Phase.BACKWARD or any(
            side.tensors.requires_grad[n] for n in calls.outputs[call]
        )
        module, is_routed = calls.module[call] if computes and is_model else None, canonical(op) in _ROUTING
        if module is None and not (is_chance or is_routed):
            return NOTHING
        return Trace(module=module, is_routed=is_routed, chance=call if is_chance else -1)

    def settle(self, tensors: Sequence[int], error: float | None, trace: Trace) -> None:
        """A boundary has been judged. With no `error`, the prediction stands."""
        for tensor in tensors:
            if error is not None and not self.side.is_measured(tensor):
                self.side.set_error(tensor, error)
            self._traces[tensor] = trace
