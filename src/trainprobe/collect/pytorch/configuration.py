"""Collecting the configuration of a running job, for a pack or for a run."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.callsite import CallSites
from trainprobe.collect.draws import DrawLog
from trainprobe.collect.environment import describe_environment
from trainprobe.collect.pytorch import switches
from trainprobe.collect.pytorch.arguments import Named, tensors_in
from trainprobe.collect.pytorch.draw_mode import DEVICES, DrawMode, generators
from trainprobe.collect.pytorch.modes import is_compiling
from trainprobe.collect.pytorch.names import named_weights
from trainprobe.collect.pytorch.summaries import summarise
from trainprobe.hyperparameters.files import without_secrets
from trainprobe.redaction import Redactor
from trainprobe.store.config import Config, MicroStep, Setting, Source
from trainprobe.store.schema import Role

MAX_MICRO_STEPS = 100
_MAX_OPTIMIZERS = 16
_SEEDERS = ["manual_seed", "manual_seed_all", "seed"]


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, int(world_size) if world_size.isdecimal() else 1


class Configuration:
    """Follows random calls from its creation. Its owner tells it of forward passes and optimizer steps."""

    def __init__(self) -> None:
        self.config = Config()
        self.redactor = Redactor()
        self.draws = DrawLog(CallSites(os.path.dirname(torch.__file__)), generators, is_compiling)
        self.mode = DrawMode(self.draws)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizer_count = 0
        self.watch_draws()

    def watch_draws(self) -> None:
        self.draws.watch_host()
        self.draws.watch(torch, "torch", _SEEDERS)
        for name in DEVICES:
            self.draws.watch(vars(torch).get(name), f"torch.{name}", _SEEDERS)
        self.mode.place(True)

    def describe_process(self, settings: list[Setting], models: Sequence[Module] = (), device: str = "cpu") -> None:
        described, config = describe_environment(os.environ, self.redactor), self.config
        config.rank, config.world_size = rank_and_world_size()
        config.variables, config.packages, config.stack = described.variables, described.packages, described.stack
        found = [*switches.megatron_settings(), *switches.framework_settings(models, device)]
        optimizers = [setting for setting in config.settings if setting.source == Source.OPTIMIZER]
        config.settings = [*settings, *without_secrets(found, self.redactor), *optimizers]

    def add_pass(
        self, models: Sequence[Module], call: dict[str, Any] | None, *, weights: bool, sees_draws: bool = True
    ) -> None:
        """`call` holds the pass's `args` and `kwargs`."""
        draws, states = self.draws.take(self.redactor)
        step = MicroStep(draws=draws if sees_draws else None, generators=states)
        if call is not None:
            step.batch = summarise(tensors_in(call))
        self.config.micro_steps.append(step)
        for model in models if weights else ():
            self.add_weights(model)

    def add_weights(self, model: Module) -> None:
        step = self.config.micro_steps[-1]
        known = step.weights = step.weights or {}
        weights = list(named_weights(model))
        number = 1  # another model, or another chunk of a pipeline, may use the same names
        while any(_numbered(name, number) in known for _, name, _ in weights):
            number += 1
        tensors: Named = [(_numbered(name, number), tensor) for _, name, tensor in weights]
        known |= summarise(tensors, {_numbered(name, number) for role, name, _ in weights if role is Role.BUFFER})

    def is_new(self, optimizer: Any) -> bool:
        return optimizer not in self._optimizers and self._optimizer_count < _MAX_OPTIMIZERS

    def add_optimizer(self, optimizer: Any) -> None:
        """Its settings as it first steps."""
        self._optimizers.add(optimizer)
        with torch._C.DisableTorchFunction():
            settings = switches.optimizer_settings(optimizer, self._optimizer_count)
        self.config.settings += without_secrets(settings, self.redactor)
        self._optimizer_count += 1

    def close(self) -> None:
        self.draws.close()
        self.mode.place(False)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}#{number}"


def device_of(models: Sequence[Module], call: dict[str, Any] | None) -> str:
    tensors = [*(weight for model in models for weight in model.parameters()), *(t for _, t in tensors_in(call))]
    with torch._C.DisableTorchFunction():
        return next((tensor.device.type for tensor in tensors if tensor.device.type not in ("cpu", "meta")), "cpu")
