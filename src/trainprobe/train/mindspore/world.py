"""This process's device, and the ranks around it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, communication, ops

from trainprobe import devices
from trainprobe.errors import TrainprobeError
from trainprobe.train.config.section import SettingError, refuse_all
from trainprobe.train.layout import Layout
from trainprobe.train.loop import peak_process_memory
from trainprobe.train.mindspore import ascend
from trainprobe.train.mindspore.collectives import AscendGroup, Group
from trainprobe.train.plan import Plan, is_scheduler

_TIMEOUT_SECONDS = 1800  # ranks wait for the slowest one to load and to save


@functools.cache
def _named_group(ranks: tuple[int, ...]) -> str:
    name = "trainprobe_" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    communication.create_group(name, list(ranks))
    return name


class World:
    """Making a group waits for its other ranks, so they ask for their groups in the same order."""

    def __init__(self, device: str, layout: Layout, rank: int) -> None:
        self.device, self.layout, self.rank = device, layout, rank
        self._groups: dict[tuple[int, ...], Group] = {}
        tp, cp, ep = layout.tp, layout.cp, layout.ep
        self.everyone = self._group(range(layout.world))
        self.tensor = self._alike(lambda rank: rank // tp)
        self.context = self._alike(lambda rank: (rank // (tp * cp), rank % tp))
        self.shard = self._alike(lambda rank: (rank // (tp * layout.shards), rank % tp))
        self.expert = self._alike(lambda rank: rank // ep)
        self.expert_shard = self._alike(
            lambda rank: (rank // (ep * layout.expert_shards), rank % ep) if ep > 1 else rank
        )
        # By the other's pipeline rank. The first and the last are neighbours too: they may share the embedding.
        self.pipeline_rank, ranks = layout.pipeline_rank(rank), layout.world // layout.pp
        others = sorted({(self.pipeline_rank + step) % layout.pp for step in (-1, 1)} - {self.pipeline_rank})
        self.pairs = {other: self._group(sorted([rank, other * ranks + rank % ranks])) for other in others}

    def replicas(self, parts: int, stride: int, shards: int) -> Group:
        """The ranks that hold the same piece of a weight.

        Adjacent ranks split it into `parts`, and ranks that lie `stride` apart split each part into `shards`.
        """
        return self._alike(lambda rank: (self.layout.pipeline_rank(rank), rank % parts, rank // stride % shards))

    def _alike(self, trait: Callable[[int], Hashable]) -> Group:
        own = trait(self.rank)
        return self._group(rank for rank in range(self.layout.world) if trait(rank) == own)

    def _group(self, members: Iterable[int]) -> Group:
        if (ranks := tuple(members)) not in self._groups:
            is_part = 1 < len(ranks) < self.layout.world
            name = _named_group(ranks) if is_part else communication.GlobalComm.WORLD_COMM_GROUP
            self._groups[ranks] = (AscendGroup if ascend.is_used() else Group)(len(ranks), ranks.index(self.rank), name)
        return self._groups[ranks]

    def gather(self, value: Any) -> list[Any]:
        if self.layout.world == 1:
            return [value]
        data, all_gather = pickle.dumps(value), ops.AllGather(communication.GlobalComm.WORLD_COMM_GROUP)
        words = int(all_gather(Tensor([len(data) // 4 + 1], ms.int32)).asnumpy().max())
        gathered = all_gather(Tensor(np.frombuffer(data.ljust(4 * words), np.int32).copy())).asnumpy()
        return [pickle.loads(row.tobytes()) for row in gathered.reshape(-1, words)]

    def add_up(self, *numbers: Tensor | float) -> Tensor:
        """Each over all ranks."""
        return self.everyone.add_up(ops.stack([n if isinstance(n, Tensor) else Tensor(n, ms.float32) for n in numbers]))

    def peak_memory(self) -> int:
        return peak_process_memory() if self.device == "CPU" else int(ms.runtime.max_memory_allocated())


def join(plan: Plan) -> World | None:
    """None in msrun's scheduler, which only brings the workers together. A cluster that the caller made is used."""
    device = _device(plan)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    if device == "CPU":
        ms.runtime.launch_blocking()  # its launching threads spin on the cores that the kernels need
    if "MS_ROLE" in os.environ and not communication.GlobalComm.INITED:
        os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(_TIMEOUT_SECONDS))
        communication.init()
    if is_scheduler():
        return None
    with _surviving_numpy_2():
        Tensor([0.0]).reshape(1, 1)
    if plan.layout.world > 1 and communication.get_rank() != plan.rank:
        raise TrainprobeError(
            f"MindSpore made node {plan.rank} rank {communication.get_rank()}; give each node its --node_rank"
        )
    return World(device, plan.layout, plan.rank)


@contextlib.contextmanager
def _surviving_numpy_2() -> Iterator[None]:
    """Beside NumPy 2, the first call that parses a shape fails, once. MindSpore's hook would then fail the job."""
    hook, sys.excepthook = sys.excepthook, lambda *_: None
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemError):
            yield
    finally:
        sys.excepthook = hook


def _device(plan: Plan) -> str:
    context, found = plan.config.context, str(ms.get_context("device_target"))
    wanted = found
    if context.device_type is not None:
        wanted = devices.by_type(context.device_type).mindspore_target or context.device_target
    if wanted != found:
        try:
            ms.set_device(wanted)
        except (RuntimeError, ValueError) as error:
            problem = f"is {context.device_target}, and this MindSpore runs on {found}"
            raise SettingError("context.device_target", f"{problem}; write auto") from error
    dtypes = {
        "model.compute_dtype": plan.config.model.compute_dtype,
        "optimizer.ns_dtype": plan.config.optimizer.ns_dtype,
    }
    refuse_all(
        SettingError(key, "is bfloat16, which MindSpore's CPU kernels lack; write float32")
        for key, dtype in dtypes.items()
        if wanted == "CPU" and dtype == "bfloat16"
    )
    return wanted
