"""Where the work on each rank is done: in local processes, or on a Dask cluster."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, TypeVar

from trainprobe.common.progress import bar
from trainprobe.errors import TrainprobeError
from trainprobe.version import __version__

T = TypeVar("T")
_MAX_WORKERS = 8  # each holds one step of both runs in memory
_CONNECT_SECONDS = 10


@dataclasses.dataclass
class Pool:
    executor: Executor | None = None  # without one, the work is done in this process
    workers: int = 1
    ranks: int = 0

    def map(self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """In order, with only a few results waiting: memory must not grow with the ranks."""
        with bar(self.ranks, "ranks") as draw:
            for done, result in enumerate(self._results(function, jobs), 1):
                draw(min(done, self.ranks))
                yield result

    def _results(self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        if self.executor is None:
            yield from (function(*job) for job in jobs)
            return
        waiting: collections.deque[Future[T]] = collections.deque()
        for job in jobs:
            waiting.append(self.executor.submit(function, *job))
            if len(waiting) >= 2 * self.workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


OpenPool = Callable[[int], contextlib.AbstractContextManager[Pool]]  # given the number of ranks


def no_pool(ranks: int) -> contextlib.AbstractContextManager[Pool]:
    return contextlib.nullcontext(Pool())


@contextlib.contextmanager
def local_pool(ranks: int) -> Iterator[Pool]:
    with _processes(ranks, "spawn") if ranks > 2 else no_pool(ranks) as pool:  # starting them takes longer
        yield pool


@contextlib.contextmanager
def forking_pool(ranks: int) -> Iterator[Pool]:
    """Starts at once, where it is safe: in a process that has no other thread, and no framework."""
    can_fork = sys.platform == "linux" and threading.active_count() == 1 and not {"torch", "mindspore"} & {*sys.modules}
    with _processes(ranks, "fork") if can_fork and ranks > 1 else local_pool(ranks) as pool:
        yield pool


@contextlib.contextmanager
def _processes(ranks: int, start_method: str) -> Iterator[Pool]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = min(ranks, os.cpu_count() or 1, _MAX_WORKERS)
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context(start_method)) as executor:
            yield Pool(executor, workers, ranks)
    except BrokenExecutor as error:
        remedy = "free memory, collect fewer steps or less detail, or use --cluster"
        raise TrainprobeError(f"a reading process was killed; {remedy}") from error


@contextlib.contextmanager
def cluster_pool(address: str, ranks: int) -> Iterator[Pool]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise TrainprobeError('--cluster needs Dask; run `pip install "dask[distributed]"`') from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, AssertionError) as error:
        remedy = "give the address that `dask scheduler` prints, as in tcp://HOST:8786"
        raise TrainprobeError(f"cannot reach a Dask scheduler at {address}; {remedy}") from error
    with client:
        _check_workers(client, address)
        try:
            yield Pool(client.get_executor(pure=False), sum(client.nthreads().values()), ranks)
        except KilledWorker as error:
            raise TrainprobeError(f"the workers at {address} died reading a rank; give them more memory") from error


def _check_workers(client: Any, address: str) -> None:
    def installed() -> str:  # nested, so that it travels by value to workers that lack trainprobe
        try:
            from trainprobe.version import __version__
        except ImportError:
            return "no trainprobe"
        return f"trainprobe {__version__}"

    found = client.run(installed)
    if not found:
        raise TrainprobeError(f"the cluster at {address} has no workers; start some with `dask worker {address}`")
    for worker, version in found.items():
        if version != f"trainprobe {__version__}":
            raise TrainprobeError(f"the worker {worker} has {version}; install trainprobe {__version__} there")
