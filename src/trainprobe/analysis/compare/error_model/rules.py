"""Describing a recorded call to the error rules, and asking the rule of its family."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from trainprobe.analysis.compare.error_model.coarse_kernels import tanh_rounding
from trainprobe.analysis.compare.error_model.gradient_propagation import Backward, Crossings, backward_error
from trainprobe.analysis.compare.error_model.masks import before_masking, is_plain_mask
from trainprobe.analysis.compare.error_model.operators import Family, canonical, family, has_kink
from trainprobe.analysis.compare.error_model.precision import EXPONENTIALS
from trainprobe.analysis.compare.error_model.propagation import add_parts, forward_error, with_rounding
from trainprobe.analysis.compare.error_model.terms import UNBOUNDED, Allowance, Call, Term
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import parse_arguments

if TYPE_CHECKING:
    from trainprobe.analysis.compare.error_model.side import Side

EXACT = Allowance(0.0)
ONLY_MOVE = (Family.MOVE, Family.JOIN, Family.GATHER)
_UNLIKELY = 0.003  # so few crossings of a kink are expected that there are none


class Rules:
    def __init__(self, side: Side) -> None:
        self._side = side
        self.step, self.calls, self.tensors, self.precision = side.step, side.calls, side.tensors, side.precision

    def apply(self, call: int, rounding: float, crossings: Crossings) -> list[Allowance]:
        calls = self.calls
        outputs = [self._side.term(t, n) for t, n in _padded(calls.outputs[call], calls.output_names[call])]
        kind = calls.kind[call]
        if kind in (Kind.SUM, Kind.GRADIENT, Kind.COLLECTIVE):
            terms = self._terms(calls.inputs[call], calls.input_names[call])
            parts = [term for term in terms if term.name != "parameter"]
            if kind == Kind.SUM and not parts:  # what sent this gradient was not seen
                return [UNBOUNDED] * len(outputs)
            return [Allowance(math.hypot(add_parts(parts, rounding), rounding * out.norm)) for out in outputs]
        if kind == Kind.LOSS:
            return [Allowance(self._side.relative_error(calls.inputs[call]) * out.norm) for out in outputs]
        if calls.phase[call] == Phase.BACKWARD and calls.forward[call] >= 0:
            return self._explain_backward(call, rounding, outputs, crossings)
        kind_of_operator, forward = self._forward(call, rounding)
        # Unseen clipping scales each gradient by the norm of them all.
        shared = (
            self._side.error_of_all_gradients if (kind, calls.phase[call]) == (Kind.OPAQUE, Phase.OPTIMIZER) else 0.0
        )
        return [with_rounding(forward_error(kind_of_operator, forward, out), shared, out) for out in outputs]

    def _forward(self, call: int, rounding: float) -> tuple[Family, Call]:
        calls, precision = self.calls, self.precision
        op, inputs = calls.op[call], calls.inputs[call]
        kind = family(op)
        if kind is Family.PRODUCT or kind is Family.ATTENTION:
            rounding = max(rounding, precision.products["conv" if "conv" in op.lower() else "matmul"])
        elif kind is Family.OTHER and calls.kind[call] != Kind.API:  # it may work in less than it returns
            rounding = max(rounding, precision.working, precision.products["matmul"])
        if kind in EXPONENTIALS:
            rounding = max(rounding, precision.exponential)
        terms = self._terms(inputs, calls.input_names[call])
        if precision.exponential and terms and canonical(op) in ("tanh", "mish"):
            rounding = max(rounding, tanh_rounding(terms[0]))
        has_indices = calls.kind[call] != Kind.API or len(terms) < len(inputs)
        forward = Call(op, parse_arguments(calls.args[call]), terms, rounding, has_indices)
        forward.sums_in_its_dtype, forward.is_opaque = precision.has_cpu, calls.kind[call] == Kind.OPAQUE
        forward.slope = self._slopes.get(call, 0.0) if kind is Family.NORMALISE else 0.0
        if kind in EXPONENTIALS or kind is Family.SUM:
            floats = [t for t in inputs if is_float(self.tensors.dtype[t]) and self.tensors.size[t]]
            for place, (tensor, term) in enumerate(zip(floats, terms, strict=False)):
                if term.name == "attn_mask" or (not place and _takes_logits(op)):
                    terms[place] = self._without_mask(tensor, term)
                    forward.mask = max(forward.mask, term.absmax * (terms[place] is not term))
            forward.is_proportional = kind is Family.EXP and bool(floats) and self._is_proportional(floats[0])
        return kind, forward

    @functools.cached_property
    def _slopes(self) -> dict[int, float]:
        """By forward call of a norm: the factor by which its backward pass changed the gradient's size."""
        calls, norm, slopes = self.calls, self.tensors.norm, {}
        for call, forward in enumerate(calls.forward):
            if calls.phase[call] == Phase.BACKWARD and forward >= 0 and family(calls.op[call]) is Family.NORMALISE:
                arrived, left = (
                    calls.inputs[call][:1],
                    dict(zip(calls.output_names[call], calls.outputs[call], strict=False)),
                )
                if arrived and norm[arrived[0]] and "input" in left:
                    slopes[forward] = norm[left["input"]] / norm[arrived[0]]
        return slopes

    def _is_proportional(self, tensor: int) -> bool:
        """A product's error is in proportion to each element. A difference's is as large as its terms."""
        calls = self.calls
        while (call := self.tensors.call[tensor]) >= 0:
            kind, floats = family(calls.op[call]), [t for t in calls.inputs[call] if is_float(self.tensors.dtype[t])]
            keeps = kind in ONLY_MOVE or kind is Family.MULTIPLY or canonical(calls.op[call]) in ("cumsum", "div")
            if len(floats) != 1 or not keeps or floats[0] >= tensor:
                return kind in (Family.MULTIPLY, Family.EXP, Family.SMOOTH)
            tensor = floats[0]
        return True

    def _without_mask(self, tensor: int, term: Term) -> Term:
        if (found := before_masking(self.step, tensor)) is None:
            is_mask = term.name == "attn_mask" and is_plain_mask(self.step, tensor)
            return dataclasses.replace(term, error=0.0, norm=0.0, absmax=0.0) if is_mask else term
        self._side.predict([found.tensor])
        scores, factor = self._side.term(found.tensor, term.name), found.factor
        # A bias may have come with the mask, and the sum is rounded in the scores' own dtype.
        rounding = unit(self.tensors.dtype[found.tensor]) * max(scores.norm, math.sqrt(scores.size) / 4)
        sizes = math.hypot(scores.error, rounding) * factor, scores.norm * factor, scores.absmax * factor
        return Term(term.name, *sizes, term.size, term.shape)

    def _terms(self, tensors: Sequence[int], names: Sequence[str]) -> list[Term]:
        dtype, size = self.tensors.dtype, self.tensors.size
        return [self._side.term(t, n) for t, n in zip(tensors, names, strict=False) if is_float(dtype[t]) and size[t]]

    def _explain_backward(
        self, call: int, rounding: float, outputs: list[Term], crossings: Crossings
    ) -> list[Allowance]:
        calls = self.calls
        source = calls.forward[call]
        gradients = self._terms(calls.inputs[call], calls.input_names[call])
        results = self._terms(calls.outputs[source], [""] * len(calls.outputs[source]))
        if not (gradients and results):
            is_empty = calls.inputs[call] and not any(self.tensors.size[tensor] for tensor in calls.inputs[call])
            return [EXACT if is_empty else UNBOUNDED] * len(outputs)
        kind, forward = self._forward(source, rounding)
        gradient = dataclasses.replace(
            gradients[0],
            error=math.hypot(*(term.error for term in gradients)),
            norm=math.hypot(*(term.norm for term in gradients)),
            absmax=max(term.absmax for term in gradients),
            size=sum(term.size for term in gradients),
        )
        is_smooth = kind is Family.KINK and self._is_squared_next(call)
        if is_smooth or (
            kind is Family.KINK and crossings is not Crossings.SOME and self._crosses_no_kink(source, forward)
        ):
            crossings = Crossings.NONE
        nodes = parse_arguments(calls.args[call]).get("nodes")
        kinked = has_kink(nodes) if nodes else self._has_kink_inside(source)
        largest = max((out.norm for out in outputs), default=0.0)
        backward = Backward(forward, results[0], gradient, largest, kinked, crossings)
        allowances, underflow = (
            (backward_error(kind, backward, out) for out in outputs),
            self.precision.smallest_gradient,
        )
        return [
            Allowance(likely + underflow * math.sqrt(out.size), slack)
            for out, (likely, slack) in zip(outputs, allowances, strict=True)
        ]

    def _has_kink_inside(self, function: int) -> bool | None:
        """By the calls that a custom function's forward pass made. None if they were not seen."""
        calls, stack, seen = self.calls, self._side.returned_results(function), set[int]()
        if not stack:
            return None
        arguments = set(calls.inputs[function]) - set(stack)
        while stack:
            tensor = stack.pop()
            if (call := self.tensors.call[tensor]) >= 0 and tensor not in arguments and call not in seen:
                if calls.kind[call] != Kind.API:
                    return None
                seen.add(call)
                stack += calls.inputs[call]
        return any(family(calls.op[call]) is Family.KINK or canonical(calls.op[call]) == "where" for call in seen)

    def _is_squared_next(self, backward: int) -> bool:
        """A squared ReLU has no kink: the gradient that arrives is zero where the sign may change."""
        makers = (self.tensors.call[tensor] for tensor in self.calls.inputs[backward])
        is_squared = all(
            call >= 0 and self.calls.kind[call] == Kind.API and canonical(self.calls.op[call]) in ("pow", "square")
            for call in makers
        )
        return is_squared and canonical(self.calls.op[backward]) == "relu"

    def _crosses_no_kink(self, call: int, forward: Call) -> bool:
        """Both runs chose the same indices, or a rectifier's few elements have all moved too little to change sign."""
        if indices := [tensor for tensor in self.calls.outputs[call] if not is_float(self.tensors.dtype[tensor])]:
            return all(self._side.is_measured(tensor) and not self._side.error(tensor) for tensor in indices)
        expected = sum(term.relative * term.size for term in forward.inputs)
        return canonical(forward.op) in ("relu", "leaky_relu") and expected < _UNLIKELY


def _takes_logits(op: str) -> bool:
    return canonical(op) in ("softmax", "log_softmax", "cross_entropy", "exp", "logsumexp")


def _padded(tensors: Sequence[int], names: Sequence[str]) -> Iterator[tuple[int, str]]:
    """A single unnamed output is stored as no names at all."""
    return zip(tensors, names or [""] * len(tensors), strict=False)
