"""One run's half of a comparison: its tensors' errors, measured or predicted."""

from __future__ import annotations

import array
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from trainprobe.accuracy.gradient_propagation import Backward, Crossings, backward_error
from trainprobe.accuracy.operators import Family, family, has_kink
from trainprobe.accuracy.precision import EXPONENTIALS, Precision
from trainprobe.accuracy.propagation import Call, Term, add_parts, forward_error
from trainprobe.rounding import FLOAT32, is_float, unit
from trainprobe.store.schema import Kind, Phase, Role
from trainprobe.store.step import Step, parse_arguments

_UNMEASURED = -1.0
_MASKED = 1e6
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
        self._predicted: dict[int, float] = {}
        self.accounted = bytearray(step.calls.count)  # by call: judged, itself or at its region's border
        self.blamed: set[int] = set()  # calls known to be wrong; their gradients are no news
        self.origins: set[int] = set()

    @functools.cached_property
    def last_inside(self) -> dict[int, int]:
        """By module call."""
        last: dict[int, int] = {}
        for call in reversed(range(self.calls.count)):
            if (parent := self.calls.parent[call]) >= 0:
                last[parent] = max(last.get(parent, 0), last.get(call, call))
        return last

    def is_measured(self, tensor: int) -> bool:
        return self._measured[tensor] != _UNMEASURED

    def set_error(self, tensor: int, error: float) -> None:
        self._measured[tensor] = max(self._measured[tensor], error)

    def error(self, tensor: int) -> float:
        measured = self._measured[tensor]
        return self._predicted.get(tensor, 0.0) if measured == _UNMEASURED else measured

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
            for tensor, error in zip(outputs, self.explain(call, rounding), strict=True):
                if self.tensors.call[tensor] == call:
                    # Most rules scale with a result's norm, which an unread result lacks.
                    is_blind = not error and self.tensors.role[tensor] is Role.UNREAD
                    inherits = is_blind and any(map(self.error, self.reads(call)))
                    self._predicted[tensor] = math.inf if inherits else error
        return region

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
        )

    def _terms(self, tensors: Sequence[int], names: Sequence[str]) -> list[Term]:
        dtype, size = self.tensors.dtype, self.tensors.size
        return [self.term(t, n) for t, n in zip(tensors, names, strict=False) if is_float(dtype[t]) and size[t]]

    def explain(self, call: int, rounding: float, crossings: Crossings = Crossings.UNKNOWN) -> list[float]:
        """For each output, the error that the inputs' errors and honest rounding account for."""
        calls = self.calls
        outputs = [self.term(t, n) for t, n in _padded(calls.outputs[call], calls.output_names[call])]
        if any(self.error(tensor) > _BOUNDLESS for tensor in self.reads(call)):
            return [math.inf] * len(outputs)
        kind = calls.kind[call]
        if kind in (Kind.SUM, Kind.GRADIENT, Kind.COLLECTIVE):
            terms = self._terms(calls.inputs[call], calls.input_names[call])
            parts = [term for term in terms if term.name != "parameter"]
            if kind == Kind.SUM and not parts:  # what sent this gradient was not seen
                return [math.inf] * len(outputs)
            return [add_parts(parts, rounding) + rounding * out.norm for out in outputs]
        if kind == Kind.LOSS:
            return [self.relative_error(calls.inputs[call]) * out.norm for out in outputs]
        if calls.phase[call] == Phase.BACKWARD and calls.forward[call] >= 0:
            return self._explain_backward(call, rounding, outputs, crossings)
        kind_of_operator, forward = self._forward(call, rounding)
        # Unseen clipping scales each gradient by the norm of them all.
        shared = self._error_of_all_gradients if (kind, calls.phase[call]) == (Kind.OPAQUE, Phase.OPTIMIZER) else 0.0
        return [forward_error(kind_of_operator, forward, out) + shared * out.norm for out in outputs]

    @functools.cached_property
    def _error_of_all_gradients(self) -> float:
        calls = self.calls
        gradients = [calls.outputs[call][0] for call, kind in enumerate(calls.kind) if kind == Kind.GRADIENT]
        norm = math.hypot(*(self.tensors.norm[tensor] for tensor in gradients))
        return math.hypot(*map(self.error, gradients)) / norm if norm else 0.0

    def _forward(self, call: int, rounding: float) -> tuple[Family, Call]:
        calls, precision = self.calls, self.precision
        op = calls.op[call]
        kind = family(op)
        if kind is Family.PRODUCT or kind is Family.ATTENTION:
            rounding = max(rounding, precision.products["conv" if "conv" in op.lower() else "matmul"])
        elif kind is Family.OTHER and calls.kind[call] != Kind.API:  # it may work in less than it returns
            rounding = max(rounding, precision.working, precision.products["matmul"])
        if kind in EXPONENTIALS:
            rounding = max(rounding, precision.exponential)
        terms = self._terms(calls.inputs[call], calls.input_names[call])
        if kind is Family.SOFTMAX and terms and terms[0].absmax >= _MASKED:
            terms[0] = self._scores(self.before_masking(calls.inputs[call][0]), terms[0])
        return kind, Call(op, parse_arguments(calls.args[call]), terms, rounding)

    def before_masking(self, logits: int) -> int:
        """A fill value such as -1e9 makes all of a tensor's norm and rounding, and none of its softmax."""
        tensors, scores = self.tensors, logits
        while tensors.absmax[scores] >= _MASKED:
            call = tensors.call[scores]
            if call < 0 or family(self.calls.op[call]) not in (Family.ADD, Family.MOVE):
                return logits
            size = tensors.size[logits]
            inputs = [t for t in self.calls.inputs[call] if tensors.size[t] == size and is_float(tensors.dtype[t])]
            if not inputs or max(inputs) >= scores:
                return logits
            scores = min(inputs, key=tensors.absmax.__getitem__)
        return scores

    def _scores(self, logits: int, term: Term) -> Term:
        tensors = self.tensors
        self.predict([logits])
        scores = self.term(logits, term.name)
        # A bias may have come with the mask, and the sum is rounded in the scores' own dtype.
        rounding = unit(tensors.dtype[logits]) * max(scores.norm, math.sqrt(scores.size))
        return dataclasses.replace(scores, error=math.hypot(scores.error, rounding), shape=term.shape)

    def _explain_backward(self, call: int, rounding: float, outputs: list[Term], crossings: Crossings) -> list[float]:
        calls = self.calls
        source = calls.forward[call]
        gradients = self._terms(calls.inputs[call], calls.input_names[call])
        results = self._terms(calls.outputs[source], [""] * len(calls.outputs[source]))
        if not (gradients and results):
            return [math.inf] * len(outputs)
        kind, forward = self._forward(source, rounding)
        gradient = dataclasses.replace(
            gradients[0],
            error=math.hypot(*(term.error for term in gradients)),
            norm=math.hypot(*(term.norm for term in gradients)),
            absmax=max(term.absmax for term in gradients),
            size=sum(term.size for term in gradients),
        )
        nodes = parse_arguments(calls.args[call]).get("nodes")
        kinked = has_kink(nodes) if nodes else kind is Family.OTHER
        backward = Backward(
            forward, results[0], gradient, max((out.norm for out in outputs), default=0.0), kinked, crossings
        )
        underflow = self.precision.smallest_gradient
        return [backward_error(kind, backward, out) + underflow * math.sqrt(out.size) for out in outputs]


def _padded(tensors: Sequence[int], names: Sequence[str]) -> Iterator[tuple[int, str]]:
    """A single unnamed output is stored as no names at all."""
    return zip(tensors, names or [""] * len(tensors), strict=False)
