"""Recording collectives, at their primitives: those are below every function that a script may have imported."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from mindspore import communication

from trainprobe.collect.backends.mindspore.internals import WORLD_GROUP
from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.arguments import Named, to_json
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import CallRow, Kind, Phase

_NAMES = {"isend": "send", "irecv": "recv", "receive": "recv", "allto_all": "all_to_all"}
_VALUES = {"op": "reduction", "op_type": "reduction", "root_rank": "root", "dest_rank": "peer", "src_rank": "peer"}
_BUFFERS = ("other", "tensor_list", "gather_list")  # arguments that are only written


@functools.cache
def members_of(group: str) -> tuple[int, ...]:
    try:
        if group.endswith(WORLD_GROUP):
            return tuple(range(communication.get_group_size()))
        return tuple(communication.get_process_group_ranks(group))
    except (RuntimeError, ValueError, TypeError):
        return ()


def collective_name(operator: Operator) -> str:
    """As PyTorch has it."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", operator.collective).lower()
    return _NAMES.get(name, name)


class Collectives:
    def __init__(self, call_graph: CallGraph) -> None:
        self._call_graph = call_graph
        self._in_flight: dict[int, tuple[Any, CallRow, Named]] = {}
        call_graph.gradients.on_collective = self._backward

    @property
    def unfinished(self) -> bool:
        return bool(self._in_flight)

    def before(self, operator: Operator, tensors: Named, given: dict[str, Any], site: Site) -> CallRow | None:
        call_graph = self._call_graph
        name = collective_name(operator)
        is_direct = name in ("send", "recv")
        values = call_graph.number_collective(members_of(str(given.get("group", ""))), is_direct=is_direct)
        values |= {_VALUES[key]: value for key, value in given.items() if key in _VALUES}
        values |= {"peer" if is_direct else "root": given[key] for key in ("src", "dst") if key in given}
        inputs = [(place, tensor) for place, tensor in tensors if place.partition(".")[0] not in _BUFFERS]
        if name == "recv" or (name == "broadcast" and given.get("src", 0) != given.get("rank_id", 0)):
            inputs = []
        if name != "recv" and call_graph.is_data(tensors):  # batches, counters and timings
            for _, tensor in tensors:
                call_graph.registry.forget(tensor)
            return None
        row = call_graph.draft(
            Kind.COLLECTIVE, f"mindspore.distributed.{name}", site, to_json(values), Phase.COMMUNICATION
        )
        call_graph.read(row, [(f"input.{place}", tensor) for place, (_, tensor) in enumerate(inputs)])
        return row

    def launched(self, row: CallRow, tensors: Named, result: Any, *, is_asynchronous: bool) -> None:
        """A result is read after its wait."""
        lists = [named for named in tensors if named[0].partition(".")[0] in _BUFFERS]
        outputs = [] if row.op.endswith(".send") else lists or tensors_in(result)
        if not lists and row.op.endswith((".recv", ".broadcast", ".all_reduce", ".reduce")) and outputs:
            # In place, the primitive returns another object for the tensor that the script goes on with.
            outputs = [(n, t) for n, t in tensors[:1] if self._call_graph.registry.is_same(t, outputs[0][1])] or outputs
        outputs = [(f"output.{place}", tensor) for place, (_, tensor) in enumerate(outputs)]
        handle = result[-1] if isinstance(result, tuple) and hasattr(result[-1], "wait") else None
        if handle is not None and outputs and is_asynchronous:
            self._in_flight[id(handle)] = handle, row, outputs
        else:
            self._finish(row, outputs)

    def waited(self, handle: Any) -> None:
        if (found := self._in_flight.pop(id(handle), None)) is not None:
            self._finish(*found[1:])

    def _finish(self, row: CallRow, outputs: Named) -> None:
        call_graph = self._call_graph
        call_graph.adopt_collective(row)
        if row.inputs and row.inputs[0] in call_graph.from_gradients and call_graph.in_script:
            row.module = owner_of(call_graph.from_gradients[row.inputs[0]])
        call_graph.finish(row, outputs, written=outputs)
        if row.inputs and row.inputs[0] in call_graph.from_gradients:
            call_graph.from_gradients |= dict.fromkeys(row.outputs, call_graph.from_gradients[row.inputs[0]])

    def _backward(self, row: CallRow) -> None:
        """A collective's gradient is a collective too, with a number of its own."""
        members = json.loads(self._call_graph.calls[row.forward].args)["group"]
        row.phase, row.forward = Phase.COMMUNICATION, -1
        row.args = to_json(self._call_graph.number_collective(members, is_direct=row.op.endswith((".send", ".recv"))))

    def reduced(self, reducer: Any, gradients: Named, results: Named, site: Site) -> None:
        """DistributedGradReducer is compiled, but all that it does is known."""
        call_graph = self._call_graph
        primitives = [*getattr(reducer, "op_list", ()), getattr(reducer, "allreduce", None)]
        reduction = {"reduction": "avg" if reducer.mean else "sum"}
        for (_, gradient), (_, result) in zip(gradients, results, strict=True):
            args = to_json(call_graph.number_collective(members_of(getattr(primitives[0], "group", ""))) | reduction)
            row = call_graph.draft(Kind.COLLECTIVE, "mindspore.distributed.all_reduce", site, args, Phase.COMMUNICATION)
            call_graph.read(row, [("input.0", gradient)])
            self._finish(row, [("output.0", result)])
