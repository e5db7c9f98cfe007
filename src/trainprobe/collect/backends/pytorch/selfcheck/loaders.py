"""A data loader's workers must draw numbers of their own, and its batches must hold all their samples."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainprobe.collect.backends.pytorch.selfcheck.framework import generators_now
from trainprobe.collect.callsite import Site
from trainprobe.collect.follow.host_generators import read_states, set_states
from trainprobe.collect.selfcheck.batch import mapped
from trainprobe.collect.selfcheck.framework import Framework
from trainprobe.collect.selfcheck.layout import signature
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_LOADERS = 4
_SAMPLES = 8  # of a batch
_SECONDS = 120


def check_loaders(framework: Framework, loaders: list[DataLoader[Any]]) -> Iterator[Outcome]:
    # A stream cannot be asked for the same sample twice.
    own = [
        loader for loader in loaders if "dataset" in vars(loader) and not isinstance(loader.dataset, IterableDataset)
    ]
    found: list[Outcome | None] = []
    for loader in own[:_LOADERS]:
        try:
            found += [_check_collating(framework, loader), _check_workers(framework, loader)]
        except Exception as error:
            message = f"a data loader raises {type(error).__name__} when it is asked for its first samples"
            found.append(Outcome(Check.LOADING, Status.SKIPPED, message))
    skipped = Outcome(Check.LOADING, Status.SKIPPED, "no data loader has its own `collate_fn`, or draws in workers")
    return iter([outcome for outcome in found if outcome is not None] or [skipped])


def _contents(framework: Framework, batch: Any) -> list[object]:
    contents: list[object] = []

    def note(name: str, value: Any) -> None:
        if framework.is_tensor(value):
            contents.append((tuple(value.shape), signature(framework, value)))
        elif isinstance(value, np.ndarray):
            contents.append(value.tobytes())
        elif isinstance(value, int | float | str | bytes | list | tuple):
            contents.append(repr(value))

    mapped(batch, note)
    return contents


def _failed(code: str, message: str, op: str, site: Site) -> Outcome:
    return Outcome(Check.LOADING, Status.FAILED, message, code, None, op, *site)


def _check_collating(framework: Framework, loader: DataLoader[Any]) -> Outcome | None:
    """Each sample in turn is replaced by another."""
    size = min(loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0), _SAMPLES)
    if loader.collate_fn is default_collate or size < 2 or len(loader.dataset) <= size:
        return None
    set_back, host = generators_now(torch.device("cpu"), []), read_states()

    def collated(indices: list[int]) -> list[object]:
        set_back()
        set_states(host)
        return _contents(framework, loader.collate_fn([loader.dataset[index] for index in indices]))

    first, twice = list(range(size)), functools.cache(lambda index: collated([index, index]))
    whole, replaceable = collated(first), [place for place in first if twice(place) != twice(size)]
    lost = [place for place in replaceable if collated([*first[:place], size, *first[place + 1 :]]) == whole]
    # Packing into a fixed length may cut off the last few.
    if len(lost) > size / 2 or lost == [1] == first[1:]:
        message = f"`collate_fn` drops samples: a batch of {size} does not depend on {len(lost)} of them"
        return _failed("samples-dropped", message, "collate_fn", framework.sites.of_function(loader.collate_fn))
    return Outcome(Check.LOADING, Status.PASSED, "a batch depends on its samples") if replaceable else None


def _check_workers(framework: Framework, loader: DataLoader[Any]) -> Outcome | None:
    """Two workers load the same samples, twice each."""
    if loader.num_workers < 2:
        return None
    indices = list(range(min(len(loader.dataset), _SAMPLES)))
    is_batched = loader.batch_sampler is not None
    order: dict[str, Any] = {"batch_sampler": [indices] * 4} if is_batched else {"sampler": [0] * 4, "batch_size": None}
    own = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "multiprocessing_context")}
    batches = DataLoader(loader.dataset, num_workers=2, timeout=_SECONDS, **order, **own)
    first, other, second, others_second = (_contents(framework, batch) for batch in batches)
    if first == second:
        return None
    if first == other and second == others_second:
        message = "the data loader's workers draw the same random numbers"
        culprit = loader.worker_init_fn or type(loader.dataset).__getitem__
        return _failed("workers-share-seed", message, "DataLoader", framework.sites.of_function(culprit))
    return Outcome(Check.LOADING, Status.PASSED, "each worker draws numbers of its own")
