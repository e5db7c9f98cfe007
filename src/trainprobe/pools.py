"""Where the work on each rank is done: in local processes, or on a Dask cluster."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, TypeVar

from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import Folder
from trainprobe.store.reader import Run, find_workers, open_run
from trainprobe.version import __version__

T = TypeVar("T")
_MAX_WORKERS = 8  # each holds one step of both runs in memory
_CONNECT_SECONDS = 10


@dataclasses.dataclass
class Pool:
    executor: Executor | None = None  # without one, the work is done in this process
    workers: int = 1

    def map(self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """In order, with only a few results waiting: memory must not grow with the ranks."""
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
    if ranks <= 2:  # starting processes would take longer
        yield Pool()
        return
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = min(ranks, os.cpu_count() or 1, _MAX_WORKERS)
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as executor:
            yield Pool(executor, workers)
    except BrokenExecutor as error:
        remedy = "free memory, record with --level module, or use --cluster"
        raise TrainprobeError(f"a process that read a rank was killed; {remedy}") from error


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
            yield Pool(client.get_executor(pure=False), sum(client.nthreads().values()))
        except KilledWorker as error:
            raise TrainprobeError(f"the workers at {address} died reading a rank; give them more memory") from error


def open_for_pool(path: str | os.PathLike[str], executor: OpenPool | None) -> Run:
    """A cluster's workers have another working folder."""
    run = open_run(path)
    if executor not in (None, local_pool) and "://" not in run.folder.path:
        run.workers = find_workers(Folder(os.path.abspath(run.folder.path)))
    return run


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
