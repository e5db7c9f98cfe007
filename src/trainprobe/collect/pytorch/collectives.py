"""Recording collectives, at the process group: that is below every name a script may have imported."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import torch

from trainprobe.collect.pytorch import arguments
from trainprobe.collect.pytorch.arguments import Named
from trainprobe.collect.pytorch.group_methods import METHODS
from trainprobe.collect.pytorch.shards import Placements
from trainprobe.collect.pytorch.tape import Tape
from trainprobe.store.schema import CallRow, Kind, Phase, Role

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")


@dataclasses.dataclass(slots=True)
class InFlight:
    row: CallRow
    outputs: Named
    work: Any = None  # held, so that its id stays its own


class Collectives:
    def __init__(self, tape: Tape, placements: Placements) -> None:
        self._tape = tape
        self._placements = placements
        self._in_flight: dict[int, list[InFlight]] = {}
        self._batched: list[InFlight] = []
        self._launched: collections.Counter[tuple[str, bool]] = collections.Counter()

    def before(self, method: str, group: Any, args: tuple[Any, ...]) -> InFlight | None:
        tape = self._tape
        name, reads, writes = METHODS[method]
        inputs = arguments.tensors_in(args[reads], "input") if reads is not None and reads < len(args) else []
        outputs = arguments.tensors_in(args[writes], "output") if writes is not None and args else []
        if any(tensor.dtype == torch.uint8 for _, tensor in (*inputs, *outputs)):
            return None  # pickled Python objects
        values = self._describe(group, args, point_to_point=name in ("send", "recv"))
        if name == "broadcast" and values.get("root") != group.rank():
            inputs = []
        if not (tape.in_script or tape.backward_depth or name in ("send", "recv")):
            self._placements.saw_forward_collective(group)
        is_data = tape.in_script and not tape.backward_depth
        # Floats that go from one rank to one other are results, as between the stages of a pipeline.
        may_be_results = name in ("send", "recv") and any(t.is_floating_point() for _, t in (*inputs, *outputs))
        if is_data and not (may_be_results or any(tape.is_computed(t) for _, t in (*inputs, *outputs))):
            for _, tensor in outputs:  # batches, counters and timings
                tape.ledger.invalidate(tape.ledger.memory(tensor))
            return None
        op = f"torch.distributed.{name}"
        row = tape.draft(Kind.COLLECTIVE, op, tape.sites.current(), arguments.to_json(values), Phase.COMMUNICATION)
        row.input_names = [input_name for input_name, _ in inputs]
        is_unseen = may_be_results and not all(tape.is_computed(tensor) for _, tensor in inputs)  # an input's .grad
        row.inputs = [
            number if number >= 0 else self._read(tensor, -1, Role.CARRIED)
            for number, (_, tensor) in zip(
                [-1] * len(inputs) if is_unseen else tape.resolve(inputs), inputs, strict=True
            )
        ]
        return InFlight(row, outputs)

    def _describe(self, group: Any, args: tuple[Any, ...], *, point_to_point: bool) -> dict[str, Any]:
        try:
            ranks = torch.distributed.get_process_group_ranks(group)
        except (KeyError, ValueError, RuntimeError):  # a group made outside torch.distributed's registry
            ranks = []
        members = f"{ranks[0]}..{ranks[-1]}/{len(ranks)}" if len(ranks) > 8 else ",".join(map(str, ranks))
        values: dict[str, Any] = {"group": members, "sequence": self._launched[members, point_to_point]}
        self._launched[members, point_to_point] += 1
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
        if work is None and collective.row.op.endswith(".recv"):  # NCCL has one work for a whole batch
            self._batched.append(collective)
        elif work is None or not collective.outputs:
            self._finish(collective)
        else:
            collective.work = work
            self._in_flight[id(work)] = [collective]

    def batch_launched(self, work: Any) -> None:
        if self._batched and work is not None:
            self._batched[0].work = work
            self._in_flight[id(work)], self._batched = self._batched, []

    def waited(self, work: Any) -> None:
        for collective in self._in_flight.pop(id(work), ()):
            self._finish(collective)

    def unfinished(self) -> bool:
        return bool(self._in_flight or self._batched)

    def _finish(self, collective: InFlight) -> None:
        tape, row = self._tape, collective.row
        if row.parent not in (scope.row for scope in tape.scopes):  # waited for outside its module
            row.parent = tape.scopes[-1].row
        index = tape.append(row)
        for name, tensor in collective.outputs:
            row.outputs.append(self._read(tensor, index, Role.RESULT))
            row.output_names.append(name)
        tape.scopes[-1].recent.extend(row.outputs)

    def _read(self, tensor: torch.Tensor, call: int, role: Role) -> int:
        tape = self._tape
        memory = tape.ledger.memory(tensor)
        tape.ledger.invalidate(memory)
        number = tape.ledger.add(tensor, memory, role, call)
        if tape.gradients.loss_scale is not None:
            tape.gradients.scaled[number] = tape.gradients.loss_scale
        if memory is not None and call >= 0:
            memory.written(number)
            memory.uninitialised = False
        return number
