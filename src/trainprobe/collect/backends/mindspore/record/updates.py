"""Recording what an optimizer does to each parameter, on the same 64 elements and bounds as in PyTorch."""

from __future__ import annotations

from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor
from numpy.typing import NDArray

from trainprobe.collect.backends.mindspore import optimizers, values
from trainprobe.collect.backends.mindspore.fingerprints import bounds, sample
from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.record.loss_scales import is_same_scale
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.arguments import to_json
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role, TensorRow


def _can_sample(tensor: Any) -> bool:
    is_float = isinstance(tensor, Tensor) and tensor.dtype in mindspore.dtype.float_type
    return is_float and values.is_readable(tensor) and tensor.size > 0


class Updates:
    def __init__(self, call_graph: CallGraph, returned: dict[int, list[int]]) -> None:
        self._call_graph = call_graph
        self._returned = returned
        self._waiting: list[tuple[CallRow, Parameter, NDArray[Any], list[Tensor]]] = []
        self.skipped = False
        self.step_counts: dict[str, int] = {}  # by weight: the updates that its optimizer had counted before this step

    def before(self, optimizer: Any, gradients: Any, site: Site) -> None:
        """Inside a graph the `gradients` cannot be seen, and are None."""
        call_graph, weights = self._call_graph, optimizers.weights_of(optimizer)
        if not isinstance(gradients, list | tuple) or len(gradients) != len(weights):
            gradients = [None] * len(weights)
        name, states = optimizers.optimizer_name(optimizer), optimizers.states_of(optimizer)
        settings = optimizers.settings_by_weight(optimizer)
        scale, count = optimizers.loss_scale_of(optimizer), optimizers.step_count(optimizer)
        texts = {id(group): to_json(group) for group in {id(group): group for group in settings}.values()}
        for place, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if not _can_sample(weight):
                continue
            row = call_graph.draft(Kind.UPDATE, name, site, texts[id(settings[place])], Phase.OPTIMIZER)
            call_graph.read(row, [("weight", weight)])
            row.module, row.parent = owner_of(call_graph.registry.rows[row.inputs[0]].name), -1
            if count is not None:
                self.step_counts.setdefault(call_graph.registry.rows[row.inputs[0]].name, count)
            row.inputs.append(self._gradient(weight, gradient, row, scale))
            row.input_names.append("gradient")
            for number, tensor in zip(row.inputs, (weight, gradient), strict=True):
                if isinstance(tensor, Tensor):
                    call_graph.registry.add_boundary(number, tensor)
            before = sample(weight)
            sampled = {"weight": weight, "gradient": gradient, **{key: state[place] for key, state in states.items()}}
            for key, tensor in sampled.items():
                if _can_sample(tensor):
                    taken = before if tensor is weight else sample(tensor)
                    taken = taken / np.float32(scale) if key == "gradient" else taken
                    dtype, whole = values.dtype_name(tensor.dtype), tensor if key in states else None
                    row.inputs.append(call_graph.registry.add_values(taken, Role.SAMPLE, dtype, whole=whole))
                    row.input_names.append(f"sample.{key}")
            self._waiting.append((row, weight, before, [s[place] for s in states.values() if _can_sample(s[place])]))

    def _gradient(self, weight: Parameter, gradient: Any, update: CallRow, scale: float) -> int:
        """As the optimizer applies it, which is after dividing it by its own loss `scale`."""
        call_graph = self._call_graph
        if not isinstance(gradient, Tensor):
            call_graph.registry.rows.append(
                TensorRow(Role.UNREAD, values.dtype_name(weight.dtype), weight.shape, False, -1)
            )
            return len(call_graph.registry.rows) - 1
        # Clipping is not a cell, so at module level it shows only in its effect.
        op, earlier = "the script's changes to gradients", self._returned.get(id(weight))
        if call_graph.registry.entry(gradient) is not None:
            earlier, carried = call_graph.resolve([("gradient", gradient)]), call_graph.registry.scale_of(gradient)
            if is_same_scale(carried, scale):
                return earlier[0]
            op = "the unscaling of gradients"
        if not earlier:
            return call_graph.registry.add(gradient, Role.CARRIED, requires_grad=False, scale=scale)
        row = call_graph.draft(Kind.OPAQUE, op, (update.file, update.line), phase=Phase.OPTIMIZER)
        row.module, row.inputs, row.input_names = update.module, earlier[:], ["gradient"] * len(earlier)
        return call_graph.finish(row, [("", gradient)], scale=scale)[0]

    def after(self, *, may_be_skipped: bool = False) -> None:
        """A graph that holds a loss scaler has skipped its update if no weight has changed."""
        call_graph, waiting, self._waiting = self._call_graph, self._waiting, []
        if may_be_skipped and waiting and all(np.array_equal(sample(w), before) for _, w, before, _ in waiting):
            self.skipped = True
            return
        for row, weight, before, states in waiting:
            with np.errstate(all="ignore"):
                update = sample(weight) - before
            index = call_graph.append(row)
            row.outputs = [call_graph.registry.add_values(update, Role.SAMPLE, values.dtype_name(weight.dtype), index)]
            for tensor in filter(_can_sample, (weight, *states)):
                call_graph.registry.add_values(
                    bounds(tensor), Role.SAMPLE, values.dtype_name(tensor.dtype), index, tensor
                )
            row.output_names = [call_graph.registry.rows[row.inputs[0]].name or "update"]
            call_graph.registry.forget(weight)
