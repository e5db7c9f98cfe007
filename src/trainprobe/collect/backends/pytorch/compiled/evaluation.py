"""One call of a graph, which can be made again any number of times without touching the job's tensors."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.interpreter import Interpreter
from trainprobe.collect.backends.pytorch.compiled.program import Program, Unsupported, leaves_of, mapped
from trainprobe.collect.backends.pytorch.compiled.state import State, out_of_sight

Tensors = dict[int, torch.Tensor]  # results by their place, or gradients by their input's place
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SPARSEST = 4  # a copy keeps its strides unless they make it so many times larger


@dataclasses.dataclass
class Pass:
    """One forward pass, and its graph."""

    inputs: list[torch.Tensor]
    leaves: Tensors
    results: list[torch.Tensor]  # the outputs, then the inputs that were written
    has_drawn: bool = False

    def gradients(self, seeds: Tensors, *, keep: bool = False) -> Tensors:
        places = [place for place in seeds if self.results[place].requires_grad]
        if not (places and self.leaves):
            return {}
        outputs, given = [self.results[place] for place in places], [seeds[place] for place in places]
        found = internals.gradients_of(outputs, given, list(self.leaves.values()), keep=keep)
        return {place: gradient for place, gradient in zip(self.leaves, found, strict=True) if gradient is not None}


class Evaluation:
    """Make it before the call, in the state that the call will meet."""

    def __init__(self, program: Program, args: Sequence[Any]) -> None:
        self.program = program
        tensors: list[torch.Tensor] = leaves_of(list(args), torch.Tensor)
        owners = [slot for slot, arg in zip(program.inputs, args, strict=True) for _ in leaves_of(arg, torch.Tensor)]
        self.written = [place for place, slot in enumerate(owners) if slot in program.written]
        self.devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        self.state = State.now(self.devices)
        self._is_leaf = [tensor.is_leaf for tensor in tensors]
        self._needs_gradient = [tensor.requires_grad for tensor in tensors]
        # The job may write any tensor before its backward pass, but a weight.
        self._kept = [
            tensor.detach() if isinstance(tensor, torch.nn.Parameter) and place not in self.written else copied(tensor)
            for place, tensor in enumerate(tensors)
        ]
        self._form = mapped(list(args), lambda leaf: _Place if isinstance(leaf, torch.Tensor) else leaf)

    def results_of(self, inputs: Sequence[torch.Tensor], outputs: Any) -> list[torch.Tensor]:
        return [*leaves_of(outputs, torch.Tensor), *(inputs[place] for place in self.written)]

    def run(
        self,
        interpreter: Interpreter,
        *,
        prepare: Callable[[list[torch.Tensor]], None] = lambda inputs: None,
        convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
        saves: bool = True,
    ) -> Pass:
        """`prepare` is shown the inputs first. Unless it `saves`, the pass holds no activations."""

        def work(own: Interpreter) -> Pass:
            made = self._inputs(convert)
            if own is interpreter:
                prepare(made.inputs)
            inputs = iter(made.inputs)
            args = mapped(self._form, lambda leaf: next(inputs) if leaf is _Place else leaf)
            made.results = self.results_of(made.inputs, own.run(self.program, args))
            return made

        interpreter.devices = self.devices
        with out_of_sight(), self.state.restored():
            made = work(interpreter) if saves or not self.state.modes.grad else interpreter.without_saving(work)
            made.has_drawn = not self.state.has_same_draws(State.now(self.devices))
        return made

    def _inputs(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Pass:
        made = Pass([], {}, [])
        for place, kept in enumerate(self._kept):
            tensor = convert(copied(kept) if place in self.written else kept.detach())
            if self._needs_gradient[place]:
                made.leaves[place] = tensor.requires_grad_()
                if not self._is_leaf[place]:
                    with torch.enable_grad():
                        tensor = tensor.clone() if place in self.written else tensor.view_as(tensor)
            made.inputs.append(tensor)
        return made


class _Place:
    """Of a tensor among the arguments."""


def check_arguments(args: Sequence[Any]) -> None:
    """Raises `Unsupported` where copies would not behave as these do."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            if type(arg) not in _PLAIN or arg.layout is not torch.strided or arg.is_nested or arg.is_meta:
                raise Unsupported(f"it takes a `{type(arg).__name__}` that is no plain dense tensor")
        elif not isinstance(arg, int | float):
            raise Unsupported(f"it takes a `{type(arg).__name__}`")


def try_out(program: Program, args: Sequence[Any]) -> None:
    """Runs it once, on copies, and learns which inputs it does write. Dynamo's own tensors may have been set up so."""
    evaluation, versions = Evaluation(program, args), list[int]()
    made = evaluation.run(Interpreter(), prepare=lambda own: versions.extend(map(internals.version, own)), saves=False)
    slots = [slot for slot, arg in zip(program.inputs, args, strict=True) if isinstance(arg, torch.Tensor)]
    changes = zip(slots, made.inputs, versions, strict=True)
    if not torch.is_inference_mode_enabled():  # which keeps no versions
        written = (slot for slot, tensor, before in changes if internals.version(tensor) != before)
        program.written = program.written_unseen.union(written)


def check_writes(program: Program, args: Sequence[Any]) -> None:
    """Raises `Unsupported` where a write to a copy would not have the same effect."""
    if not program.written:
        return
    tensors = {slot: arg for slot, arg in zip(program.inputs, args, strict=True) if isinstance(arg, torch.Tensor)}
    storages = {slot: internals.storage_id(tensor.untyped_storage()) for slot, tensor in tensors.items()}
    counts = collections.Counter(storages.values())
    for slot in program.written:
        if counts[storages[slot]] > 1 or (tensors[slot].grad_fn is not None and internals.is_view(tensors[slot])):
            raise Unsupported("it writes an input that shares its memory with another tensor")


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, since a kernel's rounding may depend on them."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.is_contiguous() or tensor.is_conj() or extent > _SPARSEST * tensor.numel():
        return tensor.clone()
    return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()
