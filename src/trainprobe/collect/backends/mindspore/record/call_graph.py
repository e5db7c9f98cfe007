"""The calls of one step, and the dataflow between them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import safetensors.numpy
from mindspore import Parameter, Tensor, nn

from trainprobe.collect.backends.mindspore import values
from trainprobe.collect.backends.mindspore.internals import node_of
from trainprobe.collect.backends.mindspore.names import Names, own_weights
from trainprobe.collect.backends.mindspore.record.gradients import Gradients
from trainprobe.collect.backends.mindspore.record.tensor_registry import TensorRegistry
from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.record.arguments import Named
from trainprobe.collect.record.call_graph import BaseCallGraph, Scope
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role


class CallGraph(BaseCallGraph):
    def __init__(
        self,
        folder: Folder,
        level: str,
        globs: list[str],
        registry: TensorRegistry,
        names: Names,
        later: Callable[..., None],
    ) -> None:
        super().__init__(folder, level, globs, safetensors.numpy.save)
        self.registry = registry
        self.names = names
        self.gradients = Gradients(self, registry, later)
        self.from_gradients: dict[int, str] = {}  # what stems from a parameter's gradient, and that one's name
        self.site = NOWHERE  # of the call that is being put on the call graph
        self.drawn = 0  # a hash of the seed, if unseen code has drawn random numbers
        self._inherited_scales: dict[int, float] = {}  # by the id of a row: the loss scale that its inputs carry

    def draft(self, kind: str, op: str, site: Site, args: str = "{}", phase: str = Phase.FORWARD) -> CallRow:
        self.site = site
        return super().draft(kind, op, site, args, phase)

    def keep(self, number: int, tensor: Tensor) -> None:
        row = self.registry.rows[number]
        if not row.whole and row.role is not Role.UNREAD and "complex" not in row.dtype:
            copy = np.array(values.to_numpy(tensor), order="C")
            if (scale := self.registry.scale_of(tensor)) != 1:
                copy = np.asarray(copy / np.float32(scale), np.promote_types(copy.dtype, np.float32))
            row.whole = self.whole.add(number, copy, copy.nbytes)

    def is_data(self, tensors: Named) -> bool:
        """True on a batch's way into the model. Preparing a batch is not recorded; the batch is."""
        return self.in_script and not any(
            isinstance(tensor, Parameter) or self.registry.is_computed(tensor) or self._is_unseen_result(tensor)
            for _, tensor in tensors
        )

    def _is_unseen_result(self, tensor: Tensor) -> bool:
        """MindSpore follows a batch's gradient too, so a node tells a result only once a model has run."""
        node = node_of(tensor) if self.gradients.has_graph else None
        return node is not None and not node.is_leaf() and self.gradients.reaches_claimed(node)

    def read(self, row: CallRow, tensors: Named) -> None:
        row.inputs, row.input_names = self.resolve(tensors), [name for name, _ in tensors]
        if self.registry.has_scales:
            scales = [scale for _, tensor in tensors if (scale := self.registry.scale_of(tensor)) != 1]
            self._inherited_scales[id(row)] = max(scales, default=1.0)

    def resolve(self, tensors: Named) -> list[int]:
        numbers = [self._explain(tensor) for _, tensor in tensors]
        if -1 in numbers:
            adopted = iter(self._adopt([named for named, number in zip(tensors, numbers, strict=True) if number < 0]))
            numbers = [next(adopted) if number < 0 else number for number in numbers]
        if self.scopes[-1].keeps_tensors:
            for number, (_, tensor) in zip(numbers, tensors, strict=True):
                self.keep(number, tensor)
        return numbers

    def _explain(self, tensor: Tensor) -> int:
        """Record a tensor that is a weight, a batch or a rewritten view. -1 if unseen code made it."""
        registry = self.registry
        if (number := registry.known(tensor)) >= 0:
            return number
        weight = self.names.weight(tensor)
        entry = registry.entry(tensor, by_memory=weight is None)
        if entry is not None:
            if not (writes := registry.writes_since(entry)):
                return entry.number
            row = self.draft(Kind.ALIAS, "memory written in place", self.site)
            row.inputs = [entry.number, *writes]
            row.input_names = [f"recent.{place}" for place in range(len(row.inputs))]
            return self.finish(row, [("", tensor)])[0]
        if weight is not None and (weight[1] or not registry.is_carried(tensor)):
            trains = isinstance(tensor, Parameter) and tensor.requires_grad
            number = registry.add(tensor, weight[0], name=weight[1], requires_grad=trains)
            self.gradients.note_weight(tensor, number)
            return number
        if registry.is_carried(tensor):
            return registry.add(tensor, Role.CARRIED, requires_grad=False)
        if self.in_script and not self._is_unseen_result(tensor):
            return registry.add(tensor, Role.INPUT, requires_grad=False)
        return -1

    def _adopt(self, tensors: Named) -> list[int]:
        """Attribute tensors to the enclosing cell's own code, which was seen only at its boundaries."""
        row = self.draft_unseen(lambda: self.site)
        row.random_state, self.drawn = self.drawn, 0
        return self.finish(row, tensors)

    def finish(
        self,
        row: CallRow,
        outputs: Named,
        inputs: Named | None = None,
        written: Named | None = None,
        *,
        fresh: bool = False,
        keep: bool = False,
        scale: float | None = None,
    ) -> list[int]:
        """Put a call on the call graph with its outputs, and follow their gradients.

        Where the call's `inputs` are given, an output that is one of them, unchanged, keeps its number, unless
        it is to be read `fresh`. The outputs carry the loss scale of the inputs, unless another `scale` is given.
        """
        registry, index = self.registry, self.append(row)
        inherited = self._inherited_scales.pop(id(row), 1.0)
        if keep:
            self.kept_calls.add(index)
        trains = any(registry.rows[number].requires_grad for number in row.inputs)
        nodes = []
        for name, tensor in outputs:
            is_written = any(tensor is other for _, other in written or ())
            nodes.append(None if isinstance(tensor, Parameter) or self.gradients.in_function else node_of(tensor))
            number = registry.known(tensor)
            if is_written or number < 0 or ((fresh or inputs is None) and number not in row.outputs):
                is_view = not (is_written or fresh) and inputs is not None and registry.shares_memory(tensor, inputs)
                weight = self.names.weight(tensor) if is_written else None
                if is_written:
                    registry.forget(tensor)
                number = registry.add(
                    tensor,
                    Role.VIEW if is_view else Role.RESULT,
                    index,
                    weight[1] if weight else "",
                    requires_grad=trains and self.gradients.differentiates(tensor, nodes[-1]),
                    written=is_written,
                    scale=scale or inherited,
                )
                if weight:
                    self.gradients.note_weight(tensor, number)
            if keep or self.scopes[-1].keeps_tensors:
                self.keep(number, tensor)
            row.outputs.append(number)
            row.output_names.append(name)
        self.scopes[-1].recent.extend(row.outputs)
        self.gradients.follow(index, outputs, nodes, inputs or [])
        return row.outputs

    def enter(self, cell: nn.Cell, scope: Scope, site: Site, inputs: Named, micro_step: int) -> None:
        outer, self.micro_step = self.scopes[-1], micro_step
        path = self.names.path(cell, search=self.in_script)
        scope.path = outer.path if path is None else path
        scope.keeps_tensors = outer.keeps_tensors or self.is_chosen(scope.path)
        row = self.draft(Kind.MODULE, scope.op, site, scope.args)
        row.module = scope.path
        self.read(row, inputs)
        scope.inputs, scope.row = list(zip(row.input_names, row.inputs, strict=True)), self.append(row)
        for number, (_, tensor) in zip(row.inputs, inputs, strict=True):
            self.registry.add_boundary(number, tensor)
        self.scopes.append(scope)
        if scope.keeps_tensors:
            self.resolve(inputs)
        if not self.sees_calls:
            weights = list(own_weights(cell))
            buffers = [(name, tensor) for role, name, tensor in weights if role is Role.BUFFER]
            scope.inputs += zip([name for name, _ in buffers], self.resolve(buffers), strict=True)
            scope.weights = lambda: [(name, tensor) for role, name, tensor in weights if role is Role.PARAMETER]

    def leave(self, scope: Scope, outputs: Named) -> None:
        numbers = self.resolve(outputs)
        for number, (_, tensor) in zip(numbers, outputs, strict=True):
            self.registry.add_boundary(number, tensor)
        self.close_scope(scope, outputs, numbers)
