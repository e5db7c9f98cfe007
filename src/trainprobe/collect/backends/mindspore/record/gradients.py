"""The backward pass, seen through hooks on the autograd nodes that each call made."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mindspore import Parameter, Tensor

from trainprobe.collect.backends.mindspore.internals import HAS_NODES, has_id, node_key, node_of, output_index
from trainprobe.collect.backends.mindspore.record.tensor_registry import TensorRegistry
from trainprobe.collect.backends.mindspore.values import to_numpy
from trainprobe.collect.record.arguments import Named, to_json
from trainprobe.collect.record.call_graph import BaseCallGraph
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role

_MAX_NODES = 50_000
_Exits = list[tuple[int, int, str]]  # a node's slot, the forward tensor whose gradient leaves there, and its name


@dataclasses.dataclass(slots=True)
class _Backward:
    """The gradient of one forward call."""

    forward: int
    keeps_tensors: bool
    nodes: str = "{}"
    arrived: dict[str, tuple[int, Tensor]] = dataclasses.field(default_factory=dict)
    row: int = -1
    # Where each result has a node of its own, as those of `split` do, what they hand on is held until it is needed.
    has_several_ends: bool = False
    held: list[tuple[_Exits, Sequence[Any]]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class _Claim:
    """Whose a node is, and which recorded tensors its outputs are."""

    node: Any  # held, since its id is its address
    backward: _Backward | None
    tensors: dict[int, int] = dataclasses.field(default_factory=dict)


class Gradients:
    def __init__(self, call_graph: BaseCallGraph, registry: TensorRegistry, later: Callable[..., None]) -> None:
        self._call_graph, self._registry = call_graph, registry
        self._later = later
        self._claims: dict[Hashable, _Claim] = {}
        self._weights: dict[int, tuple[Parameter, int]] = {}
        self._by_number: dict[int, Parameter] = {}
        self._unclaimed: list[tuple[Parameter, int]] = []
        # By forward tensor: the gradients on their way to it, which are held so that they can be known again.
        self.parts: dict[int, list[tuple[int, Tensor]]] = {}
        self._holders: dict[int, list[_Backward]] = {}
        self.loss_row = -1
        self.given_scale = 1.0  # what a scaler has multiplied by since the last backward pass
        self.loss_scale = 1.0  # of the backward pass in progress
        self.has_graph = False  # a gradient function is running
        self.in_function = 0  # a custom function's node goes on the very tensors that the calls inside it made
        self.on_collective: Callable[[CallRow], None] = lambda row: None

    def end_graph(self) -> None:
        self._claims.clear()
        self.parts.clear()
        self._holders.clear()
        self._unclaimed = list(self._weights.values())
        self.has_graph = False

    def start_graph(self) -> None:
        """Each gives the weights new nodes, also while a pipeline's earlier graphs wait for their backward passes."""
        self._unclaimed, self.has_graph = list(self._weights.values()), True

    def take_parts(self, tensor: int) -> list[tuple[int, Tensor]]:
        for backward in self._holders.pop(tensor, ()):
            held, backward.held = backward.held, []
            for exits, gradients in held:
                self._hand_on(backward, exits, gradients)
        return self.parts.pop(tensor, [])

    def note_weight(self, weight: Tensor, number: int) -> None:
        if isinstance(weight, Parameter):
            self._weights[id(weight)] = weight, number
            self._by_number[number] = weight
            self._unclaimed.append((weight, number))

    def _claim_of(self, node: Any) -> _Claim | None:
        key = node_key(node)
        if key not in self._claims and self._unclaimed and has_id(node) and node.is_leaf():
            weights, self._unclaimed = self._unclaimed, []
            for weight, number in weights:
                if (own := node_of(weight)) is not None:
                    self._claims[node_key(own)] = _Claim(own, None, {0: number})
                elif weight.requires_grad:  # this graph has yet to use it
                    self._unclaimed.append((weight, number))
        return self._claims.get(key)

    def differentiates(self, tensor: Tensor, node: Any) -> bool:
        return node is not None if HAS_NODES else self.has_graph and "Float" in str(tensor.dtype)

    def reaches_claimed(self, node: Any) -> bool:
        """Whether a recorded call or a weight lies behind it."""
        nodes, seen = [node], set()
        for found in nodes:  # grows as we go
            claim = self._claim_of(found)
            if claim is not None and not self._is_batch(claim):
                return True
            if (key := node_key(found)) not in seen:
                seen.add(key)
                nodes += [child for child, _ in found.next_functions if child is not None]
        return False

    def _is_batch(self, claim: _Claim) -> bool:
        return claim.backward is None and all(self._registry.rows[n].role is Role.INPUT for n in claim.tensors.values())

    def follow(self, forward: int, outputs: Named, nodes: list[Any], inputs: Named) -> None:
        """Claim the nodes that a call made, and hook those where gradients enter and leave it."""
        call, backward, fresh = self._call_graph.calls[forward], None, []
        keeps_tensors = self._call_graph.scopes[-1].keeps_tensors or forward in self._call_graph.kept_calls
        for place, ((_, tensor), node, number) in enumerate(zip(outputs, nodes, call.outputs, strict=True)):
            if node is None or node.is_leaf():
                continue
            backward = backward or _Backward(forward, keeps_tensors)
            key, slot = node_key(node), output_index(tensor)
            if (claim := self._claims.get(key)) is None:
                claim = self._claims[key] = _Claim(node, backward)
                fresh.append(node)
            if slot not in claim.tensors:
                claim.tensors[slot] = number
                name = f"grad.{place}" if len(outputs) > 1 else "grad"
                node.register_prehook(functools.partial(self._later, self._enter, claim.backward, slot, number, name))
        if backward is not None and fresh:
            backward.has_several_ends = len(fresh) > 1 and call.kind == Kind.API
            self._claim_interior(backward, fresh, inputs)

    def _claim_interior(self, backward: _Backward, nodes: list[Any], inputs: Named) -> None:
        call, met = self._call_graph.calls[backward.forward], collections.Counter[Hashable]()
        for node in nodes:  # grows as we go
            exits = []
            for slot, (child, output) in enumerate(node.next_functions):
                if child is None:
                    continue
                claim = self._claim_of(child) or self._claim_source(child, output, call, inputs, met)
                if claim is None:
                    if len(nodes) < _MAX_NODES and not child.is_leaf():
                        self._claims[node_key(child)] = _Claim(child, backward)
                        nodes.append(child)
                elif output in claim.tensors:
                    exits.append((slot, claim.tensors[output]))
            if exits:
                named = [(slot, target, self._input_name(call, target)) for slot, target in exits]
                node.register_hook(functools.partial(self._later, self._leave, backward, named))
        if call.kind == Kind.OPAQUE:  # the nodes are all that tells what unseen code did
            backward.nodes = to_json({"nodes": sorted({node.name().replace("LU", "lu") for node in nodes})})

    def _claim_source(
        self, node: Any, slot: int, call: CallRow, inputs: Named, met: collections.Counter[Hashable]
    ) -> _Claim | None:
        """The node of a batch: no recorded call made it."""
        key, rows = node_key(node), self._registry.rows
        candidates = [(t, n) for (_, t), n in zip(inputs, call.inputs, strict=False) if rows[n].call < 0]
        if node.is_leaf() and not has_id(node):  # told by its name and its turn among the call's inputs
            candidates += [(self._by_number[n], n) for n in call.inputs if n in self._by_number]
        found = [*dict.fromkeys(n for t, n in candidates if (own := node_of(t)) is not None and node_key(own) == key)]
        if not found:
            return None
        claim = _Claim(node, None, {slot: found[met[key] % len(found)]})
        met[key] += 1
        if has_id(node) or not node.is_leaf():
            self._claims[key] = claim
        return claim

    def _input_name(self, call: CallRow, number: int) -> str:
        if number in call.inputs:
            return call.input_names[call.inputs.index(number)]
        # A cast to the same dtype gives another tensor, with the first one's data and node.
        rows, own = self._registry.rows, self._registry.rows[number]
        for name, other in zip(call.input_names, call.inputs, strict=True) if call.kind == Kind.API else ():
            if (rows[other].fingerprint, rows[other].shape) == (own.fingerprint, own.shape):
                return name
        return own.name or ("unseen" if "other" in call.input_names else "other")

    def read(self, gradient: Tensor, call: int, sources: list[tuple[int, Tensor]], of: int) -> int:
        """The gradient `of` a tensor. A call may hand on one of the gradients that it got, or a view of it."""
        registry, scale = self._registry, self._scale(of)
        for number, other in sources:
            if registry.is_same(gradient, other):
                return registry.bind(gradient, number, scale=scale).number
        role = Role.VIEW if registry.shares_memory(gradient, sources) else Role.RESULT
        return registry.add(gradient, role, call, requires_grad=False, scale=scale)

    def _scale(self, tensor: int) -> float:
        """What is computed from a scaled loss has the scale in its value, and so not in its gradient."""
        return self.loss_scale / self._registry.scales.get(tensor, 1.0)

    def _row(self, kind: str, backward: _Backward) -> CallRow:
        call = self._call_graph.calls[backward.forward]
        place = call.module, -1, call.micro_step, call.file, call.line
        return CallRow(kind, Phase.BACKWARD, call.op, *place, forward=backward.forward)

    def _enter(self, backward: _Backward, slot: int, tensor: int, name: str, gradients: Sequence[Any]) -> None:
        gradient, call_graph = gradients[slot] if slot < len(gradients) else None, self._call_graph
        if not isinstance(gradient, Tensor):
            return
        parts = self.take_parts(tensor)
        if len(parts) == 1 and self._registry.is_same(gradient, parts[0][1]):
            number = self._registry.bind(gradient, parts[0][0], scale=self._scale(tensor)).number
        elif not parts and self.loss_row >= 0 and tensor in (loss := call_graph.calls[self.loss_row]).inputs:
            number = self.read(gradient, self.loss_row, [], tensor)
            loss.outputs.append(number)
            loss.output_names.append(f"grad.{loss.inputs.index(tensor)}")
        else:
            row = self._row(Kind.SUM, backward)
            row.inputs, row.input_names = [n for n, _ in parts], [f"part.{place}" for place in range(len(parts))]
            number = self._registry.add(gradient, Role.RESULT, requires_grad=False, scale=self._scale(tensor))
            if not parts and self._registry.is_zero(number):
                return  # a stand-in for a result that nothing used
            self._registry.rows[number].call = call_graph.append(row)
            row.outputs, row.output_names = [number], [name]
        if backward.keeps_tensors:
            call_graph.keep(number, gradient)
        if tensor in self._registry.boundaries:
            self._registry.add_boundary(number, gradient)
        if backward.row >= 0:  # the graph is run again
            backward.arrived, backward.row = {}, -1
        backward.arrived[name] = number, gradient

    def _leave(self, backward: _Backward, exits: _Exits, gradients: Sequence[Any], _arrived: object) -> None:
        if not backward.has_several_ends:
            self._hand_on(backward, exits, gradients)
            return
        backward.held.append((exits, gradients))
        for _, target, _ in exits:
            self._holders.setdefault(target, []).append(backward)

    def _hand_on(self, backward: _Backward, exits: _Exits, gradients: Sequence[Any]) -> None:
        call_graph = self._call_graph
        if backward.row < 0:
            row = self._row(call_graph.calls[backward.forward].kind, backward)
            row.args = backward.nodes
            row.input_names, row.inputs = list(backward.arrived), [number for number, _ in backward.arrived.values()]
            if row.kind == Kind.COLLECTIVE:
                self.on_collective(row)
            backward.row = call_graph.append(row)
        row = call_graph.calls[backward.row]
        arrived, backward.arrived = list(backward.arrived.values()), {}
        earlier = set(row.outputs)
        for slot, target, name in exits:
            if not (slot < len(gradients) and isinstance(gradient := gradients[slot], Tensor)):
                continue
            parts = self.parts.setdefault(target, [])
            if parts and parts[-1][0] in earlier and name in row.output_names and parts[-1][1].shape == gradient.shape:
                # An operator that is made of several uses its input more than once, but has one gradient for it.
                gradient = Tensor(to_numpy(parts.pop()[1]) + to_numpy(gradient), gradient.dtype)
                number = row.outputs[row.output_names.index(name)] = self.read(gradient, backward.row, [], target)
                earlier.add(number)
            else:
                number = self.read(gradient, backward.row, arrived, target)
                row.outputs.append(number)
                row.output_names.append(name)
            if backward.keeps_tensors:
                call_graph.keep(number, gradient)
            if target in self._registry.boundaries:
                self._registry.add_boundary(number, gradient)
            parts.append((number, gradient))
