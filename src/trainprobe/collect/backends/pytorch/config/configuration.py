"""The configuration of a running PyTorch job."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from trainprobe import devices
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.config import switches
from trainprobe.collect.backends.pytorch.config.draw_mode import draw_mode, generators
from trainprobe.collect.backends.pytorch.config.summaries import summarise
from trainprobe.collect.backends.pytorch.internals import is_compiling, without_function_modes
from trainprobe.collect.backends.pytorch.names import named_weights
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.config.configuration import BaseConfiguration, Call
from trainprobe.collect.config.draws import DrawLog
from trainprobe.store.config import Setting, TensorSummary
from trainprobe.store.run.schema import Role

_SEEDERS = ["manual_seed", "manual_seed_all", "seed"]


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, int(world_size) if world_size.isdecimal() else 1


class Configuration(BaseConfiguration):
    model_type = Module

    def __init__(self) -> None:
        super().__init__(DrawLog(CallSites(os.path.dirname(torch.__file__)), generators, is_compiling))
        self.mode = draw_mode(self.draws)
        self.watch_draws()

    def rank_and_world_size(self) -> tuple[int, int]:
        return rank_and_world_size()

    def watch_draws(self) -> None:
        self.draws.watch_host()
        self.draws.watch(torch, "torch", _SEEDERS)
        for device in devices.ACCELERATORS:
            self.draws.watch(device.torch_module(), f"torch.{device.type}", _SEEDERS)
        self.mode.place(True)

    def end_set_up(self) -> None:
        self.mode.place(False)

    def _switches(self, models: Sequence[Module], call: Call | None) -> list[Setting]:
        return [*switches.megatron_settings(), *switches.framework_settings(models, _device_of(models, call))]

    def _optimizer_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        with without_function_modes():
            return switches.optimizer_groups(optimizer)

    def _weights(self, model: Module) -> Iterable[tuple[Role, str, Any]]:
        return named_weights(model)

    def _summarise(self, tensors: Any, buffers: Collection[str] = ()) -> dict[str, TensorSummary]:
        return summarise(tensors_in(tensors), buffers)


def _device_of(models: Sequence[Module], call: dict[str, Any] | None) -> str:
    tensors = [*(weight for model in models for weight in model.parameters()), *(t for _, t in tensors_in(call))]
    with without_function_modes():
        return next((tensor.device.type for tensor in tensors if tensor.device.type not in ("cpu", "meta")), "cpu")
