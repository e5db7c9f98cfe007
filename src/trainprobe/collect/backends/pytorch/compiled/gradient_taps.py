"""Reading the gradients that enter and leave a compiled call, through hooks that change nothing."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.evaluation import Tensors, copied

_Edge = tuple[Any, int]  # an autograd node, and one of its inputs
_Gradients = Sequence[torch.Tensor | None]


class Listener:
    """What is told of a call's backward pass. It may raise nothing."""

    def arrived(self, place: int, gradient: torch.Tensor) -> None:
        """The job's own gradient of a result."""

    def left(self, place: int, gradient: torch.Tensor) -> None:
        """The job's own gradient of an input, or a part of it."""

    def finished(self, seeds: Tensors, gradients: Tensors, *, is_last: bool) -> None:
        """With copies of all that has entered and left. Unless it `is_last`, the graph may get more gradients."""

    def guarded(self, method: Callable[..., None], *args: Any) -> None:
        method(*args)


class GradientTaps:
    """A back end may leave one autograd node, one for each of DDP's buckets, or one for each operator.

    Make it before the call. It then holds no node, so it lives no longer than the job's graph.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._first = internals.next_sequence()
        self._edges: dict[_Edge, int] = {}
        self._leaves: dict[int, int] = {}
        for place, tensor in reversed(list(enumerate(inputs))):
            if tensor.grad_fn is not None:
                self._edges[tensor.grad_fn, tensor.output_nr] = place
            elif tensor.requires_grad:
                self._leaves[id(tensor)] = place
        self._listener = Listener()
        self._reach: dict[int, frozenset[int]] = {}  # by result: the hooked nodes that its gradient passes
        self._due: set[int] = set()
        self._unvisited: set[int] = set()
        self._compiled: dict[int, weakref.ref[Any]] = {}  # of the hooked nodes, those that hold a compiled graph
        self._seeds: Tensors = {}
        self._inner: Tensors = {}  # the part of a result's gradient that comes from inside the call
        self._gradients: Tensors = {}

    def attach(self, results: Tensors, listener: Listener) -> bool:
        """False if no gradient can come."""
        self._listener = listener
        entries = {(own.grad_fn, own.output_nr): place for place, own in results.items() if own.grad_fn is not None}
        entries = {edge: place for edge, place in entries.items() if edge not in self._edges}
        nodes = list(dict.fromkeys(node for node, _ in entries))
        numbers = {node: number for number, node in enumerate(nodes)}
        for (node, slot), place in entries.items():
            enter = functools.partial(listener.guarded, self._enter, slot, place)
            if isinstance(node, BackwardCFunction) and node.name() != internals.COMPILED_NODE:
                node.register_prehook(enter)  # the job's own code may overwrite what arrives
            else:  # by then, every other hook has had its say
                node.register_hook(functools.partial(_with_arrived, enter))
        children, hooked = collections.defaultdict(list), set()
        for number, node in enumerate(nodes):  # grows as we go
            exits, inner = [], []
            for slot, edge in enumerate(node.next_functions):
                if (child := edge[0]) is None:
                    continue
                if (source := self._input_at(edge)) is not None:
                    exits.append((slot, source))
                elif child.next_functions and (internals.sequence_of(child) or 0) >= self._first:
                    inner += [(slot, entries[edge])] if edge in entries else []
                    if numbers.setdefault(child, len(nodes)) == len(nodes):
                        nodes.append(child)
                    children[number].append(numbers[child])
            if exits or inner:
                hooked.add(number)
                if isinstance(node, BackwardCFunction):
                    self._compiled[number] = weakref.ref(node)
                node.register_hook(functools.partial(listener.guarded, self._leave, number, exits, inner))
        for (node, _), place in entries.items():
            self._reach[place] = frozenset(hooked & _reached(numbers[node], children))
        self._edges, self._leaves, self._unvisited = {}, {}, hooked
        return bool(entries)

    def _input_at(self, edge: _Edge) -> int | None:
        node = edge[0]
        if edge in self._edges:
            return self._edges[edge]
        if node.name() == "ToCopyBackward0":  # autocast's cast of a weight may serve other calls too
            node = node.next_functions[0][0]
        return self._leaves.get(id(node.variable)) if type(node).__name__ == "AccumulateGrad" else None

    def _enter(self, slot: int, place: int, gradients: _Gradients) -> None:
        if (gradient := gradients[slot]) is None:
            return
        if not self._due:  # `torch.autograd.grad` runs only the nodes that it needs
            internals.after_backward(functools.partial(self._listener.guarded, self._finish))
            # A result that is a view of an input has a node of its own, but eager code has one graph for all.
            alive = ((number, found()) for number, found in self._compiled.items())
            self._due = {number for number, node in alive if node is not None and internals.will_run(node)}
        inner = self._inner.pop(place, None)
        if inner is None:
            self._due |= self._reach[place]
            self._listener.arrived(place, gradient)
            self._seeds[place] = copied(gradient)
        elif not torch.equal(inner, gradient):
            self._seeds[place] = gradient.detach() - inner

    def _leave(
        self, number: int, exits: list[tuple[int, int]], inner: list[tuple[int, int]], gradients: _Gradients, _: Any
    ) -> None:
        for edges, sums in ((exits, self._gradients), (inner, self._inner)):
            for slot, place in edges:
                if (gradient := gradients[slot]) is not None:
                    sums[place] = sums[place] + gradient.detach() if place in sums else copied(gradient)
                    if sums is self._gradients:
                        self._listener.left(place, gradient)
        self._due.discard(number)
        if not internals.keeps_graph():
            self._unvisited.discard(number)
        if not self._due:
            self._finish()

    def _finish(self) -> None:
        seeds, gradients, is_whole = self._seeds, self._gradients, not self._due
        self._seeds, self._gradients, self._inner, self._due = {}, {}, {}, set()
        if seeds:
            self._listener.finished(seeds, gradients if is_whole else {}, is_last=not self._unvisited)


def _with_arrived(hook: Callable[[_Gradients], None], left: _Gradients, arrived: _Gradients) -> None:
    hook(arrived)


def _reached(start: int, children: dict[int, list[int]]) -> set[int]:
    found, stack = {start}, [start]
    while stack:
        new = [child for child in children[stack.pop()] if child not in found]
        found.update(new)
        stack += new
    return found
