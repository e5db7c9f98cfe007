"""The Python API. It does what the commands do."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainprobe.collect import attach
from trainprobe.collect.job import prepare_run
from trainprobe.collect.settings import Settings
from trainprobe.errors import TrainprobeError, notify
from trainprobe.spans import parse_spans

if TYPE_CHECKING:
    from trainprobe.accuracy.comparison import Comparison
    from trainprobe.accuracy.mapping import Mapping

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
    if not any(name in sys.modules or importlib.util.find_spec(name) for name in attach.FRAMEWORKS):
        raise TrainprobeError("recording needs PyTorch or MindSpore; install one in this environment")
    if attach.recording is not None:
        notify("this process is being recorded already; the inner trainprobe.record() does nothing")
        yield
        return
    if not prepare_run(settings, None, overwrite=overwrite, rank=_rank_in_job()):
        yield
        return
    attach.start(settings)
    failed = True
    try:
        yield
        failed = False
    finally:
        attach.stop(failed=failed)


def _rank_in_job() -> int | None:
    """Each process of a job prepares the same run, and must leave the others' folders alone."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    communication = sys.modules.get("mindspore.communication")
    if communication is not None and communication.GlobalComm.INITED:
        return int(communication.get_rank())
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return -1  # msrun's scheduler runs the script too, and owns no folder
    return int(node) if (node := os.environ.get("MS_NODE_ID", "")).isdecimal() else None


def save(name: str, value: Any) -> None:
    """Keep a tensor, or a list or dict of them, whole and under `name`. Does nothing in unrecorded steps."""
    if attach.recording is not None:
        attach.recording.save(str(name), value)


def compare(
    bench: Location,
    target: Location | None = None,
    *,
    tolerance: float = 5e-7,
    mapping: Location | Mapping | None = None,
) -> Comparison:
    """Compare two runs, dumps or checkpoints, or with no `target` the ranks of one run. `mapping` is a mapping file.

    The result has `verdict`, `origin`, `findings` and `to_json()`.
    """
    from trainprobe.accuracy.mapping import read_mapping
    from trainprobe.accuracy.subjects import compare_paths

    names = read_mapping(mapping) if isinstance(mapping, str | os.PathLike) else mapping
    return with_configuration(compare_paths(bench, target, tolerance=tolerance, mapping=names))


def with_configuration(comparison: Comparison) -> Comparison:
    from trainprobe.configcheck.beside_runs import configuration_findings
    from trainprobe.findings import worst_first

    if len(comparison.runs) == 2:
        comparison.findings = worst_first([*comparison.findings, *configuration_findings(*comparison.runs)])
    return comparison
