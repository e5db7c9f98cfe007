"""One run's half of a comparison: its tensors' errors, measured or predicted."""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Callable, Iterable, Sequence

from trainprobe.analysis.compare.error_model.gradient_propagation import Crossings
from trainprobe.analysis.compare.error_model.operators import Family, family
from trainprobe.analysis.compare.error_model.precision import Precision
from trainprobe.analysis.compare.error_model.rules import EXACT, ONLY_MOVE, Rules
from trainprobe.analysis.compare.error_model.terms import UNBOUNDED, Allowance, Term
from trainprobe.numerics.dtypes import FLOAT32, unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step

_UNMEASURED = -1.0
_SLACK_PER_CALL = 1.01  # an estimate that rests on another is less sure
_FEW_ELEMENTS = 0.25  # the largest element's share of the norm, past which that says little about the others
_SHORT_MODULE = 24  # calls; a norm or an activation has fewer
_WITHIN_A_MODULE = 1.2  # times the relative error at its ends
_OUTLIER = 4.0  # times the root mean square
_BOUNDLESS = 1e100  # bounds multiply along a region, and must not overflow


class Side:
    def __init__(self, step: Step, precision: Precision, partner: Sequence[int], *, is_benchmark: bool) -> None:
        self.is_benchmark = is_benchmark
        self.name = "benchmark" if is_benchmark else "target"
        self.step = step
        self.calls = step.calls
        self.tensors = step.tensors
        self.partner = partner  # by call: its counterpart in the other run, or -1
        self.measure_source: Callable[[int], None] = lambda tensor: None
        self.precision = precision
        self._measured = array.array("d", [_UNMEASURED]) * step.tensors.count
        self._predicted: dict[int, Allowance] = {}
        self._bulk: dict[int, float] = {}
        self.low_rank: set[int] = set()
        self.guessed: set[int] = set()  # predicted through code that has no rule
        self.accounted = bytearray(step.calls.count)  # by call: judged, itself or at its region's boundary
        self.blamed: set[int] = set()  # calls known to be wrong; their gradients are no news
        self.origins: set[int] = set()
        self._rules = Rules(self)

    @functools.cached_property
    def last_inside(self) -> dict[int, int]:
        """By module call."""
        last: dict[int, int] = {}
        for call in reversed(range(self.calls.count)):
            if (parent := self.calls.parent[call]) >= 0:
                last[parent] = max(last.get(parent, 0), last.get(call, call))
        return last

    @functools.cached_property
    def updates(self) -> dict[str, int]:
        """By the weight's name."""
        calls = self.calls
        return {calls.output_names[call][0]: call for call, kind in enumerate(calls.kind) if kind == Kind.UPDATE}

    @functools.cached_property
    def trained(self) -> dict[str, int]:
        """Each weight that takes a gradient, as it was first read."""
        tensors, found = self.tensors, dict[str, int]()
        for tensor, name in enumerate(tensors.name):
            if name and tensors.role[tensor] is Role.PARAMETER and tensors.requires_grad[tensor]:
                found.setdefault(name, tensor)
        return found

    def is_measured(self, tensor: int) -> bool:
        return self._measured[tensor] != _UNMEASURED

    def set_error(self, tensor: int, error: float) -> None:
        self._measured[tensor] = max(self._measured[tensor], error)
        self._note_bulk(tensor)

    def _note_bulk(self, tensor: int) -> None:
        """That a few large elements agree may be luck. The others keep the relative error that came in."""
        term, call = self.term(tensor, ""), self.tensors.call[tensor]
        is_few = term.peak > _FEW_ELEMENTS and term.crest > _OUTLIER
        # In a gradient, the large elements are those with the large errors.
        is_forward = call >= 0 and self.calls.phase[call] != Phase.BACKWARD
        if (is_few or (term.unevenness > 1 and is_forward)) and call >= 0 and term.norm:
            inputs = (self.term(n, "") for n in self.calls.inputs[call] if not self.tensors.name[n])
            came_in = max((each.relative for each in inputs if each.relative < 1), default=0.0)  # not of pure noise
            self._bulk[tensor] = came_in if is_few else min(came_in, term.unevenness**2 * term.error / term.norm)

    def narrow(self, module: int) -> None:
        """Once a norm's or an activation's result is measured, it bounds what was estimated for the tensors in it."""
        calls, tensors = self.calls, self.tensors
        ends = [*calls.inputs[module][:1], *calls.outputs[module][:1]]
        inside = range(module + 1, self.last_inside.get(module, module) + 1)
        if len(ends) < 2 or len(inside) > _SHORT_MODULE or len({tensors.shape[n] for n in ends}) > 1:
            return
        if not all(tensors.norm[n] and self.is_measured(n) for n in ends) or ends[0] == ends[1]:
            return
        if any(tensors.name[n] and len(tensors.shape[n]) > 1 for call in inside for n in calls.inputs[call]):
            return
        limit = _WITHIN_A_MODULE * max(self.error(n) / tensors.norm[n] for n in ends)
        for tensor in (*ends, *(n for call in inside for n in calls.outputs[call])):
            if tensor in self._bulk:
                self._bulk[tensor] = min(self._bulk[tensor], limit)
            if tensor in self._predicted:
                likely, slack = self._predicted[tensor]
                most = math.hypot(limit, 2 * unit(tensors.dtype[tensor])) * tensors.norm[tensor]
                self._predicted[tensor] = Allowance(min(likely, most), slack)

    def error(self, tensor: int) -> float:
        measured = self._measured[tensor]
        return self._predicted.get(tensor, EXACT).likely if measured == _UNMEASURED else measured

    def allowance(self, tensor: int) -> Allowance:
        measured = self._measured[tensor]
        return self._predicted.get(tensor, EXACT) if measured == _UNMEASURED else Allowance(measured)

    def relative_error(self, tensors: Iterable[int]) -> float:
        """The largest among the tensors. A bias that is all noise does not count."""
        norm, shape, name = self.tensors.norm, self.tensors.shape, self.tensors.name
        errors = (self.error(t) / norm[t] for t in tensors if norm[t] and not (name[t] and len(shape[t]) < 2))
        return max(errors, default=0.0)

    def dtypes(self, tensors: Iterable[int]) -> list[str]:
        return [self.tensors.dtype[tensor] for tensor in tensors]

    def reads(self, call: int) -> Sequence[int]:
        """A backward call also reads what its forward call took and made."""
        calls = self.calls
        forward = calls.forward[call]
        if forward < 0 or calls.kind[call] == Kind.SUM:
            return calls.inputs[call]
        return [*calls.inputs[call], *calls.inputs[forward], *calls.outputs[forward]]

    def region(self, tensors: Iterable[int], *, skip_predicted: bool = False) -> list[int]:
        """The calls between these tensors and the measured ones before them, in order."""
        found: set[int] = set()
        stack = list(tensors)
        while stack:
            tensor = stack.pop()
            if self.is_measured(tensor) or (skip_predicted and tensor in self._predicted):
                continue
            call = self.tensors.call[tensor]
            if call < 0:
                self.measure_source(tensor)
            elif call not in found:
                found.add(call)
                stack += self.reads(call)
        return sorted(found)

    def predict(self, tensors: Iterable[int], coarsest: float = math.inf) -> list[int]:
        """Carry the errors through calls that the other run lacks. None may round worse than `coarsest`."""
        region = self.region(tensors, skip_predicted=True)
        for call in region:
            outputs = self.calls.outputs[call]
            rounding = min(coarsest, max(map(unit, self.dtypes(outputs)), default=FLOAT32))
            computes = family(self.calls.op[call]) not in ONLY_MOVE
            is_guess = self._has_no_rule(call) or any(tensor in self.guessed for tensor in self._sources(call))
            if not computes and self.dtypes(outputs[:1]) == self.dtypes(self.calls.inputs[call][:1]):
                rounding = 0.0
            for tensor, (likely, slack) in zip(outputs, self.explain(call, rounding), strict=True):
                if self.tensors.call[tensor] == call and not self.is_measured(tensor):
                    # Most rules scale with a result's norm, which an unread result lacks.
                    is_blind = not likely and self.tensors.role[tensor] is Role.UNREAD
                    inherits = is_blind and any(map(self.error, self.reads(call)))
                    slack = min(_BOUNDLESS, slack * (_SLACK_PER_CALL if computes else 1.0))
                    self._predicted[tensor] = UNBOUNDED if inherits else Allowance(likely, slack)
                    self._note_bulk(tensor)
                    if is_guess:
                        self.guessed.add(tensor)
        return region

    def _has_no_rule(self, call: int) -> bool:
        calls = self.calls
        is_own_code = calls.kind[call] in (Kind.FUNCTION, Kind.OPAQUE) and family(calls.op[call]) is Family.OTHER
        return is_own_code and not self.returned_results(call)

    def returned_results(self, call: int) -> list[int]:
        """What a custom function returns, if the calls that were seen inside it made all of that."""
        calls, sketch = self.calls, self.tensors.sketch
        if calls.kind[call] != Kind.FUNCTION or calls.phase[call] != Phase.FORWARD:
            return []
        named = zip(calls.input_names[call], calls.inputs[call], strict=False)
        results, outputs = [tensor for name, tensor in named if name.startswith("result.")], calls.outputs[call]
        is_seen = len(results) == len(outputs) and (sketch[results] == sketch[list(outputs)]).all()
        return results if is_seen else []

    def assume(self, parts: Sequence[int], allowance: Allowance) -> None:
        """The other run's code gives a better estimate for the sum of these tensors."""
        for tensor in parts:
            self._predicted[tensor] = allowance if tensor == parts[-1] else EXACT
            self.guessed.discard(tensor)

    def _sources(self, call: int) -> list[int]:
        return [tensor for tensor in self.reads(call) if not self.is_measured(tensor)]

    def term(self, tensor: int, name: str) -> Term:
        tensors = self.tensors
        return Term(
            name,
            self.error(tensor),
            tensors.norm[tensor],
            tensors.absmax[tensor],
            tensors.size[tensor] or 1,
            tensors.shape[tensor],
            tensors.role[tensor] is Role.PARAMETER,
            self._bulk.get(tensor, 0.0),
            tensor in self.low_rank,
        )

    def explain(self, call: int, rounding: float, crossings: Crossings = Crossings.UNKNOWN) -> list[Allowance]:
        """For each output, the error that the inputs' errors and rounding account for."""
        reads = self.reads(call)
        if any(self.error(tensor) > _BOUNDLESS for tensor in reads):
            return [UNBOUNDED] * len(self.calls.outputs[call])
        if results := self.returned_results(call):
            return list(map(self.allowance, results))
        inherited = max((self.allowance(tensor).slack for tensor in reads), default=1.0)
        return [
            Allowance(likely, max(slack, inherited)) for likely, slack in self._rules.apply(call, rounding, crossings)
        ]

    @functools.cached_property
    def error_of_all_gradients(self) -> float:
        calls = self.calls
        gradients = [calls.outputs[call][0] for call, kind in enumerate(calls.kind) if kind == Kind.GRADIENT]
        norm = math.hypot(*(self.tensors.norm[tensor] for tensor in gradients))
        return math.hypot(*map(self.error, gradients)) / norm if norm else 0.0
