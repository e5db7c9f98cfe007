"""Recording one call of a compiled graph: its operators are evaluated beside it, and its own results follow them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.arguments import to_json
from trainprobe.collect.backends.pytorch.compiled.agreement import Gap, check
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, Pass, Tensors
from trainprobe.collect.backends.pytorch.compiled.gradient_taps import GradientTaps, Listener
from trainprobe.collect.backends.pytorch.compiled.program import leaves_of
from trainprobe.collect.backends.pytorch.compiled.state import out_of_sight
from trainprobe.collect.backends.pytorch.hooks.compiled import Graph, around_graphs
from trainprobe.collect.backends.pytorch.record.compiled.eager_calls import EagerCalls
from trainprobe.collect.backends.pytorch.record.compiled.faults import Fault, Faults, Places
from trainprobe.collect.backends.pytorch.record.compiled.scopes import Scopes
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name
from trainprobe.collect.hooks import Run
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import NO_SIZE, UNCHECKED, Agreement, CallRow, Kind, Phase, Role

_OP = "torch.compile"


class StepGraphs:
    """What the graphs of one step share."""

    def __init__(self, recorder: Recorder, faults: Faults) -> None:
        self.recorder, self.faults = recorder, faults
        self.compiled: dict[int, int] = {}  # the numbers of compiled results, by those of the eager ones
        self.waiting: weakref.WeakSet[_Backward] = weakref.WeakSet()
        recorder.compiled = Agreement.ROUNDING
        recorder.ending.callback(self._release)

    def _release(self) -> None:
        for backward in list(self.waiting):
            backward.release()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A failure, such as a lack of memory, leaves the step incomplete. The job and its recording go on."""
        try:
            yield
        except Exception as error:
            self.recorder.call_graph.notes.add(f"{UNCHECKED} ({type(error).__name__})")
            if os.environ.get("TRAINPROBE_DEBUG"):
                traceback.print_exc()


class _Checked:
    """Checks a graph's results or gradients, and makes their rows."""

    def __init__(self, step: StepGraphs, graph: Graph, evaluation: Evaluation, eager: Pass, places: Places) -> None:
        self.step, self.eager = step, eager
        self._graph, self._evaluation, self._places = graph, evaluation, places
        call_graph = step.recorder.call_graph
        self._row = call_graph.draft(Kind.COMPILED, _OP, call_graph.sites.current())

    def rows(self, compiled: Tensors, eager: Tensors, seeds: Tensors | None) -> dict[int, CallRow | None]:
        """None for a tensor that is the eager one, bit for bit."""
        gaps, fault = check(self._evaluation, compiled, eager, seeds), None
        if not self.eager.has_drawn and any(gap.is_suspect for gap in gaps.values()):
            fault = self.step.faults.find(self._graph, self._evaluation, self._places, compiled, gaps, seeds)
        worst = max(gaps, key=lambda place: gaps[place].excess, default=-1)
        return {
            place: self._draft(gap, compiled[place], seeds is not None, fault if place == worst else None)
            if gap.size or place not in eager
            else None
            for place, gap in gaps.items()
        }

    def _draft(self, gap: Gap, tensor: torch.Tensor, is_backward: bool, fault: Fault | None) -> CallRow:
        if gap.is_suspect and self.eager.has_drawn:
            status = Agreement.DRAWS
        elif fault is not None:
            status = Agreement.WRONG if gap.is_wrong or fault.is_confirmed else Agreement.SUSPECT
        elif gap.size == math.inf or not (tensor.is_floating_point() or tensor.is_complex()):
            status = Agreement.CHOICE
        else:
            status = Agreement.ROUNDING
        if status == Agreement.WRONG:
            self.step.recorder.compiled = status
        scale, own = self.step.recorder.call_graph.gradients.loss_scale if is_backward else None, self._row
        sizes = {"difference": gap.size, "allowed": gap.allowed, "norm": gap.norm}
        args = {name: min(size / (1.0 if scale is None else float(scale)), NO_SIZE) for name, size in sizes.items()}
        phase, parent = (Phase.BACKWARD, -1) if is_backward else (Phase.FORWARD, own.parent)
        place = own.module, parent, own.micro_step, own.file, own.line
        row = CallRow(Kind.COMPILED, phase, _OP, *place, to_json({**args, "status": status}))
        if fault is not None:
            row.args, row.replay = to_json({**args, "status": status, **fault.details}), fault.replay
            row.module, row.file, row.line = fault.module, *fault.site
        return row


class RecordedGraph:
    def __init__(
        self,
        step: StepGraphs,
        graph: Graph,
        evaluation: Evaluation,
        args: tuple[Any, ...],
        scopes: Scopes,
        frame: FrameType,
    ) -> None:
        self._step, self._graph, self._evaluation = step, graph, evaluation
        self._recorder, self._call_graph = step.recorder, step.recorder.call_graph
        self._inputs: list[torch.Tensor] = leaves_of(list(args), torch.Tensor)
        self._calls = EagerCalls(step.recorder, scopes, self._inputs, frame)

    def run(self, run_graph: Run) -> Any:
        calls, eager, taps = self._calls, None, None
        with self._step.attempt():
            try:
                eager = self._evaluation.run(calls, prepare=calls.prepare, saves=False)
                self._recorder.guarded(calls.read, eager.results)
            finally:
                self._recorder.guarded(calls.close)
            taps = GradientTaps(self._inputs)
        outputs = run_graph()
        if eager is not None and taps is not None:
            with self._step.attempt(), out_of_sight():
                self._follow(eager, taps, outputs)
        return outputs

    def _follow(self, eager: Pass, taps: GradientTaps, outputs: Any) -> None:
        results = self._evaluation.results_of(self._inputs, outputs)
        first = {id(result): place for place, result in reversed(list(enumerate(results)))}
        written = {id(self._inputs[place]) for place in self._evaluation.written}
        unchanged = set(map(id, self._inputs)) - written
        compiled = {place: results[place] for place in sorted(first.values()) if id(results[place]) not in unchanged}
        places = Places(self._calls.rows, self._calls.numbers)
        checked = _Checked(self._step, self._graph, self._evaluation, eager, places)
        rows = {} if self._call_graph.backward_depth else checked.rows(compiled, dict(enumerate(eager.results)), None)
        numbers = self._recorder.guarded(self._add_results, compiled, eager, rows, written)
        backward = _Backward(checked, self._calls.inputs, numbers or {})
        if numbers and taps.attach(compiled, backward):
            self._step.waiting.add(backward)

    def _add_results(
        self, compiled: Tensors, eager: Pass, rows: dict[int, CallRow | None], written: set[int]
    ) -> dict[int, tuple[int, int]]:
        """Returns the numbers of the eager and of the compiled results."""
        call_graph, registry, numbers = self._call_graph, self._call_graph.registry, {}
        sources = call_graph.resolve([("", eager.results[place]) for place in compiled])
        for (place, result), source in zip(compiled.items(), sources, strict=True):
            memory, copy = registry.memory(result), registry.memory(eager.results[place])
            if memory is None or copy is None or source < 0:
                continue
            if id(result) in written:
                registry.invalidate(memory)
            if (row := rows.get(place)) is None:
                number = self._step.compiled.get(source, source) if call_graph.backward_depth else source
                memory.computed |= copy.computed
                registry.bind(result, memory, number)
            else:
                number = self._step.compiled[source] = self._add(row, source, result)
            if id(result) in written:
                memory.written(number)
            memory.uninitialised = copy.uninitialised
            if result.grad_fn is not None:
                call_graph.gradients.stand_for(result, number)
            call_graph.scopes[-1].recent.append(number)
            numbers[place] = source, number
        return numbers

    def _add(self, row: CallRow, source: int, result: torch.Tensor) -> int:
        call_graph, registry = self._call_graph, self._call_graph.registry
        number = registry.add(result, registry.memory(result), Role.RESULT, call_graph.append(row))
        row.inputs, row.input_names, row.outputs, row.output_names = [source], ["eager"], [number], [""]
        if call_graph.scopes[-1].keeps_tensors:
            call_graph.keep(number, result)
        return number


class _Backward(Listener):
    """The eager graph gets the gradients that the compiled one got, as soon as that has run."""

    def __init__(self, checked: _Checked, inputs: dict[int, int], results: dict[int, tuple[int, int]]) -> None:
        self._checked: _Checked | None = checked
        self._inputs, self._results = inputs, results
        self._arrived: dict[int, int] = {}
        self._left: dict[int, list[torch.Tensor]] = {}

    def release(self) -> None:
        self._checked, self._left = None, {}

    def guarded(self, method: Callable[..., None], *args: Any) -> None:
        if (checked := self._checked) is not None:
            with checked.step.attempt(), around_graphs(None), out_of_sight():
                method(*args)

    def arrived(self, place: int, gradient: torch.Tensor) -> None:
        assert self._checked is not None
        recorder = self._checked.step.recorder
        number = recorder.guarded(recorder.call_graph.registry.peek, gradient)
        self._arrived[place] = -1 if number is None else number

    def left(self, place: int, gradient: torch.Tensor) -> None:
        self._left.setdefault(place, []).append(gradient)

    def finished(self, seeds: Tensors, gradients: Tensors, *, is_last: bool) -> None:
        checked, left, self._left = self._checked, self._left, {}
        assert checked is not None
        if is_last:
            self.release()
        if torch.is_grad_enabled():
            raise NotImplementedError("gradients of gradients")
        recorder = checked.step.recorder
        parts = recorder.call_graph.gradients.parts
        recorder.guarded(self._hand_over, recorder, seeds)
        earlier = {number: len(parts.get(number, ())) for number in self._inputs.values()}
        eager = checked.eager.gradients(seeds, keep=not is_last)
        rows = checked.rows(gradients, eager, seeds)
        for place, row in rows.items():
            own = left[place][0] if len(left[place]) == 1 else gradients[place]
            if (number := self._inputs.get(place)) is not None:
                recorder.guarded(_add_gradient, recorder, row, number, earlier[number], own)
                earlier[number] = len(parts.get(number, ()))

    def _hand_over(self, recorder: Recorder, seeds: Tensors) -> None:
        registry, parts = recorder.call_graph.registry, recorder.call_graph.gradients.parts
        for place in seeds.keys() & self._results.keys():
            eager, compiled = self._results[place]
            if compiled != eager:
                parts.setdefault(eager, []).extend(parts.pop(compiled, ()))
            if (number := self._arrived.pop(place, -1)) >= 0:
                registry.bind(seeds[place], registry.memory(seeds[place]), number)


def _add_gradient(recorder: Recorder, row: CallRow | None, tensor: int, earlier: int, gradient: torch.Tensor) -> None:
    """The compiled gradient of `tensor` takes the place of the eager parts, which come after `earlier` others."""
    call_graph, registry = recorder.call_graph, recorder.call_graph.registry
    parts = call_graph.gradients.parts.get(tensor, [])
    own = parts[earlier:]
    if row is None:
        # Under autocast, a weight's eager part is read before its cast.
        if len(own) == 1 and registry.rows[own[0]].dtype == dtype_name(gradient.dtype):
            registry.bind(gradient, registry.memory(gradient), own[0])
        return
    name = registry.rows[tensor].name
    if name and json.loads(row.args)["status"] not in (Agreement.WRONG, Agreement.SUSPECT):
        row.module = owner_of(name)
    number = call_graph.gradients.read(gradient, call_graph.append(row), again=True)
    row.inputs, row.input_names = own, [f"part.{place}" for place in range(len(own))]
    row.outputs, row.output_names = [number], [name or "grad"]
    call_graph.gradients.parts[tensor] = [*parts[:earlier], number]
    if tensor in registry.boundaries:
        registry.add_boundary(number, gradient)
    if call_graph.is_chosen(row.module):
        call_graph.keep(number, gradient)
