"""Recording what an optimizer does to each parameter.

An update is far smaller than its weight, and would drown in the difference of two fingerprints. So it is
measured on 64 fixed elements, beside the same elements of the gradient and the optimizer's state. A NaN could
lie in any other, so the least and greatest value of the weight and of each state are kept too, with a digest of all
their bits.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import arguments
from trainprobe.collect.backends.pytorch.internals import undisturbed
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.main_gradients import gradient_of
from trainprobe.collect.backends.pytorch.record.samples import Samples, bounds
from trainprobe.collect.backends.pytorch.record.shards import Placements, is_partial_sum
from trainprobe.collect.backends.pytorch.record.tensor_registry import local, readable, values_of
from trainprobe.collect.backends.pytorch.step_counts import step_count
from trainprobe.collect.callsite import Site
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics.placement import Placement
from trainprobe.store.run.schema import CallRow, Kind, Phase
from trainprobe.store.steps.sharding import Shard

_INCIDENTAL = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}


def parameters_of(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _can_sample(tensor: Any) -> bool:
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    return is_float and readable(data := local(tensor)) and data.numel() > 0


def _states(optimizer: Any, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        key: tensor
        for key, tensor in optimizer.state.get(parameter, {}).items()
        if key != "step" and _can_sample(tensor) and tensor.shape == parameter.shape
    }


def _optimizer_name(optimizer: Any) -> str:
    cls = type(optimizer)
    return f"{'torch.optim' if cls.__module__.startswith('torch.optim') else cls.__module__}.{cls.__name__}.step"


@dataclasses.dataclass(slots=True)
class _Waiting:
    """A parameter between the start of an optimizer's step and its end."""

    row: CallRow
    optimizer: Any
    parameter: torch.Tensor
    before: torch.Tensor
    shard: Shard | None = None
    placement: Placement | None = None
    placed_before: torch.Tensor | None = None


class Updates:
    def __init__(self, call_graph: CallGraph, placements: Placements) -> None:
        self._call_graph = call_graph
        self._placements = placements
        self._samples = Samples(call_graph.registry.fingerprints)
        self._waiting: list[_Waiting] = []
        self.shards: list[Shard] = []
        self.dtypes: set[torch.dtype] = set()  # those that the optimizer's own calls return
        self.skipped = False
        self._counts: dict[str, int] = {}
        self._arriving_counts: dict[str, int] = {}  # by their fingerprints

    def before(self, optimizer: Any) -> None:
        call_graph = self._call_graph
        self._waiting, self.dtypes = [], set()
        site, name = call_graph.sites.current(), _optimizer_name(optimizer)
        originals = call_graph.names.master_copies()
        for group in optimizer.param_groups:
            settings = {key: self._setting(value) for key, value in group.items() if key not in _INCIDENTAL}
            text = arguments.to_json(settings)
            for parameter in filter(_can_sample, group["params"]):
                if (gradient := gradient_of(parameter)) is not None:
                    row = call_graph.draft(Kind.UPDATE, name, site, text, Phase.OPTIMIZER)
                    self._begin(row, optimizer, parameter, gradient, originals.get(id(parameter), parameter))
                    weight = call_graph.registry.rows[row.inputs[0]].name
                    self._note_count(weight, step_count(optimizer, group, parameter))

    def _begin(
        self, row: CallRow, optimizer: Any, parameter: torch.Tensor, gradient: torch.Tensor, original: torch.Tensor
    ) -> None:
        call_graph, registry = self._call_graph, self._call_graph.registry
        if original is not parameter:
            call_graph.names.stands_for(parameter, original)
        if not call_graph.backward_depth:
            self._read_again(parameter, gradient, (row.file, row.line))
        row.inputs = call_graph.resolve([("weight", parameter), ("gradient", gradient)])
        if row.inputs[1] < 0:  # the optimizer runs inside backward()
            row.inputs[1] = call_graph.gradients.read(gradient, -1, again=False)
        known = call_graph.names.weight(parameter)
        if known and not registry.rows[row.inputs[0]].name and (memory := registry.memory(parameter)):
            memory.name = known[1]  # FSDP has read the same memory before, through a plain tensor
            row.inputs[0] = registry.add(parameter, memory, known[0])
        row.input_names = ["weight", "gradient"]
        name = registry.rows[row.inputs[0]].name
        row.module = owner_of(name)
        registry.add_boundary(row.inputs[0], parameter)
        registry.add_boundary(row.inputs[1], gradient)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        sampled = {"weight": parameter}
        if _can_sample(gradient) and gradient.shape == parameter.shape:
            sampled["gradient"] = gradient
        sampled |= _states(optimizer, parameter)

        def add(key: str, values: torch.Tensor) -> int:
            if key == "gradient" and scale is not None:
                values = values / scale.to(values.device)
            return registry.add_sample(values, sampled[key].dtype)

        waiting = _Waiting(row, optimizer, parameter, self._samples.of(parameter))
        for key, tensor in sampled.items():
            row.inputs.append(add(key, waiting.before if tensor is parameter else self._samples.of(tensor)))
            row.input_names.append(f"sample.{key}")
            if key not in ("weight", "gradient"):  # those two have fingerprints
                self._digest_whole(row.inputs[-1], tensor)
        self._waiting.append(waiting)
        placement, source = self._placements.find(name, original)
        if original.shape != parameter.shape:  # a stretch of a flattened weight
            placement, source = None, "flat"
        if source:
            whole, start = (list(placement.whole), list(placement.start)) if placement else ([], [])
            waiting.shard = Shard(-1, source, whole, start, is_partial_sum(gradient), {})
        elif is_partial_sum(gradient):
            waiting.shard = Shard(-1, "dtensor", [], [], True, {})
        if placement and waiting.shard:
            waiting.placement, waiting.placed_before = placement, self._samples.placed(parameter, placement)
            for key, tensor in sampled.items():
                if tuple(local(tensor).shape) == placement.shape:
                    waiting.shard.placed[f"sample.{key}"] = add(key, self._samples.placed(tensor, placement))
                    if key in ("weight", "gradient"):
                        waiting.shard.placed[key] = add(key, self._samples.placed_sketch(tensor, placement))

    def _note_count(self, name: str, count: torch.Tensor | int | None) -> None:
        if isinstance(count, torch.Tensor):  # on a device, reading it now would wait
            with undisturbed():
                copy = local(count).detach().to(torch.float32, copy=True)
            self._arriving_counts.setdefault(name, self._call_graph.registry.fingerprints.add(copy, is_own=True))
        elif count is not None:
            self._counts.setdefault(name, count)

    def step_counts(self) -> dict[str, int]:
        """By weight, how many updates its optimizer had counted before this step. The fingerprints must be settled."""
        rows = self._call_graph.registry.fingerprints.rows
        return self._counts | {name: int(rows[index, 0]) for name, index in self._arriving_counts.items()}

    def _digest_whole(self, sample: int, tensor: torch.Tensor) -> None:
        registry = self._call_graph.registry
        if (values := values_of(tensor)) is not None:
            registry.fingerprints.add_whole_digest(registry.rows[sample].fingerprint, values)

    def _read_again(self, parameter: torch.Tensor, gradient: torch.Tensor, site: Site) -> None:
        """Clipping shows only in its effect if a fused kernel does it, and always at module level."""
        call_graph = self._call_graph
        memory = call_graph.registry.memory(gradient)
        earlier, is_fresh = call_graph.registry.lookup(gradient, memory)
        row = call_graph.draft(Kind.OPAQUE, "the script's changes to gradients", site, phase=Phase.OPTIMIZER)
        row.module = owner_of((call_graph.names.weight(parameter) or (None, ""))[1])
        if earlier >= 0 and not call_graph.sees_calls:
            row.inputs, row.input_names = [earlier], ["gradient"]
            call_graph.finish(row, [("", gradient)], written=(0,))
        elif is_fresh and memory is not None:
            call_graph.read_again(earlier, gradient, memory, site, lambda: row)

    @staticmethod
    def _setting(value: Any) -> Any:
        is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1
        return arguments.plain(value.item() if is_scalar else value)

    def after(self) -> None:
        call_graph = self._call_graph
        floats = [dtype for dtype in self.dtypes if dtype.is_floating_point]
        narrowest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        for waiting in self._waiting:
            row, parameter, index = waiting.row, waiting.parameter, call_graph.append(waiting.row)
            with undisturbed():
                update = self._samples.of(parameter) - waiting.before
                row.outputs = [call_graph.registry.add_sample(update, narrowest, index)]
                if waiting.shard and waiting.placement:
                    update = self._samples.placed(parameter, waiting.placement) - waiting.placed_before
                    waiting.shard.placed["sample.update"] = call_graph.registry.add_sample(update, narrowest)
            states = _states(waiting.optimizer, parameter)
            # Those of another shape, such as Adafactor's, come last.
            states |= {key: own for key, own in waiting.optimizer.state.get(parameter, {}).items() if key != "step"}
            for tensor in (parameter, *filter(_can_sample, states.values())):
                self._digest_whole(call_graph.registry.add_sample(bounds(tensor), tensor.dtype, index), tensor)
            if waiting.shard:
                self.shards.append(dataclasses.replace(waiting.shard, call=index))
            row.output_names = [call_graph.registry.rows[row.inputs[0]].name or "update"]
            if (memory := call_graph.registry.memory(parameter)) is not None:
                call_graph.registry.invalidate(memory)
                memory.writes = ()
        self._waiting = []

    def unscaled(self, optimizer: Any) -> None:
        """Gradients are stored without the loss scale, so unscaling one leaves its record true."""
        registry = self._call_graph.registry
        for group in optimizer.param_groups:
            for gradient in (parameter.grad for parameter in group["params"] if parameter.grad is not None):
                memory = registry.memory(gradient)
                number = registry.lookup(gradient, memory)[0]
                if memory is not None and number >= 0:
                    memory.fingerprints.clear()
                    registry.bind(gradient, memory, number)
                    self._call_graph.gradients.unscaled.add(number)
