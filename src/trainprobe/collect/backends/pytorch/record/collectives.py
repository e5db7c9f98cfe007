"""Recording collectives, at the process group: that is below every name a script may have imported."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import arguments
from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.hooks.groups import ranks_of
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.shards import Placements
from trainprobe.collect.events import Collective
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")


@dataclasses.dataclass(slots=True)
class InFlight:
    row: CallRow
    outputs: Named
    order: int
    work: Any = None  # held, so that its id stays its own


class Collectives:
    def __init__(self, call_graph: CallGraph, placements: Placements) -> None:
        self._call_graph = call_graph
        self._placements = placements
        self._in_flight: dict[int, list[InFlight]] = {}
        self._batched: list[InFlight] = []
        self._count = itertools.count()
        self.is_batching = False  # what is started now runs only when the batch ends

    def before(self, collective: Collective) -> InFlight | None:
        call_graph, name, group, args = self._call_graph, collective.op, collective.group, collective.call.args[1:]
        inputs = arguments.tensors_in(collective.inputs, "input")
        outputs = arguments.tensors_in(collective.outputs, "output")
        if name.endswith("barrier"):
            return None
        if any(tensor.dtype == torch.uint8 for _, tensor in (*inputs, *outputs)):
            return None  # pickled Python objects
        values = self._describe(group, args, point_to_point=name in ("send", "recv"))
        if name == "broadcast" and values.get("root") != group.rank():
            inputs = []
        if not (call_graph.in_script or call_graph.backward_depth or name in ("send", "recv")):
            self._placements.saw_forward_collective(group)
        is_data = call_graph.in_script and not call_graph.backward_depth
        # Floats that go from one rank to one other are results, as between the stages of a pipeline.
        may_be_results = name in ("send", "recv") and any(t.is_floating_point() for _, t in (*inputs, *outputs))
        if is_data and not (may_be_results or any(call_graph.is_computed(t) for _, t in (*inputs, *outputs))):
            for _, tensor in outputs:  # batches, counters and timings
                call_graph.registry.invalidate(call_graph.registry.memory(tensor))
            return None
        op = f"torch.distributed.{name}"
        row = call_graph.draft(
            Kind.COLLECTIVE, op, call_graph.sites.current(), arguments.to_json(values), Phase.COMMUNICATION
        )
        row.input_names = [input_name for input_name, _ in inputs]
        is_unseen = may_be_results and not all(call_graph.is_computed(t) for _, t in inputs)  # an input's .grad
        row.inputs = [
            number if number >= 0 else self._read(tensor, -1, Role.CARRIED)
            for number, (_, tensor) in zip(
                [-1] * len(inputs) if is_unseen else call_graph.resolve(inputs, (row.file, row.line)),
                inputs,
                strict=True,
            )
        ]
        in_flight = InFlight(row, outputs, next(self._count))
        self._count_writers(outputs, 1)
        if not outputs:
            self._finish(in_flight)
            return None
        return in_flight

    def _count_writers(self, outputs: Named, change: int) -> None:
        for _, tensor in outputs:
            if (memory := self._call_graph.registry.memory(tensor)) is not None:
                memory.exchanges += change

    def _describe(self, group: Any, args: tuple[Any, ...], *, point_to_point: bool) -> dict[str, Any]:
        values = self._call_graph.number_collective(ranks_of(group), is_direct=point_to_point)
        options: Any = args[-1] if args else None
        if hasattr(options, "reduceOp"):
            known = (name for name in _REDUCTIONS if options.reduceOp == getattr(torch.distributed.ReduceOp, name))
            values["reduction"] = next(known, "other").lower()
        if hasattr(options, "rootRank"):
            values["root"] = options.rootRank
        if point_to_point and len(args) > 2:
            values["peer"], values["member"] = args[1], group.rank()
        return values

    def launched(self, collective: InFlight, work: Any) -> None:
        """A result is read after its wait. A back end that has already waited returns no work."""
        if self.is_batching or (work is None and collective.row.op.endswith(".recv")):  # a batch has one work
            self._batched.append(collective)
        elif work is None:
            self._finish(collective)
        else:
            collective.work = work
            self._in_flight.setdefault(id(work), []).append(collective)

    def batch_launched(self, work: Any) -> None:
        batch, self._batched, self.is_batching = self._batched, [], False
        for collective in batch:
            self.launched(collective, work)

    def waited(self, work: Any) -> None:
        for collective in sorted(self._in_flight.pop(id(work), ()), key=lambda found: found.order):
            self._finish(collective)

    def unfinished(self) -> bool:
        return bool(self._in_flight or self._batched)

    def _finish(self, collective: InFlight) -> None:
        call_graph, row = self._call_graph, collective.row
        self._count_writers(collective.outputs, -1)
        call_graph.adopt_collective(row)
        index = call_graph.append(row)
        for name, tensor in collective.outputs:
            row.outputs.append(self._read(tensor, index, Role.RESULT))
            row.output_names.append(name)
            if call_graph.backward_depth and torch.is_grad_enabled():  # else it holds gradients
                call_graph.originals.gathered_again(row.outputs[-1])
        call_graph.scopes[-1].recent.extend(row.outputs)

    def _read(self, tensor: torch.Tensor, call: int, role: Role) -> int:
        call_graph = self._call_graph
        memory = call_graph.registry.memory(tensor)
        call_graph.registry.invalidate(memory)
        number = call_graph.registry.add(tensor, memory, role, call)
        if call_graph.gradients.loss_scale is not None:
            call_graph.gradients.scaled[number] = call_graph.gradients.loss_scale
        if memory is not None and call >= 0:
            memory.written(number)
            memory.uninitialised = False
        return number
