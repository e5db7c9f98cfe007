"""Recording what an optimizer does to each parameter.

An update is far smaller than its weight, and would drown in the difference of two fingerprints. So it is
measured on 64 fixed elements, beside the same elements of the gradient and the optimizer's state.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from trainprobe import fingerprint
from trainprobe.collect.callsite import Site
from trainprobe.collect.pytorch import arguments
from trainprobe.collect.pytorch.fingerprints import from_numpy, undisturbed
from trainprobe.collect.pytorch.ledger import local, readable
from trainprobe.collect.pytorch.names import owner_of
from trainprobe.collect.pytorch.tape import Tape
from trainprobe.store.schema import CallRow, Kind, Phase

_INCIDENTAL = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}


def parameters_of(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@functools.lru_cache(maxsize=1024)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    return from_numpy(fingerprint.sample_indices(size), device)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    with undisturbed():
        data = local(tensor).detach()
        values = torch.take(data, _positions(data.numel(), data.device))
        return values if values.dtype == torch.float64 else values.float()


def _can_sample(tensor: Any) -> bool:
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    return is_float and readable(local(tensor)) and local(tensor).numel() > 0


def _optimizer_name(optimizer: Any) -> str:
    cls = type(optimizer)
    return f"{'torch.optim' if cls.__module__.startswith('torch.optim') else cls.__module__}.{cls.__name__}.step"


class Updates:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._waiting: list[tuple[CallRow, torch.Tensor, torch.Tensor]] = []
        self.dtypes: set[torch.dtype] = set()  # those that the optimizer's own calls return
        self.skipped = False

    def before(self, optimizer: Any) -> None:
        tape = self._tape
        self._waiting, self.dtypes = [], set()
        site, name = tape.sites.current(), _optimizer_name(optimizer)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        for group in optimizer.param_groups:
            settings = {key: self._setting(value) for key, value in group.items() if key not in _INCIDENTAL}
            text = arguments.to_json(settings)
            for parameter in filter(_can_sample, group["params"]):
                if parameter.grad is None:
                    continue
                if not (tape.sees_calls or tape.backward_depth):
                    self._read_again(parameter, site)
                row = tape.draft(Kind.UPDATE, name, site, text, Phase.OPTIMIZER)
                row.inputs = tape.resolve([("weight", parameter), ("gradient", parameter.grad)])
                if row.inputs[1] < 0:  # the optimizer runs inside backward()
                    row.inputs[1] = tape.gradients.read(parameter.grad, -1, again=False)
                row.input_names = ["weight", "gradient"]
                row.module = owner_of(tape.ledger.rows[row.inputs[0]].name)
                state = optimizer.state.get(parameter, {})
                before = _sample(parameter)
                sampled = {"weight": parameter, "gradient": parameter.grad, **state}
                for key, tensor in sampled.items():
                    if key != "step" and _can_sample(tensor) and tensor.shape == parameter.shape:
                        values = before if tensor is parameter else _sample(tensor)
                        if key == "gradient" and scale is not None:
                            values = values / scale.to(values.device)
                        row.inputs.append(tape.ledger.add_sample(values, tensor.dtype))
                        row.input_names.append(f"sample.{key}")
                self._waiting.append((row, parameter, before))

    def _read_again(self, parameter: torch.Tensor, site: Site) -> None:
        """Clipping is not a module, so at module level it shows only in its effect."""
        tape, gradient = self._tape, parameter.grad
        memory = tape.ledger.memory(gradient)
        earlier = tape.ledger.lookup(gradient, memory)[0]
        row = tape.draft(Kind.OPAQUE, "the script's changes to gradients", site, phase=Phase.OPTIMIZER)
        if earlier >= 0:
            row.module = owner_of((tape.names.weight(parameter) or (None, ""))[1])
            row.inputs, row.input_names = [earlier], ["gradient"]
            tape.finish(row, [("", gradient)], written=(0,))

    @staticmethod
    def _setting(value: Any) -> Any:
        is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1
        return arguments.plain(value.item() if is_scalar else value)

    def after(self) -> None:
        tape = self._tape
        floats = [dtype for dtype in self.dtypes if dtype.is_floating_point]
        narrowest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        for row, parameter, before in self._waiting:
            with undisturbed():
                update = _sample(parameter) - before
            row.outputs = [tape.ledger.add_sample(update, narrowest, tape.append(row))]
            row.output_names = [tape.ledger.rows[row.inputs[0]].name or "update"]
            if (memory := tape.ledger.memory(parameter)) is not None:
                tape.ledger.invalidate(memory)
                memory.writes = []
        self._waiting = []

    def unscaled(self, optimizer: Any) -> None:
        """Gradients are stored without the loss scale, so unscaling one leaves its record true."""
        ledger = self._tape.ledger
        for group in optimizer.param_groups:
            for gradient in (parameter.grad for parameter in group["params"] if parameter.grad is not None):
                memory = ledger.memory(gradient)
                number = ledger.lookup(gradient, memory)[0]
                if memory is not None and number >= 0:
                    memory.fingerprints.clear()
                    ledger.bind(gradient, memory, number)
