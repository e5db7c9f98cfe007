"""Recording a call of backward(): the loss that starts it and the gradients that it leaves."""

from __future__ import annotations

from typing import Any

import torch

from trainprobe.collect.pytorch.arguments import tensors_in
from trainprobe.collect.pytorch.module_calls import matches
from trainprobe.collect.pytorch.names import owner_of
from trainprobe.collect.pytorch.tape import Tape
from trainprobe.store.schema import Kind, Phase, Role

DDP_REDUCTION = "torch.nn.parallel.DistributedDataParallel"


class BackwardCalls:
    def __init__(self, tape: Tape, globs: list[str], from_gradients: set[int]) -> None:
        self._tape = tape
        self._globs = globs
        self._from_gradients = from_gradients
        self._scales: dict[int, torch.Tensor] = {}
        self._earlier: dict[int, int] = {}
        self._reduced: set[int] = set()

    def loss_scaled(self, loss: Any, scaled: Any, scale: torch.Tensor) -> None:
        """The scaled loss stands for the loss, and its gradients are stored without the scale."""
        tape = self._tape
        losses, results = tensors_in(loss), tensors_in(scaled)
        numbers = tape.resolve(losses)
        for number, (_, result) in zip(numbers, results, strict=True):
            tape.ledger.bind(result, tape.ledger.memory(result), number)
            self._scales[number] = scale.detach().clone()

    def will_reduce(self, model: torch.nn.Module) -> None:
        """DDP averages gradients in C++, so its result is read when backward() returns."""
        if model.require_backward_grad_sync and torch.is_grad_enabled():
            self._reduced.update(id(parameter) for parameter in model.parameters())

    def begin(self, roots: Any, seeds: Any) -> None:
        tape, gradients = self._tape, self._tape.gradients
        if not tape.backward_depth:
            losses, starts = tensors_in(roots), tensors_in(seeds)
            row = tape.draft(Kind.LOSS, "torch.Tensor.backward", tape.sites.current())
            row.inputs = tape.resolve(losses)
            row.input_names = [f"loss.{place}" for place in range(len(losses))]
            index = tape.append(row)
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
        tape.backward_depth += 1

    def _before_accumulating(self, gradient: torch.Tensor) -> int:
        ledger = self._tape.ledger
        number = ledger.peek(gradient)
        return number if number >= 0 else ledger.add(gradient, ledger.memory(gradient), Role.CARRIED)

    def end(self, *, accumulated: bool) -> None:
        tape, gradients = self._tape, self._tape.gradients
        tape.backward_depth -= 1
        if tape.backward_depth:
            return
        for number, leaf in gradients.leaves.items() if accumulated else ():
            if leaf.grad is not None and number in gradients.parts:
                self._record_gradient(number, leaf)
        gradients.parts.clear()
        gradients.loss_scale = None
        if accumulated:
            self._reduced.clear()

    def _record_gradient(self, parameter: int, leaf: torch.Tensor) -> None:
        tape = self._tape
        name = tape.ledger.rows[parameter].name
        reduced = id(leaf) in self._reduced
        row = tape.draft(Kind.GRADIENT, "torch.Tensor.backward", tape.sites.current(), phase=Phase.BACKWARD)
        if reduced:
            row.op, row.phase = DDP_REDUCTION, Phase.COMMUNICATION
        row.module = owner_of(name)
        parts = tape.gradients.parts[parameter] + ([self._earlier[parameter]] if parameter in self._earlier else [])
        row.inputs = [parameter, *parts]
        row.input_names = ["parameter", *(f"part.{place}" for place in range(len(parts)))]
        number = tape.gradients.read(leaf.grad, tape.append(row), again=reduced or len(parts) > 1)
        row.outputs, row.output_names = [number], [name or "grad"]
        self._from_gradients.add(number)
        if matches(row.module, self._globs):
            tape.keep(number, leaf.grad)
