"""Recording a call of backward(): the loss that starts it and the gradients that it leaves."""

from __future__ import annotations

from typing import Any

import torch

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import Kind, Phase, Role

DDP_REDUCTION = "torch.nn.parallel.DistributedDataParallel"


class BackwardCalls:
    def __init__(self, call_graph: CallGraph, from_gradients: set[int]) -> None:
        self._call_graph = call_graph
        self._from_gradients = from_gradients
        self._scales: dict[int, torch.Tensor] = {}
        self._earlier: dict[int, int] = {}
        self._reduced: set[int] = set()

    def loss_scaled(self, loss: Any, scaled: Any, scale: torch.Tensor) -> None:
        """The scaled loss stands for the loss, and its gradients are stored without the scale."""
        call_graph = self._call_graph
        losses, results = tensors_in(loss), tensors_in(scaled)
        numbers = call_graph.resolve(losses)
        for number, (_, result) in zip(numbers, results, strict=True):
            call_graph.registry.bind(result, call_graph.registry.memory(result), number)
            self._scales[number] = scale.detach().clone()

    def will_reduce(self, model: torch.nn.Module) -> None:
        """DDP averages gradients in C++, so its result is read when backward() returns."""
        if model.require_backward_grad_sync and torch.is_grad_enabled():
            self._reduced.update(id(parameter) for parameter in model.parameters())

    def begin(self, roots: Any, seeds: Any) -> None:
        call_graph, gradients = self._call_graph, self._call_graph.gradients
        if not call_graph.backward_depth:
            losses, starts = tensors_in(roots), tensors_in(seeds)
            row = call_graph.draft(Kind.LOSS, "torch.Tensor.backward", call_graph.sites.current())
            row.inputs = call_graph.resolve(losses)
            row.input_names = [f"loss.{place}" for place in range(len(losses))]
            index = call_graph.append(row)
            gradients.loss_scale = None
            for number, (name, seed) in zip(row.inputs, starts, strict=False):
                row.outputs.append(gradients.read(seed, index, again=False))
                row.output_names.append(f"grad.{name}")
                gradients.parts.setdefault(number, []).append(row.outputs[-1])
            gradients.loss_scale = next((self._scales[n] for n in row.inputs if n in self._scales), None)
            self._earlier = {
                number: earlier
                for number, leaf in gradients.leaves.items()
                if leaf.grad is not None and (earlier := self._before_accumulating(leaf.grad)) >= 0
            }
        call_graph.backward_depth += 1

    def _before_accumulating(self, gradient: torch.Tensor) -> int:
        registry = self._call_graph.registry
        number = registry.peek(gradient)
        return number if number >= 0 else registry.add(gradient, registry.memory(gradient), Role.CARRIED)

    def end(self, *, accumulated: bool) -> None:
        call_graph, gradients = self._call_graph, self._call_graph.gradients
        call_graph.backward_depth -= 1
        if call_graph.backward_depth:
            return
        for number, leaf in gradients.leaves.items() if accumulated else ():
            if leaf.grad is not None and number in gradients.parts:
                self._record_gradient(number, leaf)
        gradients.parts.clear()
        gradients.loss_scale = None
        if accumulated:
            self._reduced.clear()

    def _record_gradient(self, parameter: int, leaf: torch.Tensor) -> None:
        call_graph = self._call_graph
        name = call_graph.registry.rows[parameter].name
        reduced = id(leaf) in self._reduced
        row = call_graph.draft(Kind.GRADIENT, "torch.Tensor.backward", call_graph.sites.current(), phase=Phase.BACKWARD)
        if reduced:
            row.op, row.phase = DDP_REDUCTION, Phase.COMMUNICATION
        row.module = owner_of(name)
        parts = call_graph.gradients.parts[parameter] + (
            [self._earlier[parameter]] if parameter in self._earlier else []
        )
        row.inputs = [parameter, *parts]
        row.input_names = ["parameter", *(f"part.{place}" for place in range(len(parts)))]
        number = call_graph.gradients.read(leaf.grad, call_graph.append(row), again=reduced or len(parts) > 1)
        row.outputs, row.output_names = [number], [name or "grad"]
        self._from_gradients.add(number)
        if call_graph.is_chosen(row.module):
            call_graph.keep(number, leaf.grad)
