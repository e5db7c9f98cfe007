"""Recording a gradient function: the loss that starts it and the gradients that it returns."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from trainprobe.collect.backends.mindspore.internals import HAS_NODES
from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.record.loss_scales import scale_in
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.arguments import Named
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role

_GRAD = "mindspore.grad"
_NO_NODES_NOTE = "this release of MindSpore shows the backward pass only in the gradients that it returns"


class BackwardCalls:
    def __init__(self, call_graph: CallGraph) -> None:
        self._call_graph = call_graph
        self.returned: dict[int, list[int]] = {}  # by the id of a parameter: its gradients in this step
        self.largest_scale: float | None = None

    def begin(self, losses: Named, site: Site, sens: Any = None) -> None:
        call_graph = self._call_graph
        row = call_graph.draft(Kind.LOSS, _GRAD, site)
        call_graph.read(row, [(f"loss.{place}", loss) for place, (_, loss) in enumerate(losses)])
        call_graph.gradients.loss_row = call_graph.append(row)
        given, call_graph.gradients.given_scale = call_graph.gradients.given_scale, 1.0
        for _, loss in losses if given != 1 and not call_graph.sees_calls else ():
            if (
                entry := call_graph.registry.entry(loss)
            ) is not None and entry.scale == 1:  # made unseen from the scaled one
                call_graph.registry.divide(entry, given)
        self.note_scale(max((call_graph.registry.scale_of(loss) for _, loss in losses), default=1.0) * scale_in(sens))

    def note_scale(self, scale: float) -> None:
        self._call_graph.gradients.loss_scale = scale
        if scale != 1:
            self.largest_scale = max(scale, self.largest_scale or 0)

    def end(self, weights: list[Parameter], results: Named, site: Site) -> None:
        """The `results` end with a gradient for each of the `weights`; those of inputs come first."""
        call_graph, loss = self._call_graph, self._call_graph.gradients.loss_row
        first = len(results) - len(weights)
        pairs = [(w, g) for w, (_, g) in zip(weights, results[max(first, 0) :], strict=False) if w.shape == g.shape]
        if not HAS_NODES and loss >= 0:
            call_graph.notes.add(_NO_NODES_NOTE)
            row = call_graph.draft(Kind.OPAQUE, _GRAD, site)
            call_graph.read(row, [((call_graph.names.weight(weight) or (None, ""))[1], weight) for weight, _ in pairs])
            row.outputs, row.output_names = call_graph.calls[loss].inputs[:1], [""]
            self.unseen(call_graph.append(row), pairs)
        self.record_gradients(pairs, site)
        for _, gradient in results:
            if call_graph.registry.entry(gradient) is None:  # of an input, or of a weight that the loss does not use
                call_graph.registry.add(
                    gradient, Role.CARRIED, requires_grad=False, scale=call_graph.gradients.loss_scale
                )
        call_graph.gradients.end_graph()

    def unseen(self, forward: int, pairs: list[tuple[Parameter, Tensor]]) -> None:
        """Where only the results of the backward pass can be seen: a call for each cell's weights, the last first."""
        call_graph, call = self._call_graph, self._call_graph.calls[forward]
        seed = call_graph.registry.add_values(np.ones((), np.float32), Role.INPUT, "float32")
        numbers = call_graph.resolve([("", weight) for weight, _ in pairs])
        rows: dict[str, int] = {}
        for number, (_, gradient) in sorted(zip(numbers, pairs, strict=True), key=lambda found: -found[0]):
            name = call_graph.registry.rows[number].name
            if (owner := owner_of(name)) not in rows:
                place = owner, -1, call.micro_step, call.file, call.line
                row = CallRow(Kind.OPAQUE, Phase.BACKWARD, call.op, *place, forward=forward)
                row.inputs, row.input_names, rows[owner] = [seed], ["grad"], call_graph.append(row)
            row = call_graph.calls[rows[owner]]
            row.outputs.append(call_graph.gradients.read(gradient, rows[owner], [], number))
            row.output_names.append(name)
            call_graph.gradients.parts[number] = [(row.outputs[-1], gradient)]

    def record_gradients(self, pairs: list[tuple[Parameter, Tensor]], site: Site) -> None:
        call_graph = self._call_graph
        for weight, gradient in pairs:
            parameter = call_graph.registry.known(weight)
            if not (parts := call_graph.gradients.take_parts(parameter)):
                continue
            name = call_graph.registry.rows[parameter].name
            row = call_graph.draft(Kind.GRADIENT, _GRAD, site, phase=Phase.BACKWARD)
            row.module, row.parent = owner_of(name), -1
            row.inputs = [parameter, *(number for number, _ in parts)]
            row.input_names = ["parameter", *(f"part.{place}" for place in range(len(parts)))]
            number = call_graph.gradients.read(
                gradient, call_graph.append(row), parts if len(parts) == 1 else [], parameter
            )
            row.outputs, row.output_names = [number], [name or "grad"]
            call_graph.from_gradients[number] = name
            self.returned.setdefault(id(weight), []).append(number)
            if call_graph.is_chosen(row.module):
                call_graph.keep(number, gradient)
