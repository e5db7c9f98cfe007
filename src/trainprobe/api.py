"""The Python API. It does what the commands do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainprobe.collect import attach
from trainprobe.collect.job import prepare_run
from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError, notify
from trainprobe.spans import parse_spans

if TYPE_CHECKING:
    from trainprobe.accuracy.comparison import Comparison

Location = str | os.PathLike[str]
Selection = str | int | Iterable[int]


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
    overwrite: bool = False,
) -> Iterator[None]:
    """Record the training inside the `with` block, as `trainprobe record` would.

    Steps count from the start of the block. `tensors` is True, or globs of module paths. A `seed` also
    turns on deterministic kernels, which stay on afterwards. `shards` are hints, as `--shard` takes them.
    """
    globs = ["*"] if tensors is True else [tensors] if isinstance(tensors, str) else list(tensors or ())
    chosen_ranks = None if ranks is None else parse_spans(ranks, "ranks")
    hints = [shards] if isinstance(shards, str) else list(shards)
    settings = Settings(os.fspath(run), parse_spans(steps, "steps"), chosen_ranks, level, globs, seed, dropout, hints)
    try:
        torch = __import__("torch")
    except ImportError as error:
        raise TrainprobeError("recording needs PyTorch; install it in this environment") from error
    if attach.session is not None:
        notify("this process is being recorded already; the inner trainprobe.record() does nothing")
        yield
        return
    distributed = torch.distributed
    rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None
    if not prepare_run(settings, None, overwrite=overwrite, rank=rank):
        yield
        return
    attach.start(settings)
    failed = True
    try:
        yield
        failed = False
    finally:
        attach.stop(failed=failed)


def save(name: str, value: Any) -> None:
    """Keep a tensor, or a list or dict of them, whole and under `name`. Does nothing in unrecorded steps."""
    if attach.session is not None:
        attach.session.save(str(name), value)


def compare(bench: Location, target: Location, *, tolerance: float = 5e-7) -> Comparison:
    """Compare two runs. The result has `verdict`, `origin`, `findings` and `to_json()`."""
    from trainprobe.accuracy.comparison import compare_runs

    return with_configuration(compare_runs(bench, target, tolerance=tolerance))


def with_configuration(comparison: Comparison) -> Comparison:
    from trainprobe.configcheck.beside_runs import configuration_findings
    from trainprobe.findings import worst_first

    comparison.findings = worst_first([*comparison.findings, *configuration_findings(*comparison.runs)])
    return comparison
