"""Collecting inside a `with` block: `record`, `monitor`, `profile` and `memory`, and the functions beside each."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainprobe.collect import attach
from trainprobe.collect.ending import JobEnded
from trainprobe.collect.preparing import PreparedRun
from trainprobe.collect.settings import (
    FollowOptions,
    LeadOptions,
    MemoryOptions,
    MonitorOptions,
    ProfileOptions,
    Settings,
)
from trainprobe.common.spans import parse_optional_spans, parse_spans
from trainprobe.errors import TrainprobeError, notify
from trainprobe.store.folder import open_folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json, read_manifest
from trainprobe.store.run.roles import one_role

if TYPE_CHECKING:
    from trainprobe.analysis.memory.analysis import MemoryReport
    from trainprobe.collect.monitor.batches import Pass

Location = str | os.PathLike[str]
Selection = str | int | Iterable[int]


@contextlib.contextmanager
def collecting(name: str, settings: Settings, *, overwrite: bool) -> Iterator[bool]:
    """Yields whether the run is being written. `name` is the public function's."""
    if not any(framework in sys.modules or importlib.util.find_spec(framework) for framework in attach.FRAMEWORKS):
        raise TrainprobeError("recording needs PyTorch or MindSpore; install one in this environment")
    if attach.recording is not None:
        notify(f"this process is being recorded already; the inner trainprobe.{name}() does nothing")
        yield False
        return
    with contextlib.closing(PreparedRun(settings, None, overwrite=overwrite)) as prepared:
        if not prepared.is_written:
            yield False
            return
        attach.start(settings)
        try:
            yield True
        except JobEnded as ended:
            if ended.error is not None:
                attach.stop(ended.error)
                raise ended.error from ended.__cause__
        except BaseException as error:
            attach.stop(error)
            raise
        attach.stop(None)


@contextlib.contextmanager
def record(
    run: Location,
    *,
    steps: Selection | None = None,
    ranks: Selection | None = None,
    level: str | None = None,
    tensors: bool | str | Iterable[str] = False,
    seed: int | None = None,
    dropout: bool = True,
    shards: str | Iterable[str] = (),
    budget: int | None = None,
    lead: bool | str | Iterable[str] = False,
    follow: Location | None = None,
    mapping: Location | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Record the training inside the `with` block, as `trainprobe record` would.

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps to record, counted from the start of the block. The default is "0-2", or a leader's steps.
        ranks: The ranks to record. The default is all, or only rank 0 in a job of over 64 ranks.
        level: "api" for every operator, or "module". The default is "api", or "module" in a job of over 64 ranks.
        tensors: Also save full tensors: True for all modules, or globs of module paths.
        seed: Seeds every generator and turns on deterministic kernels, which stay on after the block.
        dropout: False turns dropout off, because devices draw different masks.
        shards: How weights are sharded, in the form that `--shard` takes, as in "*.fc1=0/2".
        budget: The most calls to record in each step from passes without gradients.
        lead: Keep what a follower needs: True for the usual modules, or globs of module paths.
        follow: The run of a leader whose values the job takes. The block is left after the followed steps.
        mapping: For a follower, a mapping file that says which of the leader's weights its own are.
        overwrite: Replace `run` if it exists.
    """
    settings = Settings(
        os.fspath(run),
        parse_spans("0-2" if steps is None else steps, "steps"),
        parse_optional_spans(ranks, "ranks"),
        level,
        ["*"] if tensors is True else _listed(tensors or ()),
        seed,
        dropout,
        _listed(shards),
        budget=budget,
        lead=LeadOptions([] if lead is True else _listed(lead)) if lead else None,
    )
    set_leader(settings, follow, mapping, has_steps=steps is not None)
    with collecting("record", settings, overwrite=overwrite):
        yield


def _listed(words: str | Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def set_leader(settings: Settings, leader: Location | None, mapping: Location | None, *, has_steps: bool) -> None:
    if leader is None:
        if mapping is not None:
            raise TrainprobeError("a mapping pairs a follower's names with its leader's; add --follow, or remove it")
        return
    from trainprobe.analysis.compare.align.mapping import Mapping, read_mapping
    from trainprobe.collect.follow.settings import follow

    names = Mapping() if mapping is None else read_mapping(mapping)
    follow(
        settings, FollowOptions(os.fspath(leader), names.modules, names.weights), settings.steps if has_steps else None
    )


def save(name: str, value: Any) -> None:
    """Save `value`, a tensor or a list or dict of them, in full under `name`. Does nothing in unrecorded steps."""
    if attach.recording is not None:
        attach.recording.save(str(name), value)


def monitor_settings(
    run: Location,
    ranks: Selection = "all",
    interval: int = 10,
    recordings: int = 3,
    *,
    save_batch: bool = False,
    light: bool = False,
) -> Settings:
    options = MonitorOptions("trainprobe.analysis.monitor.live:Observer", interval, recordings, save_batch, light)
    return Settings(os.fspath(run), [], parse_spans(ranks, "ranks"), monitor=options)


@contextlib.contextmanager
def monitor(
    run: Location,
    *,
    interval: int = 10,
    ranks: Selection = "all",
    recordings: int = 3,
    save_batch: bool = False,
    light: bool = False,
    overwrite: bool = False,
) -> Iterator[None]:
    """Monitor the training inside the `with` block, as `trainprobe monitor -o` would.

    Args:
        run: A new folder or URL to write the run to.
        interval: The number of steps between two measurements of the layers.
        ranks: The ranks to monitor.
        recordings: After each of the first so many alarms, the next step is recorded in full.
        save_batch: Save the batch and the random generators' states of a step that raises an alarm.
        light: Collect only the loss and the step times, which is enough for `trainprobe watch`.
        overwrite: Replace `run` if it exists.
    """
    settings = monitor_settings(run, ranks, interval, recordings, save_batch=save_batch, light=light)
    with collecting("monitor", settings, overwrite=overwrite):
        yield


def load_batch(run: Location, step: int, *, rank: int = 0) -> Iterator[Pass]:
    """The forward passes of a step that `--save-batch` kept, each as `args`, `kwargs` and `targets`.

    Before each pass is yielded, the random generators are set to the states that they had before it.

    Args:
        run: The monitored run.
        step: The step that raised an alarm.
        rank: The rank whose batch to load.
    """
    from trainprobe.collect.monitor.batches import replay_passes

    folder = open_folder(one_role(run))
    read_manifest(folder)
    worker = folder.child(f"rank{rank}")
    if not worker.exists():
        raise TrainprobeError(f"{folder.path} has no rank {rank}; name one that was monitored")
    framework = "mindspore" if read_json(worker, schema.WORKER).get("framework") == "mindspore" else "pytorch"
    try:
        copier = importlib.import_module(f"trainprobe.collect.backends.{framework}.monitor.batches").Copier()
    except ImportError as error:
        raise TrainprobeError(f"the batch was saved by {framework}; install that framework to load it") from error
    return replay_passes(worker, step, copier)


@contextlib.contextmanager
def profile(
    run: Location,
    *,
    steps: Selection = "5-9",
    ranks: Selection | None = None,
    shapes: bool = True,
    stacks: bool = False,
    memory: bool = False,
    level: int | None = None,
    aic_metrics: str | None = None,
    options: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Profile the training inside the `with` block, as `trainprobe profile` would.

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps to profile, counted from the start of the block.
        ranks: The ranks to profile. The default is all, or only rank 0 in a job of over 64 ranks.
        shapes: Record the operators' input shapes.
        stacks: Also trace every Python call, which slows the host down.
        memory: Also trace memory allocations.
        level: The level of Ascend's profiler: 0, 1 or 2. The default is 1.
        aic_metrics: Ascend's AI Core metrics. The default is "PipeUtilization".
        options: Further arguments, which are passed to the vendor's profiler unchanged.
        overwrite: Replace `run` if it exists.
    """
    settings = Settings(
        os.fspath(run),
        parse_spans(steps, "steps"),
        parse_optional_spans(ranks, "ranks"),
        profile=ProfileOptions(shapes, stacks, memory, level, aic_metrics, dict(options or {})),
    )
    with collecting("profile", settings, overwrite=overwrite):
        yield


def memory_settings(run: Location, steps: Selection, ranks: Selection | None, *, host: bool) -> Settings:
    chosen = parse_optional_spans(ranks, "ranks")
    return Settings(os.fspath(run), [], chosen, memory=MemoryOptions(parse_spans(steps, "steps"), host))


@contextlib.contextmanager
def memory(
    run: Location,
    *,
    steps: Selection = "0-9",
    ranks: Selection | None = None,
    host: bool = False,
    overwrite: bool = False,
) -> Iterator[None]:
    """Track the memory of the training inside the `with` block, as `trainprobe memory -o` would.

    Args:
        run: A new folder or URL to write the run to.
        steps: The steps whose every allocation is kept. The step with the highest peak and the last step always are.
        ranks: The ranks to track. The default is all, or only rank 0 in a job of over 64 ranks.
        host: Track CPU tensors, and not the accelerator's.
        overwrite: Replace `run` if it exists.
    """
    with collecting("memory", memory_settings(run, steps, ranks, host=host), overwrite=overwrite):
        yield


def explain_memory(
    path: Location,
    *,
    rank: int | None = None,
    step: int | None = None,
    against: Location | None = None,
    against_step: int | None = None,
) -> MemoryReport:
    """Explain a tracked run, a memory snapshot or Ascend's memory tables.

    Args:
        path: The run, the snapshot, or the folder of the tables.
        rank: The rank to explain. The default is the one that ran out of memory, or else has the highest peak.
        step: The step to explain, with the same default.
        against: Another run or file. The result then explains the difference between the two peaks.
        against_step: The step whose peak to compare with, in `against` or else in `path`.

    The result has `findings`, `peak`, `against`, `tables`, `to_json()` and `write_tables(folder)`.
    """
    from trainprobe.analysis.memory.analysis import explain

    return explain(path, rank, step, against, against_step)
