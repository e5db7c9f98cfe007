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

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps to record, counted from the start of the block.
        ranks: The ranks to record. The default is all, or only rank 0 in a job of over 64 ranks.
        level: "api" for every operator, or "module". The default is "api", or "module" in a job of over 64 ranks.
        tensors: Also save full tensors: True for all modules, or globs of module paths.
        seed: Seeds every generator and turns on deterministic kernels, which stay on after the block.
        dropout: False turns dropout off, because devices draw different masks.
        shards: How weights are sharded, in the form that `--shard` takes, as in "*.fc1=0/2".
        budget: The most calls to record in each step from passes without gradients.
        overwrite: Replace `run` if it exists.
    """
    globs = ["*"] if tensors is True else [tensors] if isinstance(tensors, str) else list(tensors or ())
    chosen_ranks = None if ranks is None else parse_spans(ranks, "ranks")
    hints = [shards] if isinstance(shards, str) else list(shards)
    chosen_steps = parse_spans(steps, "steps")
    settings = Settings(os.fspath(run), chosen_steps, chosen_ranks, level, globs, seed, dropout, hints, budget=budget)
    with collecting("record", settings, overwrite=overwrite):
        yield


def save(name: str, value: Any) -> None:
    """Save `value`, a tensor or a list or dict of them, in full under `name`. Does nothing in unrecorded steps."""
    if attach.recording is not None:
        attach.recording.save(str(name), value)
