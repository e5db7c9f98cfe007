"""Collectives with gradients, among some of the ranks. The job's loss is the sum of the ranks' losses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from trainprobe.train.data.indexed import Array


class Group:
    """MindSpore's CPU build has only a float32 all-reduce for any group of ranks, so the others are made from it."""

    def __init__(self, size: int, place: int, name: str) -> None:
        self.size, self.place, self.name = size, place, name
        self._all_reduce = ops.AllReduce(group=name) if size > 1 else None

    def own(self, length: int) -> slice:
        """This rank's part, as PyTorch would cut it."""
        part = self.longest_part(length)
        return slice(min(part * self.place, length), min(part * (self.place + 1), length))

    def longest_part(self, length: int) -> int:
        return -(-length // self.size)

    def add_up(self, x: Tensor) -> Tensor:
        return x if self._all_reduce is None else self._all_reduce(x)

    def gather(self, x: Tensor, axis: int, length: int | None = None) -> Tensor:
        """`length` is that of the whole, where the parts are unequal."""
        length = length or x.shape[axis] * self.size
        parts = self.stacked(padded(x, axis, 0, self.longest_part(length)))
        return first_of(ops.cat(ops.unstack(parts), axis), axis, length)

    def scatter_sum(self, x: Tensor, axis: int) -> Tensor:
        return self._reduce_scatter(ops.stack(ops.split(x, x.shape[axis] // self.size, axis))).squeeze(0)

    def stacked(self, x: Tensor) -> Tensor:
        """Every rank's, along a new first axis."""
        return self.add_up(padded(x.expand_dims(0), 0, self.place, self.size))

    def _reduce_scatter(self, stacked: Tensor) -> Tensor:
        return ops.narrow(self.add_up(stacked), 0, self.place, 1)

    def exchange(self, rows: Tensor, counts: Array) -> Tensor:
        """All-to-all: rank a sends its next counts[a, b] rows to rank b. No count may be 0."""
        sent = counts.sum(1)
        everyones = self.add_up(padded(rows, 0, int(sent[: self.place].sum()), int(sent.sum())))
        receivers = np.tile(np.arange(self.size), self.size).repeat(counts.ravel())
        return ops.gather(everyones, Tensor(np.flatnonzero(receivers == self.place)), 0)

    def send(self, x: Tensor) -> None:
        """To the other rank of a pair, with no gradient."""
        self.add_up(x)

    def receive(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return self.add_up(ops.zeros(shape, dtype))


class AscendGroup(Group):
    """With HCCL's own collectives."""

    def stacked(self, x: Tensor) -> Tensor:
        return x.expand_dims(0) if self.size == 1 else ops.AllGather(self.name)(x.expand_dims(0))

    def _reduce_scatter(self, stacked: Tensor) -> Tensor:
        return ops.ReduceScatter(group=self.name)(stacked)

    def exchange(self, rows: Tensor, counts: Array) -> Tensor:
        values = counts * math.prod(rows.shape[1:])
        flat = ops.AlltoAllV(self.name)(rows.reshape(-1), values[self.place].tolist(), values[:, self.place].tolist())
        return flat.reshape(-1, *rows.shape[1:])

    def send(self, x: Tensor) -> None:
        ops.Send(0, 1 - self.place, self.name, self.name)(x)

    def receive(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return ops.Receive(0, 1 - self.place, list(shape), dtype, self.name, self.name)()


def padded(x: Tensor, axis: int, before: int, length: int) -> Tensor:
    """With zeros before and after it, to that length."""

    def zeros(count: int) -> list[Tensor]:
        return [ops.zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)] if count else []

    return x if length == x.shape[axis] else ops.cat([*zeros(before), x, *zeros(length - before - x.shape[axis])], axis)


def first_of(x: Tensor, axis: int, length: int) -> Tensor:
    return x if length == x.shape[axis] else ops.narrow(x, axis, 0, length)
