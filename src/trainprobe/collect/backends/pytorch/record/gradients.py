"""The backward pass, seen through hooks on the autograd nodes that each call made."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from trainprobe.collect.backends.pytorch.arguments import Named, to_json
from trainprobe.collect.backends.pytorch.hooks.graphs import keep_freeing_flat
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.record.directions import Directions
from trainprobe.collect.backends.pytorch.record.hidden_writes import HiddenWrites
from trainprobe.collect.backends.pytorch.record.main_gradients import MainGradients, returns_placeholder
from trainprobe.collect.backends.pytorch.record.tensor_registry import TensorRegistry
from trainprobe.collect.record.call_graph import BaseCallGraph
from trainprobe.collect.record.recomputation import Originals
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role

_CLAIM = "trainprobe"
_NO_PARTS = -2
_MAX_NODES = 50_000  # a running total can drag the graphs of all earlier steps behind it
# Where a gradient enters a node, or leaves it: its slot, the tensor that it is the gradient of, and its name.
_Edge = tuple[int, int, str]


class ForwardGraph(BaseCallGraph):
    """What the gradients need of the call graph that they are added to."""

    registry: TensorRegistry
    names: Names
    directions: Directions
    hidden_writes: HiddenWrites
    originals: Originals
    backward_depth: int


@dataclasses.dataclass(slots=True)
class _Backward:
    """The gradient of one forward call. It refers to no node, so it keeps no graph alive."""

    owner: object
    forward: int
    keeps_tensors: bool
    is_foreign: bool = False  # its code is not PyTorch's, so it may write tensors without raising their versions
    weights: tuple[int, ...] = ()  # of such a call
    first_tensor: int = 0  # of those that were recorded while it ran
    nodes: str = "{}"
    arrived: dict[str, int] = dataclasses.field(default_factory=dict)
    row: int = -1


@dataclasses.dataclass(slots=True)
class _Claim:
    """Kept on a node: whose it is, and which recorded tensors its outputs are."""

    backward: _Backward
    tensors: dict[int, int]
    watched: tuple[int, ...] = ()  # among its slots


class _Door:
    """All that a hook holds of the recorder. A graph that outlives the step must not keep the step's records."""

    def __init__(self, gradients: Gradients, guarded: Callable[..., object]) -> None:
        self.behind: tuple[Gradients, Callable[..., object]] | None = gradients, guarded

    def __call__(self, method: Callable[..., None], *args: Any) -> None:
        if (behind := self.behind) is not None:
            behind[1](method, behind[0], *args)


class Gradients:
    def __init__(self, call_graph: ForwardGraph, guarded: Callable[..., object]) -> None:
        self._call_graph = call_graph
        self._door = _Door(self, guarded)
        self._token = object()
        self.parts: dict[int, list[int]] = {}  # by forward tensor: the gradients on their way to it
        self.leaves: dict[int, torch.Tensor] = {}  # the parameters that this step's graphs reach
        self.loss_scale: torch.Tensor | None = None
        self.scaled: dict[int, torch.Tensor] = {}  # the gradients that carry a loss scale
        self.unscaled: set[int] = set()  # those of them whose memory has lost it since
        self._hooked: set[int] = set()  # the forward tensors whose gradients the job's hooks get
        self.on_total: Callable[[int, torch.Tensor], None] | None = None  # for the results that are watched
        self.main = MainGradients(call_graph.registry)

    def close(self) -> None:
        self._door.behind = None
        self.leaves.clear()

    def scale_of(self, number: int) -> torch.Tensor | None:
        return self.scaled.get(number)

    def number_of(self, tensor: torch.Tensor) -> int:
        """The result that a tensor was, by its place in the graph. -1 if it is not known."""
        claim = None if tensor.grad_fn is None else self._claim_of(tensor.grad_fn)
        return -1 if claim is None else claim.tensors.get(tensor.output_nr, -1)

    def hook_added(self, tensor: torch.Tensor) -> None:
        if not tensor.is_leaf and (number := self._call_graph.registry.peek(tensor)) >= 0:
            self._hooked.add(number)

    def watch(self, tensor: torch.Tensor, number: int) -> None:
        """Its gradient goes to `on_total` once it is recorded, and before the call that made the tensor reads it."""
        node, slot = tensor.grad_fn, tensor.output_nr
        if node is not None and (claim := self._claim_of(node)) is not None and slot not in claim.watched:
            claim.watched += (slot,)
            node.register_prehook(
                functools.partial(self._door, Gradients._total, claim.backward, (slot, number, "grad"))
            )

    def _total(self, backward: _Backward, entry: _Edge, gradients: Sequence[torch.Tensor | None]) -> None:
        slot, tensor, _ = entry
        call = self._call_graph.calls[backward.forward] if backward.forward >= 0 else None
        if tensor in self.parts and call is not None and tensor in call.outputs and tensor not in call.inputs:
            self._enter(backward, entry, gradients)
        if (gradient := gradients[slot]) is not None and self.on_total and len(self.parts.get(tensor, ())) < 2:
            self.on_total(tensor, gradient)

    def follow(self, forward: int, outputs: Named, numbers: list[int]) -> None:
        """Claim the nodes that a call made, and hook those where gradients enter and leave it."""
        call, backward = self._call_graph.calls[forward], None
        fresh: list[Any] = []
        entry: _Edge | None = None
        for place, (_, tensor) in enumerate(outputs):
            try:
                node = tensor.grad_fn
            except RuntimeError:  # a view that was made and written without gradients, as initialisers do
                continue
            if node is None:
                continue
            if backward is None:
                keeps_tensors = self._call_graph.scopes[-1].keeps_tensors or forward in self._call_graph.kept_calls
                backward = _Backward(self._token, forward, keeps_tensors, _is_foreign(call.kind, call.op))
            number, slot = numbers[place], tensor.output_nr
            # Such a node hands the gradient on unchanged; only a custom function can do more.
            passes_on = number in call.inputs and call.kind != Kind.FUNCTION
            claim = self._claim_of(node)
            # An earlier call's inner node: part of its gradient comes from inside that call, unrecorded.
            is_inner = claim is not None and claim.backward is not backward
            if claim is None:
                claim = _put_claim(node, _Claim(backward, {}))
                if not passes_on:
                    fresh.append(node)
            if slot in claim.tensors:
                continue
            claim.tensors[slot] = number
            if passes_on:
                continue
            if is_inner:
                self._hook_entry(node, claim.backward, (slot, _NO_PARTS, f"inner{len(claim.tensors)}"))
            elif len(outputs) > 1 or backward.is_foreign:
                self._hook_entry(node, backward, (slot, number, f"grad.{place}" if len(outputs) > 1 else "grad"))
            else:
                entry = slot, number, "grad"
        if backward is not None and fresh:
            self._claim_interior(backward, fresh, entry)

    def pass_through(self, inputs: Named, outputs: Named, first_original: int) -> None:
        """For a reentrant checkpoint: the recomputed calls, not its node, account for the gradient."""
        for _, tensor in inputs:  # the recomputation sees only detached copies of these
            if tensor.requires_grad and tensor.is_leaf and (number := self._call_graph.registry.peek(tensor)) >= 0:
                self._note_leaf(number, tensor)
        for (_, tensor), number in zip(outputs, self._call_graph.resolve(outputs), strict=True):
            if (node := tensor.grad_fn) is not None:
                if (claim := self._claim_of(node)) is None:
                    claim = _put_claim(node, _Claim(_Backward(self._token, -1, False), {}))
                    node.register_prehook(functools.partial(self._door, Gradients._repeat_from, first_original))
                claim.tensors[tensor.output_nr] = number

    def stand_for(self, tensor: torch.Tensor, number: int) -> None:
        """Gradients that reach the tensor are those of `number`. The caller accounts for what lies behind it."""
        if (node := tensor.grad_fn) is not None:
            claim = self._claim_of(node) or _put_claim(node, _Claim(_Backward(self._token, -1, False), {}))
            claim.tensors.setdefault(tensor.output_nr, number)
        elif tensor.requires_grad:
            self._note_leaf(number, tensor)

    def _repeat_from(self, position: int, _arrived: object) -> None:
        self._call_graph.originals.repeat_from(position)

    def _claim_of(self, node: Any) -> _Claim | None:
        claim = node.metadata.get(_CLAIM)
        return claim if claim is not None and claim.backward.owner is self._token else None

    def _hook_entry(self, node: Any, backward: _Backward, entry: _Edge) -> None:
        node.register_prehook(functools.partial(self._door, Gradients._enter, backward, entry))

    def _claim_interior(self, backward: _Backward, nodes: list[Any], entry: _Edge | None) -> None:
        """`entry` is the first node's. PyTorch's own nodes leave what arrives as it is, so one hook can read both."""
        call = self._call_graph.calls[backward.forward]
        for node in nodes:  # grows as we go
            exits: list[_Edge] = []
            for slot, (child, output_nr) in enumerate(node.next_functions):
                if child is None:
                    continue
                claim = child.metadata.get(_CLAIM)
                if claim is None and (leaf := _leaf_behind(child)) is not None:
                    target = self._leaf_number(leaf, call)
                    if isinstance(node, BackwardCFunction) and leaf is getattr(child, "variable", None):
                        backward.weights += (target,)
                elif claim is None:
                    if len(nodes) < _MAX_NODES:
                        _put_claim(child, _Claim(backward, {}))
                        nodes.append(child)
                    continue
                elif claim.backward.owner is self._token and (
                    output_nr in claim.tensors or claim.backward is not backward
                ):
                    target = claim.tensors.get(output_nr, -1)
                else:
                    continue
                exits.append((slot, target, self._input_name(call, target)))
            if exits:
                node.register_hook(functools.partial(self._door, Gradients._leave, backward, entry, tuple(exits)))
            elif entry is not None:
                self._hook_entry(node, backward, entry)
            entry = None
        if call.kind == Kind.OPAQUE:  # the nodes are all that tells what unseen code did
            backward.nodes = to_json({"nodes": sorted({node.name() for node in nodes})})

    def _leaf_number(self, leaf: torch.Tensor, call: CallRow) -> int:
        call_graph = self._call_graph
        number = call_graph.registry.peek(leaf)
        if number < 0:
            memory = call_graph.registry.memory(leaf)
            role, name = call_graph.names.weight(leaf) or (Role.INPUT, "")
            if memory is not None:
                memory.name = name
            number = call_graph.registry.add(leaf, memory, role)
        if call.kind == Kind.OPAQUE and number not in call.inputs and not call_graph.backward_depth:
            call.inputs.append(number)
            call.input_names.append(call_graph.registry.rows[number].name or "leaf")
        self._note_leaf(number, leaf)
        return number

    def _note_leaf(self, number: int, leaf: torch.Tensor) -> None:
        is_copy = self._call_graph.backward_depth and number in self.leaves
        if isinstance(leaf, torch.nn.Parameter) or (self._call_graph.registry.rows[number].call < 0 and not is_copy):
            self.leaves[number] = leaf

    @staticmethod
    def _input_name(call: CallRow, number: int) -> str:
        return call.input_names[call.inputs.index(number)] if number in call.inputs else ""

    def read(self, gradient: torch.Tensor, call: int, *, again: bool, may_be_view: bool = True) -> int:
        registry = self._call_graph.registry
        memory = registry.memory(gradient)
        if again:
            registry.invalidate(memory)
        number, unchanged = registry.lookup(gradient, memory)
        if not unchanged:
            is_view = may_be_view and number < 0 and not again and memory is not None and bool(memory.views)
            number = registry.add(gradient, memory, Role.VIEW if is_view else Role.RESULT, call)
            if self.loss_scale is not None:
                self.scaled[number] = self.loss_scale
        return number

    def _row(self, kind: str, backward: _Backward) -> CallRow:
        call = self._call_graph.calls[backward.forward]
        place = call.module, -1, call.micro_step, call.file, call.line
        return CallRow(kind, Phase.BACKWARD, call.op, *place, "{}", backward.forward)

    def _enter(self, backward: _Backward, entry: _Edge, gradients: Sequence[torch.Tensor | None]) -> None:
        slot, tensor, name = entry
        gradient = gradients[slot]
        if gradient is None:
            return
        call_graph = self._call_graph
        parts = self.parts.pop(tensor, [])
        number = call_graph.registry.peek(gradient)
        if len(parts) > 1 or number < 0:
            row = self._row(Kind.SUM, backward)
            row.inputs, row.input_names = parts, [f"part.{place}" for place in range(len(parts))]
            number = self.read(gradient, call_graph.append(row), again=True)
            row.outputs, row.output_names = [number], [name]
        elif tensor in self._hooked and (memory := call_graph.registry.memory(gradient)) is not None:
            row = self._row(Kind.SUM, backward)  # if the hook has run a kernel in place
            row.output_names, site = [name], (row.file, row.line)
            number = call_graph.hidden_writes.read_again(
                number, gradient, memory, site, lambda: row, self.scale_of(number)
            )
        if backward.keeps_tensors:
            call_graph.keep(number, gradient)
        if tensor in call_graph.registry.boundaries:
            call_graph.registry.add_boundary(number, gradient)
        backward.arrived[name] = number
        backward.row, backward.first_tensor = -1, len(call_graph.registry.rows)
        for weight in backward.weights:
            if weight in self.leaves:
                self.main.call_starts(weight, self.leaves[weight])

    def _forget(self, gradients: Sequence[torch.Tensor | None], since: int) -> None:
        """A kernel may have put its results into a gradient that arrived, or into a saved tensor."""
        registry = self._call_graph.registry
        for memory in (registry.memory(gradient) for gradient in gradients if gradient is not None):
            if memory is not None and all(number < since for number, _ in memory.views.values()):
                registry.invalidate(memory)
                memory.uninitialised = False

    def _leave(
        self,
        backward: _Backward,
        entry: _Edge | None,
        exits: Sequence[_Edge],
        gradients: Sequence[torch.Tensor | None],
        arrived: Sequence[torch.Tensor | None],
    ) -> None:
        if entry is not None:
            self._enter(backward, entry, arrived)
        call_graph = self._call_graph
        if backward.row < 0:
            row = self._row(call_graph.calls[backward.forward].kind, backward)
            row.args = backward.nodes
            row.input_names, row.inputs = list(backward.arrived), list(backward.arrived.values())
            backward.row = call_graph.append(row)
        row = call_graph.calls[backward.row]
        if backward.is_foreign:
            self._forget(gradients, backward.first_tensor)
        for slot, target, name in exits:
            gradient, weight = gradients[slot], self.leaves.get(target) if target in backward.weights else None
            if gradient is None or (weight is not None and returns_placeholder(weight)):
                number = -1
            else:
                number = self.read(gradient, backward.row, again=False, may_be_view=not backward.is_foreign)
                if backward.keeps_tensors:
                    call_graph.keep(number, gradient)
                if target in call_graph.registry.boundaries:
                    call_graph.registry.add_boundary(number, gradient)
                call_graph.directions.gradient_left(call_graph.calls[backward.forward].parent, target, number, gradient)
            if weight is not None:
                number = self.main.call_ended(target, weight, number, backward.row)
                if number >= 0 and self.loss_scale is not None:
                    self.scaled[number] = self.loss_scale
            if number < 0:
                continue
            row.outputs.append(number)
            row.output_names.append(name or "other")
            self.parts.setdefault(target, []).append(number)


@functools.cache
def _is_foreign(kind: str, op: str) -> bool:
    return kind != Kind.API or (op.startswith("torch.ops.") and not op.startswith("torch.ops.aten."))


def _put_claim(node: Any, claim: _Claim) -> _Claim:
    node.metadata[_CLAIM] = claim
    keep_freeing_flat(node)
    return claim


def _leaf_behind(node: Any) -> torch.Tensor | None:
    """Autocast casts a weight once for all its uses, so that cast belongs to the weight, not to a call."""
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node.variable if type(node).__name__ == "AccumulateGrad" else None
