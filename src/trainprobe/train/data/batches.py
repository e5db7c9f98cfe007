"""A rank's part of each step's samples, read ahead in worker processes.

Which samples a step has does not depend on the layout.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.train.config.dataset import Source
from trainprobe.train.data.datasets import Dataset
from trainprobe.train.data.indexed import Array
from trainprobe.train.data.mindspore_order import Kind, shuffled_order
from trainprobe.train.data.records import Records
from trainprobe.train.layout import Layout

Batch = dict[str, Array]  # the columns, each [micro-batches * local batch, sequence]
IGNORED = -100  # a label that carries no loss


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Batches:
    dataset: Dataset | Records
    source: Source
    layout: Layout
    rank: int
    size: int  # samples in an epoch
    drop_remainder: bool = False
    shuffle_seed: int | None = None
    earlier_sizes: tuple[int, ...] = ()  # before the training was extended

    def positions(self, position: Position) -> Iterator[Position]:
        """Where each step starts, epoch after epoch."""
        step = self.layout.global_batch
        while True:
            if position.sample + (step if self.drop_remainder else 1) > self.size:
                position = Position(position.epoch + 1)
            yield position
            position = Position(position.epoch, position.sample + step)

    def read(self, position: Position) -> Batch:
        """An epoch's last batch is filled up with samples that carry no loss."""
        epochs, places, is_filler = self._places(position)
        indices = places % self.size
        # What an extension adds is shuffled apart, so that the samples before it keep their places.
        for start, stop in itertools.pairwise([0, *self.earlier_sizes, self.size]):
            for epoch in np.unique(epochs).tolist() if self.shuffle_seed is not None else ():
                if (inside := (start <= indices) & (indices < stop) & (epochs == epoch)).any():
                    indices[inside] = start + self._shuffled(indices[inside] - start, stop - start, epoch)
        if isinstance(self.dataset, Records):
            batch = self.dataset.read(indices)
        else:
            batch = columns(np.stack([self.dataset[index] for index in indices.tolist()]), self.source)
        batch["loss_mask"][is_filler] = False
        return batch

    def _places(self, position: Position) -> tuple[Array, Array, Array]:
        """Of each of this rank's samples: its epoch, its place in that, and whether it only fills the batch."""
        layout = self.layout
        of_all = position.sample + np.arange(layout.global_batch).reshape(-1, layout.dp, layout.local_batch)
        places: Array = of_all[:, layout.data_rank(self.rank)].ravel()
        return np.full_like(places, position.epoch), places, places >= self.size

    def _shuffled(self, indices: Array, size: int, epoch: int) -> Array:
        return permuted(indices, size, f"{self.shuffle_seed} {epoch}")


class MindFormersBatches(Batches):
    """In the order of MindSpore Transformers: ranks take samples in turn, and a step may span two epochs."""

    @property
    def _dealt(self) -> int:
        """The first samples come again, until all ranks have as many."""
        return -(-self.size // self.layout.dp) * self.layout.dp

    @property
    def _epoch(self) -> int:
        at_once = self.layout.dp * self.layout.local_batch
        return (self._dealt // at_once if self.drop_remainder else -(-self._dealt // at_once)) * at_once

    def positions(self, position: Position) -> Iterator[Position]:
        for sample in itertools.count(position.sample, self.layout.global_batch):
            yield Position(position.epoch + sample // self._epoch, sample % self._epoch)

    def _places(self, position: Position) -> tuple[Array, Array, Array]:
        own = np.arange(self.layout.data_rank(self.rank), self.layout.global_batch, self.layout.dp)
        epochs, places = np.divmod(position.sample + own, self._epoch)
        return position.epoch + epochs, places, places >= self._dealt

    def _shuffled(self, indices: Array, size: int, epoch: int) -> Array:
        """It makes a new iterator for each epoch, so all have the first one's order."""
        kind: Kind = "records" if isinstance(self.dataset, Records) else "generator"
        return shuffled_order(kind, size, self.shuffle_seed or 0, self.layout.dp)[indices]


def columns(samples: Array, source: Source) -> Batch:
    """Either mask option gives `documents`, a number for each token's document: the mask is made on the device."""
    tokens, labels = samples[:, :-1], samples[:, 1:]
    is_end = tokens == source.eod
    is_start = np.zeros_like(is_end)
    is_start[:, 1:] = is_end[:, :-1]
    positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
    if source.reset_position_ids:
        positions -= np.maximum.accumulate(positions * is_start, axis=1)
    batch = {
        "input_ids": np.where(tokens == source.pad, 0, tokens),
        "labels": np.where(labels == source.pad, 0, labels),
        "loss_mask": (labels != source.pad) & ~(is_end & source.eod_mask_loss),
        "position_ids": positions,
    }
    if source.separates_documents:
        batch["documents"] = np.cumsum(is_start, axis=1, dtype=np.int32)
    return batch


def model_inputs(batch: Batch, depth: int, stretch: slice) -> Batch:
    """The decoder's arguments for a stretch of the sequence, with later tokens for `depth` prediction layers."""

    def ahead(column: Array, first: int, filler: int) -> Array:
        longer = np.pad(column, ((0, 0), (0, depth)), constant_values=filler)
        return np.stack([longer[:, by : by + column.shape[1]] for by in range(first, depth + 1)], 1)

    mask = batch["loss_mask"]
    labels = np.where(mask, batch["labels"], IGNORED)
    inputs = {"x": batch["input_ids"], "position_ids": batch["position_ids"], "labels": labels}
    if depth:
        inputs |= {"later_ids": ahead(batch["input_ids"], 1, 0), "later_labels": ahead(labels, 1, IGNORED)}
    if mask.dtype != bool:
        inputs["weights"] = ahead(mask, 0, 0)
    inputs = {name: np.ascontiguousarray(column[..., stretch]) for name, column in inputs.items()}
    # The documents stay whole: the mask reaches back into other ranks' stretches.
    return inputs | ({"documents": batch["documents"]} if "documents" in batch else {})


def counted_tokens(inputs: Batch) -> list[float]:
    """Those that carry the loss, and then those that carry each prediction layer's. Each counts by its weight."""
    if "weights" in inputs:
        return list(map(float, inputs["weights"].sum((0, 2), np.float64)))
    later = inputs["later_labels"].swapaxes(0, 1) if "later_labels" in inputs else ()
    return [float((labels != IGNORED).sum()) for labels in (inputs["labels"], *later)]


def permuted(indices: Array, size: int, key: str) -> Array:
    """A shuffle of range(size) that needs no table: a Feistel network, applied until the result is in range."""
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    values, pending = indices.astype(np.uint64), np.ones(len(indices), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & low
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> np.uint64(32) & low)
        values[pending] = left << half | right
        pending = values >= size
    return values.astype(np.int64)


@contextlib.contextmanager
def prefetched(batches: Batches, start: Position, workers: int, ahead: int) -> Iterator[Iterator[Batch]]:
    """The same batches for any number of workers. Enter it before the framework starts threads: it forks."""
    positions = batches.positions(start)
    if not workers or not hasattr(os, "fork"):
        yield map(batches.read, positions)
        return
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    processes = []
    try:
        for _ in range(workers):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            process = context.Process(target=_serve, args=(batches, theirs, pipes), daemon=True)
            process.start()
            processes.append(process)
            theirs.close()
        yield _in_turn(pipes, positions, ahead)
    finally:
        for pipe, process in zip(pipes, processes, strict=False):
            process.kill()
            process.join()
            pipe.close()


def _in_turn(pipes: list[Connection], positions: Iterator[Position], ahead: int) -> Iterator[Batch]:
    asked: collections.deque[Connection] = collections.deque()
    try:
        for pipe, position in zip(itertools.cycle(pipes), positions):
            pipe.send(position)
            asked.append(pipe)
            if len(asked) > ahead * len(pipes):
                if isinstance(answer := asked.popleft().recv(), str):
                    raise TrainprobeError(answer)
                yield answer
    except (EOFError, OSError) as error:
        raise RuntimeError("a data worker died; set `num_parallel_workers: 0` to see the error") from error


def _serve(batches: Batches, pipe: Connection, inherited: list[Connection]) -> None:
    for other in inherited:  # so that the trainer's death, however sudden, closes every pipe
        other.close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the trainer may need one more batch before it saves
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                pipe.send(batches.read(pipe.recv()))
            except TrainprobeError as error:
                pipe.send(str(error))
