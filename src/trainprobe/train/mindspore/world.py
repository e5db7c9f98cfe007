"""This process's device, and the ranks around it.

Of the collectives, MindSpore's CPU build has only a float32 all-reduce for any group of ranks, so the others are made
from it. Its gradient is an all-reduce too: the job's loss is the sum of the ranks' losses.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, communication, ops

from trainprobe import devices
from trainprobe.errors import TrainprobeError
from trainprobe.train.config.section import SettingError
from trainprobe.train.layout import Layout
from trainprobe.train.loop import peak_process_memory
from trainprobe.train.plan import Plan, is_scheduler

_TIMEOUT_SECONDS = 1800  # ranks wait for the slowest one to load and to save


class Group:
    def __init__(self, size: int, place: int, name: str) -> None:
        self.size, self.place = size, place
        self._all_reduce = ops.AllReduce(group=name) if size > 1 else None

    def own(self, length: int) -> slice:
        """This rank's part, as PyTorch would cut it."""
        part = -(-length // self.size)
        return slice(min(part * self.place, length), min(part * (self.place + 1), length))

    def add_up(self, x: Tensor) -> Tensor:
        return x if self._all_reduce is None else self._all_reduce(x)

    def gather(self, x: Tensor, axis: int, length: int | None = None) -> Tensor:
        """`length` is that of the whole, where the parts are unequal."""
        length = length or x.shape[axis] * self.size
        return self.add_up(in_place(x, axis, self.own(length), length))

    def scatter_sum(self, x: Tensor, axis: int) -> Tensor:
        own = self.own(x.shape[axis])
        return ops.narrow(self.add_up(x), axis, own.start, own.stop - own.start)


def in_place(part: Tensor, axis: int, place: slice, length: int) -> Tensor:
    """With zeros where the other ranks' parts belong."""

    def zeros(count: int) -> list[Tensor]:
        return [ops.zeros((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)] if count else []

    return ops.cat([*zeros(place.start), part, *zeros(length - place.stop)], axis)


@functools.cache
def _named_group(ranks: tuple[int, ...]) -> str:
    name = "trainprobe_" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    communication.create_group(name, list(ranks))
    return name


class World:
    """All ranks ask for groups in the same order."""

    def __init__(self, device: str, layout: Layout, rank: int) -> None:
        self.device, self.layout, self.rank = device, layout, rank
        self._groups: dict[tuple[int, ...], Group] = {}
        tp, cp = layout.tp, layout.cp
        self.everyone = self._alike(lambda rank: 0)
        self.tensor = self._alike(lambda rank: rank // tp)
        self.context = self._alike(lambda rank: (rank // (tp * cp), rank % tp))
        self.shard = self._alike(lambda rank: (rank // (tp * layout.shards), rank % tp))

    def replicas(self, *, is_split: bool, is_sharded: bool) -> Group:
        """The ranks that hold the same part of a weight that tensor parallelism splits, or FSDP shards."""
        tp, shards = self.layout.tp, self.layout.shards
        return self._alike(lambda rank: (is_split and rank % tp, is_sharded and rank // tp % shards))

    def _alike(self, trait: Callable[[int], Hashable]) -> Group:
        ranks = tuple(rank for rank in range(self.layout.world) if trait(rank) == trait(self.rank))
        if ranks not in self._groups:
            is_part = 1 < len(ranks) < self.layout.world
            name = _named_group(ranks) if is_part else communication.GlobalComm.WORLD_COMM_GROUP
            self._groups[ranks] = Group(len(ranks), ranks.index(self.rank), name)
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
    if wanted == "CPU" and plan.config.model.compute_dtype != "float32":
        raise SettingError("model.compute_dtype", "is bfloat16, which MindSpore's CPU kernels lack; write float32")
    return wanted
