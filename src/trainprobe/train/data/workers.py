"""Reading batches ahead, in worker processes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection

from trainprobe.train.data.batches import Batch, Batches, Position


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
