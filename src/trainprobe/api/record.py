"""trainprobe.record and trainprobe.save"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from trainprobe.api.block import Location, Selection, collecting
from trainprobe.collect import attach
from trainprobe.collect.settings import Settings
from trainprobe.common.spans import parse_spans


@contextlib.contextmanager
def record(
    run: Location,
    *,
    steps: Selection = "0-2",
    ranks: Selection | None = None,
    level: str | None = None,
    tensors: bool | str | Iterable[str] = False,
    seed: int | None = None,
    dropout: bool = True,
    shards: str | Iterable[str] = (),
    budget: int | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Record the training inside the `with` block, as `trainprobe record` would.

    Steps count from the start of the block. `tensors` is True, or globs of module paths. A `seed` also
    turns on deterministic kernels, which stay on afterwards. `shards` are hints, as `--shard` takes them,
    and `budget` is `--budget`.
    """
    globs = ["*"] if tensors is True else [tensors] if isinstance(tensors, str) else list(tensors or ())
    chosen_ranks = None if ranks is None else parse_spans(ranks, "ranks")
    hints = [shards] if isinstance(shards, str) else list(shards)
    chosen_steps = parse_spans(steps, "steps")
    settings = Settings(os.fspath(run), chosen_steps, chosen_ranks, level, globs, seed, dropout, hints, budget=budget)
    with collecting("record", settings, overwrite=overwrite):
        yield


def save(name: str, value: Any) -> None:
    """Keep a tensor, or a list or dict of them, whole and under `name`. Does nothing in unrecorded steps."""
    if attach.recording is not None:
        attach.recording.save(str(name), value)
