"""The calls of one step, and the dataflow between them."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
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
from trainprobe.collect.record.whole import WholeFiles
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import SCRIPT, CallRow, Kind, Phase, Role

_RECENT_TENSORS = 16


@dataclasses.dataclass(slots=True)
class Scope:
    """A cell's call in progress, or the script around them all."""

    row: int = -1
    path: str = ""
    op: str = SCRIPT
    site: Site = NOWHERE
    args: str = "{}"
    keeps_tensors: bool = False
    # What code that is not seen may have read: the cell's inputs and weights, and its latest results.
    inputs: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    weights: Named = dataclasses.field(default_factory=list)
    recent: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT_TENSORS)
    )


class CallGraph:
    def __init__(
        self,
        folder: Folder,
        registry: TensorRegistry,
        names: Names,
        globs: list[str],
        later: Callable[..., None],
        level: str,
    ) -> None:
        self.calls: list[CallRow] = []
        self.registry = registry
        self.names = names
        self.folder = folder
        self.whole = WholeFiles(
            lambda name, data: self.folder.write(name, data, is_private=True), safetensors.numpy.save
        )
        self.sees_calls = level == "api"
        self.scopes = [Scope(keeps_tensors="*" in globs)]
        self.gradients = Gradients(self, later)
        self.from_gradients: dict[int, str] = {}  # what stems from a parameter's gradient, and that one's name
        self.notes: set[str] = set()
        self.kept_calls: set[int] = set()  # those whose tensors and gradients a pre-check keeps whole
        self.micro_step = 0
        self.site = NOWHERE  # of the call that is being put on the call graph
        self.drawn = 0  # a hash of the seed, if unseen code has drawn random numbers
        self._globs = globs
        self._inherited_scales: dict[int, float] = {}  # by the id of a row: the loss scale that its inputs carry

    @property
    def in_script(self) -> bool:
        return len(self.scopes) == 1

    def is_chosen(self, path: str) -> bool:
        """A glob that matches a cell also takes the cells inside it."""
        return any(fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}.*") for glob in self._globs)

    def draft(self, kind: str, op: str, site: Site, args: str = "{}", phase: str = Phase.FORWARD) -> CallRow:
        scope, self.site = self.scopes[-1], site
        return CallRow(kind, phase, op, scope.path, scope.row, self.micro_step, site[0], site[1], args)

    def append(self, row: CallRow) -> int:
        self.calls.append(row)
        return len(self.calls) - 1

    def keep(self, number: int, tensor: Tensor) -> None:
        row = self.registry.rows[number]
        if not row.whole and row.role is not Role.UNREAD and "complex" not in row.dtype:
            copy = np.array(values.to_numpy(tensor), order="C")
            if (scale := self.registry.scale_of(tensor)) != 1:
                copy = np.asarray(copy / np.float32(scale), np.promote_types(copy.dtype, np.float32))
            self.whole.add(number, row, copy, copy.nbytes)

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
        """The numbers of tensors that are about to be read, with an account of any that are new."""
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
        scope = self.scopes[-1]
        row = self.draft(Kind.OPAQUE, scope.op, scope.site if scope.site != NOWHERE else self.site, scope.args)
        weights, scope.weights = scope.weights, []
        scope.inputs += zip([name for name, _ in weights], self.resolve(weights), strict=True)
        known = {number for _, number in scope.inputs}
        others = [number for number in dict.fromkeys(scope.recent) if number not in known]
        inputs = [*scope.inputs, *((f"recent.{place}", number) for place, number in enumerate(others))]
        row.input_names, row.inputs = [name for name, _ in inputs], [number for _, number in inputs]
        row.random_state = self.drawn
        self.drawn = 0
        if not self.sees_calls:
            scope.recent.clear()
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
        scope.keeps_tensors = outer.keeps_tensors or (bool(self._globs) and self.is_chosen(scope.path))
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
            scope.weights = [(name, tensor) for role, name, tensor in weights if role is Role.PARAMETER]

    def leave(self, scope: Scope, outputs: Named) -> None:
        numbers = self.resolve(outputs)
        for number, (_, tensor) in zip(numbers, outputs, strict=True):
            self.registry.add_boundary(number, tensor)
        while self.scopes.pop() is not scope:
            pass
        self.scopes[-1].recent.extend(numbers)
        row = self.calls[scope.row]
        row.outputs, row.output_names = numbers, [name or "output" for name, _ in outputs]
