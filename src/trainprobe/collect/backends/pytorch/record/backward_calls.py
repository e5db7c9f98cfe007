"""Recording a call of backward(): the loss that starts it and the gradients that it leaves."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.main_gradients import gradient_of, main_gradient
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import Kind, Phase, Role

DDP_REDUCTION = "torch.nn.parallel.DistributedDataParallel"


class BackwardCalls:
    def __init__(self, call_graph: CallGraph, from_gradients: set[int]) -> None:
        self._call_graph = call_graph
        self._from_gradients = from_gradients
        self._scales: dict[int, torch.Tensor] = {}
        self._earlier: dict[int, int] = {}
        self._first_tensor = 0  # of this backward pass
        self._reduced: set[int] = set()

    def loss_scaled(self, loss: Any, scaled: Any, scale: torch.Tensor) -> None:
        """The scaled loss stands for the loss, and its gradients are stored without the scale."""
        call_graph = self._call_graph
        losses, results = tensors_in(loss), tensors_in(scaled)
        numbers = call_graph.resolve(losses)
        for number, (_, result) in zip(numbers, results, strict=True):
            if (memory := call_graph.registry.memory(result)) is not None:
                memory.is_scaled_loss = True
                call_graph.registry.bind(result, memory, number)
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
            row.inputs = call_graph.resolve(losses, (row.file, row.line))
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
                if (earlier := self._before_accumulating(leaf)) >= 0
            }
            self._first_tensor = len(call_graph.registry.rows)
        call_graph.backward_depth += 1

    def _before_accumulating(self, leaf: torch.Tensor) -> int:
        registry = self._call_graph.registry
        if (main := main_gradient(leaf)) is not None:  # it shares its version with all the others in its bucket
            return registry.lookup(main, registry.memory(main))[0]
        if (gradient := leaf.grad) is None:
            return -1
        number = registry.peek(gradient)
        return number if number >= 0 else registry.add(gradient, registry.memory(gradient), Role.CARRIED)

    def end(self, *, accumulated: bool) -> None:
        call_graph, gradients = self._call_graph, self._call_graph.gradients
        call_graph.backward_depth -= 1
        if call_graph.backward_depth:
            return
        reached = [
            (number, leaf) for number, leaf in gradients.leaves.items() if accumulated and number in gradients.parts
        ]
        reducing = {id(leaf) for _, leaf in reached if self._is_being_reduced(main_gradient(leaf))}
        mains = (main for _, leaf in reached if (main := main_gradient(leaf)) is not None)
        for bucket in {id(memory): memory for memory in map(call_graph.registry.memory, mains)}.values():
            call_graph.registry.invalidate(bucket)
        for number, leaf in reached:
            if (gradient := gradient_of(leaf)) is not None:
                self._record_gradient(number, leaf, gradient, id(leaf) in reducing)
        gradients.parts.clear()
        call_graph.directions.backward_ended()
        gradients.loss_scale = None
        if accumulated:
            self._reduced.clear()

    def _is_being_reduced(self, main: torch.Tensor | None) -> bool:
        """Megatron may scale and reduce a bucket while the backward pass still runs."""
        memory = None if main is None else self._call_graph.registry.memory(main)
        return memory is not None and (memory.exchanges > 0 or max(memory.writes, default=-1) >= self._first_tensor)

    def _record_gradient(self, parameter: int, leaf: torch.Tensor, gradient: torch.Tensor, is_late: bool) -> None:
        """If it `is_late` to read the gradient, only a total that was read after a fused kernel can stand for it."""
        call_graph, registry = self._call_graph, self._call_graph.registry
        last = call_graph.gradients.parts[parameter][-1]
        if is_late and last not in call_graph.gradients.main.totals:
            return
        is_main = main_gradient(leaf) is not None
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
        index = call_graph.append(row)
        if is_late:
            number = len(registry.rows)
            registry.rows.append(dataclasses.replace(registry.rows[last], call=index))
            if (scale := call_graph.gradients.scale_of(last)) is not None:
                call_graph.gradients.scaled[number] = scale
        elif is_main:
            number = self._read_main(gradient, index)
        else:
            number = call_graph.gradients.read(gradient, index, again=reduced or len(parts) > 1)
        row.outputs, row.output_names = [number], [name or "grad"]
        self._from_gradients.add(number)
        if call_graph.is_chosen(row.module) and not is_late:
            call_graph.keep(number, gradient)

    def _read_main(self, gradient: torch.Tensor, call: int) -> int:
        """Its neighbours in the bucket stay as they were read."""
        registry, gradients = self._call_graph.registry, self._call_graph.gradients
        if (memory := registry.memory(gradient)) is not None:
            memory.uninitialised = False
        is_new = registry.lookup(gradient, memory)[0] < 0
        number = registry.add(gradient, memory, Role.RESULT, call)
        if memory is not None:
            memory.gradients += is_new
            memory.written(number)
        if gradients.loss_scale is not None:
            gradients.scaled[number] = gradients.loss_scale
        return number
