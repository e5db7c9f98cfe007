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

from trainprobe.train.config.dataset import Source
from trainprobe.train.data.datasets import Dataset
from trainprobe.train.data.indexed import Array
from trainprobe.train.layout import Layout

Batch = dict[str, Array]  # the columns, each [micro-batches * local batch, sequence]
IGNORED = -100  # a label that carries no loss


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Batches:
    dataset: Dataset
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
        layout = self.layout
        of_all = position.sample + np.arange(layout.global_batch).reshape(-1, layout.dp, layout.local_batch)
        places: Array = of_all[:, layout.data_rank(self.rank)].ravel()
        indices = places % self.size
        if self.shuffle_seed is not None:
            # What an extension adds is shuffled apart, so that the samples before it keep their places.
            for start, stop in itertools.pairwise([0, *self.earlier_sizes, self.size]):
                inside = (start <= indices) & (indices < stop)
                key = f"{self.shuffle_seed} {position.epoch}"
                indices[inside] = start + permuted(indices[inside] - start, stop - start, key)
        batch = columns(np.stack([self.dataset[index] for index in indices.tolist()]), self.source)
        batch["loss_mask"][places >= self.size] = False
        return batch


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


def masked_labels(batch: Batch) -> Array:
    return np.where(batch["loss_mask"], batch["labels"], IGNORED)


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
                yield asked.popleft().recv()
    except (EOFError, OSError) as error:
        raise RuntimeError("a data worker died; set `num_parallel_workers: 0` to see the error") from error


def _serve(batches: Batches, pipe: Connection, inherited: list[Connection]) -> None:
    for other in inherited:  # so that the trainer's death, however sudden, closes every pipe
        other.close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the trainer may need one more batch before it saves
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(batches.read(pipe.recv()))
