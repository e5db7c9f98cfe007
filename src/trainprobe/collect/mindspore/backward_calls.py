"""Recording a gradient function: the loss that starts it and the gradients that it returns."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from trainprobe.collect.arguments import Named
from trainprobe.collect.callsite import Site
from trainprobe.collect.mindspore.loss_scales import scale_in
from trainprobe.collect.mindspore.names import owner_of
from trainprobe.collect.mindspore.releases import HAS_NODES
from trainprobe.collect.mindspore.tape import Tape
from trainprobe.store.schema import CallRow, Kind, Phase, Role

_GRAD = "mindspore.grad"
_NO_NODES_NOTE = "this release of MindSpore shows the backward pass only in the gradients that it returns"


class BackwardCalls:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.returned: dict[int, list[int]] = {}  # by the id of a parameter: its gradients in this step
        self.largest_scale: float | None = None

    def begin(self, losses: Named, site: Site, sens: Any = None) -> None:
        tape = self._tape
        row = tape.draft(Kind.LOSS, _GRAD, site)
        tape.read(row, [(f"loss.{place}", loss) for place, (_, loss) in enumerate(losses)])
        tape.gradients.loss_row = tape.append(row)
        given, tape.gradients.given_scale = tape.gradients.given_scale, 1.0
        for _, loss in losses if given != 1 and not tape.sees_calls else ():
            if (entry := tape.ledger.entry(loss)) is not None and entry.scale == 1:  # made unseen from the scaled one
                tape.ledger.divide(entry, given)
        self.note_scale(max((tape.ledger.scale_of(loss) for _, loss in losses), default=1.0) * scale_in(sens))

    def note_scale(self, scale: float) -> None:
        self._tape.gradients.loss_scale = scale
        if scale != 1:
            self.largest_scale = max(scale, self.largest_scale or 0)

    def end(self, weights: list[Parameter], results: Named, site: Site) -> None:
        """The `results` end with a gradient for each of the `weights`; those of inputs come first."""
        tape, loss = self._tape, self._tape.gradients.loss_row
        first = len(results) - len(weights)
        pairs = [(w, g) for w, (_, g) in zip(weights, results[max(first, 0) :], strict=False) if w.shape == g.shape]
        if not HAS_NODES and loss >= 0:
            tape.notes.add(_NO_NODES_NOTE)
            row = tape.draft(Kind.OPAQUE, _GRAD, site)
            tape.read(row, [((tape.names.weight(weight) or (None, ""))[1], weight) for weight, _ in pairs])
            row.outputs, row.output_names = tape.calls[loss].inputs[:1], [""]
            self.unseen(tape.append(row), pairs)
        self.record_gradients(pairs, site)
        for _, gradient in results:
            if tape.ledger.entry(gradient) is None:  # of an input, or of a weight that the loss does not use
                tape.ledger.add(gradient, Role.CARRIED, requires_grad=False, scale=tape.gradients.loss_scale)
        tape.gradients.end_graph()

    def unseen(self, forward: int, pairs: list[tuple[Parameter, Tensor]]) -> None:
        """Where only the results of the backward pass can be seen: a call for each cell's weights, the last first."""
        tape, call = self._tape, self._tape.calls[forward]
        seed = tape.ledger.add_values(np.ones((), np.float32), Role.INPUT, "float32")
        numbers = tape.resolve([("", weight) for weight, _ in pairs])
        rows: dict[str, int] = {}
        for number, (_, gradient) in sorted(zip(numbers, pairs, strict=True), key=lambda found: -found[0]):
            name = tape.ledger.rows[number].name
            if (owner := owner_of(name)) not in rows:
                place = owner, -1, call.micro_step, call.file, call.line
                row = CallRow(Kind.OPAQUE, Phase.BACKWARD, call.op, *place, forward=forward)
                row.inputs, row.input_names, rows[owner] = [seed], ["grad"], tape.append(row)
            row = tape.calls[rows[owner]]
            row.outputs.append(tape.gradients.read(gradient, rows[owner], [], number))
            row.output_names.append(name)
            tape.gradients.parts[number] = [(row.outputs[-1], gradient)]

    def record_gradients(self, pairs: list[tuple[Parameter, Tensor]], site: Site) -> None:
        tape = self._tape
        for weight, gradient in pairs:
            parameter = tape.ledger.known(weight)
            if not (parts := tape.gradients.parts.pop(parameter, None)):
                continue
            name = tape.ledger.rows[parameter].name
            row = tape.draft(Kind.GRADIENT, _GRAD, site, phase=Phase.BACKWARD)
            row.module, row.parent = owner_of(name), -1
            row.inputs = [parameter, *(number for number, _ in parts)]
            row.input_names = ["parameter", *(f"part.{place}" for place in range(len(parts)))]
            number = tape.gradients.read(gradient, tape.append(row), parts if len(parts) == 1 else [], parameter)
            row.outputs, row.output_names = [number], [name or "grad"]
            tape.from_gradients[number] = name
            self.returned.setdefault(id(weight), []).append(number)
            if tape.is_chosen(row.module):
                tape.keep(number, gradient)
