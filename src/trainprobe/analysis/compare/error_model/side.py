"""One run's half of a comparison: its tensors' errors, measured or predicted."""

from __future__ import annotations

import array
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families import backward_error, family, forward_error
from trainprobe.analysis.compare.error_model.families.estimates import add_parts, with_rounding
from trainprobe.analysis.compare.error_model.masks import before_masking, is_plain_mask
from trainprobe.analysis.compare.error_model.precision import ROUNDS_AS_CONVOLUTION, Precision, tanh_rounding
from trainprobe.analysis.compare.error_model.terms import (
    EXACT,
    UNBOUNDED,
    Allowance,
    Backward,
    Call,
    Crossings,
    Family,
    Term,
)
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step, parse_arguments

_UNMEASURED = -1.0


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
        self._rules = _Rules(self)

    @functools.cached_property
    def last_inside(self) -> dict[int, int]:
        """By module call."""
        last: dict[int, int] = {}
        for call in reversed(range(self.calls.count)):
            if (parent := self.calls.parent[call]) >= 0:
                last[parent] = max(last.get(parent, 0), last.get(call, call))
        return last

    @functools.cached_property
    def kinds(self) -> set[str]:
        return set(self.calls.kind)

    @functools.cached_property
    def updates(self) -> dict[str, int]:
        """By the weight's name."""
        return {self.calls.output_names[call][0]: call for call in self.calls_of(Kind.UPDATE)}

    @functools.cached_property
    def trained(self) -> dict[str, int]:
        """Each weight that takes a gradient, as it was first read."""
        tensors, found = self.tensors, dict[str, int]()
        for tensor, name in enumerate(tensors.name):
            if name and tensors.role[tensor] is Role.PARAMETER and tensors.requires_grad[tensor]:
                found.setdefault(name, tensor)
        return found

    @functools.cached_property
    def last_named(self) -> dict[str, int]:
        """Each weight and buffer as the step left it."""
        return {name: tensor for tensor, name in enumerate(self.tensors.name) if name}

    @functools.cached_property
    def first_named(self) -> dict[str, int]:
        """And as the step found it."""
        return {name: tensor for tensor, name in reversed(list(enumerate(self.tensors.name))) if name}

    def calls_of(self, kind: str) -> list[int]:
        return [call for call, found in enumerate(self.calls.kind) if found == kind]

    def is_measured(self, tensor: int) -> bool:
        return self._measured[tensor] != _UNMEASURED

    def set_error(self, tensor: int, error: float) -> None:
        self._measured[tensor] = max(self._measured[tensor], error)
        self._note_bulk(tensor)

    def forget_error(self, tensor: int) -> None:
        """It has been overwritten."""
        self._measured[tensor] = _UNMEASURED
        self._bulk.pop(tensor, None)
        self.low_rank.discard(tensor)

    def _note_bulk(self, tensor: int) -> None:
        """That a few large elements agree may be luck. The others keep the relative error that came in."""
        term, call = self.term(tensor, ""), self.tensors.call[tensor]
        is_few = term.peak > th.FEW_ELEMENTS and term.crest > th.OUTLIER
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
        if len(ends) < 2 or len(inside) > th.SHORT_MODULE or len({tensors.shape[n] for n in ends}) > 1:
            return
        if not all(tensors.norm[n] and self.is_measured(n) for n in ends) or ends[0] == ends[1]:
            return
        if any(tensors.name[n] and len(tensors.shape[n]) > 1 for call in inside for n in calls.inputs[call]):
            return
        limit = th.WITHIN_A_MODULE * max(self.error(n) / tensors.norm[n] for n in ends)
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
            computes = not family(self.calls.op[call]).only_moves
            is_guess = self._has_no_rule(call) or any(tensor in self.guessed for tensor in self._sources(call))
            if not computes and self.dtypes(outputs[:1]) == self.dtypes(self.calls.inputs[call][:1]):
                rounding = 0.0
            for tensor, (likely, slack) in zip(outputs, self.explain(call, rounding), strict=True):
                if self.tensors.call[tensor] == call and not self.is_measured(tensor):
                    # Most rules scale with a result's norm, which an unread result lacks.
                    is_blind = not likely and self.tensors.role[tensor] is Role.UNREAD
                    inherits = is_blind and any(map(self.error, self.reads(call)))
                    slack = min(th.BOUNDLESS, slack * (th.SLACK_PER_CALL if computes else 1.0))
                    self._predicted[tensor] = UNBOUNDED if inherits else Allowance(likely, slack)
                    self._note_bulk(tensor)
                    if is_guess:
                        self.guessed.add(tensor)
        return region

    def _has_no_rule(self, call: int) -> bool:
        calls = self.calls
        is_own_code = calls.kind[call] in (Kind.FUNCTION, Kind.OPAQUE) and not family(calls.op[call]).has_rule
        return is_own_code and not self.returned_results(call)

    def returned_results(self, call: int) -> list[int]:
        """What a custom function returns, if the calls that were seen inside it made all of that."""
        calls, sketch, bits = self.calls, self.tensors.sketch, self.tensors.bit_digest
        if calls.kind[call] != Kind.FUNCTION or calls.phase[call] != Phase.FORWARD:
            return []
        named = zip(calls.input_names[call], calls.inputs[call], strict=False)
        results, outputs = [tensor for name, tensor in named if name.startswith("result.")], calls.outputs[call]
        is_seen = len(results) == len(outputs) and all(
            bits[seen] == bits[own] != 0 or (sketch[seen] == sketch[own]).all()
            for seen, own in zip(results, outputs, strict=True)
        )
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
        if any(self.error(tensor) > th.BOUNDLESS for tensor in reads):
            return [UNBOUNDED] * len(self.calls.outputs[call])
        if results := self.returned_results(call):
            return list(map(self.allowance, results))
        inherited = max((self.allowance(tensor).slack for tensor in reads), default=1.0)
        return [
            Allowance(likely, max(slack, inherited)) for likely, slack in self._rules.apply(call, rounding, crossings)
        ]

    @functools.cached_property
    def error_of_all_gradients(self) -> float:
        gradients = [self.calls.outputs[call][0] for call in self.calls_of(Kind.GRADIENT)]
        norm = math.hypot(*(self.tensors.norm[tensor] for tensor in gradients))
        return math.hypot(*map(self.error, gradients)) / norm if norm else 0.0


class _Rules:
    """Describes a recorded call to the rule of its family, and asks that rule."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self.step, self.calls, self.tensors, self.precision = side.step, side.calls, side.tensors, side.precision

    def apply(self, call: int, rounding: float, crossings: Crossings) -> list[Allowance]:
        calls = self.calls
        names = calls.output_names[call] or [""] * len(calls.outputs[call])  # an unnamed output is stored as no name
        outputs = list(map(self._side.term, calls.outputs[call], names))
        kind = calls.kind[call]
        if kind in (Kind.SUM, Kind.GRADIENT, Kind.COLLECTIVE):
            terms = self._terms(calls.inputs[call], calls.input_names[call])
            parts = [term for term in terms if term.name != "parameter"]
            if kind == Kind.SUM and not parts:  # what sent this gradient was not seen
                return [UNBOUNDED] * len(outputs)
            return [Allowance(math.hypot(add_parts(parts, rounding), rounding * out.norm)) for out in outputs]
        if kind == Kind.COMPILED:  # the run has measured how far it is from the eager result
            own = parse_arguments(calls.args[call]).get("difference")
            inherited = sum(map(self._side.error, calls.inputs[call]))
            return [Allowance(inherited + own if isinstance(own, int | float) else inherited)] * len(outputs)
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
        if kind.is_product or kind.is_attention:
            rounding = max(rounding, precision.products["conv" if "conv" in op.lower() else "matmul"])
        elif not kind.has_rule and calls.kind[call] != Kind.API:  # it may work in less than it returns
            rounding = max(rounding, precision.working, *precision.products.values())
        elif not kind.has_rule and ROUNDS_AS_CONVOLUTION.search(op):
            rounding = max(rounding, *precision.products.values())
        if kind.has_exponential:
            rounding = max(rounding, precision.exponential)
        terms = self._terms(inputs, calls.input_names[call])
        if precision.exponential and terms and canonical(op) in ("tanh", "mish"):
            rounding = max(rounding, tanh_rounding(terms[0]))
        has_indices = calls.kind[call] != Kind.API or len(terms) < len(inputs)
        forward = Call(op, parse_arguments(calls.args[call]), terms, rounding, has_indices)
        forward.sums_in_its_dtype, forward.is_opaque = precision.has_cpu, calls.kind[call] == Kind.OPAQUE
        forward.slope = self._slopes.get(call, 0.0) if kind.normalises else 0.0
        if kind.has_exponential or kind.takes_logits:
            floats = [t for t in inputs if is_float(self.tensors.dtype[t]) and self.tensors.size[t]]
            for place, (tensor, term) in enumerate(zip(floats, terms, strict=False)):
                if term.name == "attn_mask" or (not place and kind.takes_logits):
                    terms[place] = self._without_mask(tensor, term)
                    forward.mask = max(forward.mask, term.absmax * (terms[place] is not term))
            forward.is_proportional = kind.needs_proportion and bool(floats) and self._is_proportional(floats[0])
        return kind, forward

    @functools.cached_property
    def _slopes(self) -> dict[int, float]:
        """By forward call of a norm: the factor by which its backward pass changed the gradient's size."""
        calls, norm, slopes = self.calls, self.tensors.norm, {}
        for call, forward in enumerate(calls.forward):
            if calls.phase[call] == Phase.BACKWARD and forward >= 0 and family(calls.op[call]).normalises:
                arrived = calls.inputs[call][:1]
                left = dict(zip(calls.output_names[call], calls.outputs[call], strict=False))
                if arrived and norm[arrived[0]] and "input" in left:
                    slopes[forward] = norm[left["input"]] / norm[arrived[0]]
        return slopes

    def _is_proportional(self, tensor: int) -> bool:
        """A product's error is in proportion to each element. A difference's is as large as its terms."""
        calls = self.calls
        while (call := self.tensors.call[tensor]) >= 0:
            kind, floats = family(calls.op[call]), [t for t in calls.inputs[call] if is_float(self.tensors.dtype[t])]
            keeps = kind.only_moves or kind.multiplies or canonical(calls.op[call]) in ("cumsum", "div")
            if len(floats) != 1 or not keeps or floats[0] >= tensor:
                return kind.has_proportional_error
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
        is_smooth = kind.has_kink and self._is_squared_next(call)
        if is_smooth or (kind.has_kink and crossings is not Crossings.SOME and self._crosses_no_kink(source, forward)):
            crossings = Crossings.NONE
        nodes = parse_arguments(calls.args[call]).get("nodes")
        kinked = _has_kink(nodes) if nodes else self._has_kink_inside(source)
        largest = max((out.norm for out in outputs), default=0.0)
        backward = Backward(forward, results[0], gradient, largest, kinked, crossings)
        allowances = (backward_error(kind, backward, out) for out in outputs)
        return [
            Allowance(likely + self.precision.smallest_gradient * math.sqrt(out.size), slack)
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
        return any(family(calls.op[call]).has_kink or canonical(calls.op[call]) == "where" for call in seen)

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
        return canonical(forward.op) in ("relu", "leaky_relu") and expected < th.UNLIKELY_CROSSING


def _has_kink(nodes: list[str]) -> bool | None:
    """Whether autograd nodes include one whose derivative jumps. None if one hides what it does."""
    text = " ".join(map(str, nodes))
    if re.search("Relu|Threshold|Hardtanh|Hard|Abs|Clamp|Max|Min|Amax|Amin|Topk|Sort|Where", text):
        return True
    return None if re.search("Compiled|Differentiable", text) else False
