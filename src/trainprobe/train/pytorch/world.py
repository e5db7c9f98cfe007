"""This process's device, and the ranks around it."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainprobe import devices
from trainprobe.collect.backends.pytorch.loopback_store import open_store
from trainprobe.common.loopback import loopback_address
from trainprobe.errors import TrainprobeError
from trainprobe.train.config.section import SettingError
from trainprobe.train.layout import Layout
from trainprobe.train.loop import peak_process_memory
from trainprobe.train.plan import Plan
from trainprobe.train.stopping import Stopped

_TIMEOUT = datetime.timedelta(minutes=30)  # ranks wait for the slowest one to load and to save


class World:
    """The meshes are views of the same ranks. All ranks ask for them in the same order."""

    def __init__(self, device: torch.device, layout: Layout, rank: int) -> None:
        self.device, self.layout, self.rank = device, layout, rank
        self.tp_rank, self.cp_rank = rank % layout.tp, rank // layout.tp % layout.cp
        self._stage_ranks = layout.world // layout.pp
        self.is_first_of_stage = rank % self._stage_ranks == 0

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    @functools.cached_property
    def dense(self) -> DeviceMesh:
        layout = self.layout
        return self._mesh(
            pp=layout.pp, replicate=layout.dp * layout.cp // layout.shards, shard=layout.shards, tp=layout.tp
        )

    @functools.cached_property
    def sparse(self) -> DeviceMesh:
        shards, ep = self.layout.expert_shards, self.layout.ep
        return self._mesh(pp=self.layout.pp, replicate=self._stage_ranks // (shards * ep), shard=shards, ep=ep)

    @functools.cached_property
    def context(self) -> DeviceMesh:
        return self._mesh(others=self.layout.pp * self.layout.dp, cp=self.layout.cp, tp=self.layout.tp)["cp"]

    @functools.cached_property
    def sequence(self) -> DeviceMesh:
        """The ranks that route the tokens of one sequence."""
        return self._mesh(others=self.layout.pp * self.layout.dp, sequence=self.layout.cp * self.layout.tp)["sequence"]

    def pipeline_ends(self) -> Any:
        """The group of a pipeline's first and last rank, on those two."""
        last = self.layout.world - self._stage_ranks
        return dist.new_subgroups_by_enumeration([[rank, last + rank] for rank in range(self._stage_ranks)])[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.layout.world
        if self.layout.world > 1:
            dist.all_gather_object(values, value)
        return values

    def add_up(self, *numbers: torch.Tensor | float) -> torch.Tensor:
        """Each over all ranks."""
        return self.summed(torch.stack([torch.as_tensor(n, dtype=torch.float32, device=self.device) for n in numbers]))

    def summed(self, sums: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.layout.world > 1:
            dist.all_reduce(sums)
        return sums

    def add_up_later(self, numbers: list[float]) -> torch.Tensor:
        """Only the result's first use waits for the other ranks."""
        own = torch.tensor(numbers, dtype=torch.float32, device=self.device)
        return all_reduce(own, "sum", dist.group.WORLD) if self.layout.world > 1 else own

    def peak_memory(self) -> int:
        if self.device.type != "cpu":
            return int(torch.get_device_module(self.device).max_memory_allocated())
        return peak_process_memory()


@contextlib.contextmanager
def joined(plan: Plan) -> Iterator[World]:
    """A process group that the caller made is used, and left alone."""
    device = _device(plan)
    is_ours = plan.layout.world > 1 and not dist.is_initialized()
    if is_ours:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise TrainprobeError(
                "WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT; start the job with `trainprobe launch`"
            )
        store = _keep_to_loopback(plan)
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=_TIMEOUT)
        del store  # the group's own now shares its server
    elif dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (plan.rank, plan.layout.world):
        raise TrainprobeError("RANK and WORLD_SIZE are not those of the process group; set them before Trainer.train")
    try:
        yield World(device, plan.layout, plan.rank)
    except Stopped:
        if is_ours:
            dist.destroy_process_group()
        raise
    if is_ours:  # not after a failure: it would wait for ranks that wait for this one
        dist.destroy_process_group()


def _keep_to_loopback(plan: Plan) -> dist.TCPStore | None:
    """For a job on one machine. The store is rank 0's, unless torchrun has one."""
    address, port, world = (
        loopback_address(os.environ["MASTER_ADDR"]),
        os.environ["MASTER_PORT"],
        str(plan.layout.world),
    )
    if address is None or os.environ.get("LOCAL_WORLD_SIZE", world) != world:
        return None
    for name, value in devices.loopback_variables().items():
        os.environ.setdefault(name, value)
    if plan.rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    try:
        return open_store(address, int(port))
    except (OSError, ValueError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TrainprobeError(f"cannot listen on MASTER_PORT {port}: {reason}; choose another port") from error


def _device(plan: Plan) -> torch.device:
    """PyTorch finds the accelerator, also one that a plug-in such as torch_npu brings."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is not None and not hasattr(torch.get_device_module(found), "max_memory_allocated"):
        found = None  # such as a laptop's, which has no collectives either
    wanted = plan.config.context.device_type
    if wanted == "cpu" or (wanted is None and found is None):
        return torch.device("cpu")
    if found is None or wanted not in (None, found.type):
        asked = plan.config.context.device_target
        raise SettingError(
            "context.device_target", f"is {asked}, and PyTorch finds {found or 'no accelerator'}; write auto"
        )
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.accelerator.device_count()
    if index >= count:
        raise TrainprobeError(
            f"local rank {index} has no device: {count} of type {found.type} are visible; start fewer workers"
        )
    torch.accelerator.set_device_index(index)
    return torch.device(found.type, index)
