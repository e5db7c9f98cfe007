"""Everything about a training that can be settled, and refused, before a framework is imported."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.errors import TrainprobeError
from trainprobe.numerics.degrees import MAX_WORKERS
from trainprobe.store.checkpoint import Index
from trainprobe.train.checkpoints.start import (
    LOCAL_BATCH,
    Experiment,
    Start,
    choose_start,
    describe_loaded_model,
    listed,
    refusal,
    settings_of,
)
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.schema import Config, Parallelism, rule_matches
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.batches import Batches
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.datasets import build_dataset, open_files
from trainprobe.train.layout import Layout, derive_layout
from trainprobe.train.weights import weight_shapes

PARTS = ("training", "validation", "test")
# Each framework's launcher, and its variables for the rank and the world size.
_ENGINES = {"pytorch": ("torchrun", "RANK", "WORLD_SIZE"), "mindspore": ("msrun", "MS_NODE_ID", "MS_WORKER_NUM")}


@dataclass(frozen=True)
class Plan:
    config: Config
    layout: Layout
    rank: int
    start: Start
    batches: dict[str, Batches]  # by part of the split
    experiment: Experiment

    @property
    def save_max(self) -> int:
        """A resumed job that does not set it keeps as many as before."""
        options, earlier = self.config.checkpoint, self.start.resumed
        if self.start.is_own and earlier and earlier.index.retention and "save_max" not in options.model_fields_set:
            return earlier.index.retention.save_max
        return options.save_max

    def remarks(self) -> list[str]:
        remarks = [*self.start.remarks, *self._remarks_on_resuming()]
        size, batch = self.batches["training"].size, self.layout.global_batch
        position, steps = self.start.position, self.config.training.steps - self.start.step
        if (needed := position.epoch * size + position.sample + steps * batch) >= size + batch:
            remarks.append(
                f"training takes {needed:,} samples, and the data set has only {size:,}, so samples will repeat"
            )
        if any(self.config.source.split[1:]) and len(self.batches) == 1:
            remarks.append("`split` reserves documents for evaluation, but `sizes` asks for no samples of them")
        return remarks

    def _remarks_on_resuming(self) -> Iterator[str]:
        if self.start.resumed is None:
            return
        index, schedule, steps = self.start.resumed.index, self.config.lr_scheduler, self.config.training.steps
        if changes := self.experiment.changes_since(index):
            yield f"the training continues with other settings: {listed(changes)}"
        elif not index.settings:
            yield "the checkpoint has format version 1, so only its model and data were checked against the settings"
        else:
            before, now = (schedule.rate(index.step, total) for total in (index.settings["training.steps"], steps))
            if before != now:
                yield f"the schedule now spans {steps} steps, so the learning rate is {now:.3e} and not {before:.3e}"


def read_config(settings: Settings) -> Config:
    with settings.placing_errors():
        describe_loaded_model(settings)
        config = settings.validate()
        for key in ("weight_decay_include", "weight_decay_exclude"):
            for rule in getattr(config.optimizer, key):
                if not any(rule_matches(rule, name) for name in weight_shapes(config.model)):
                    remedy = "use part of a name such as `model.layers.0.mlp.up_proj.weight`"
                    raise SettingError(f"optimizer.{key}", f"has {rule!r}, which matches no weight; {remedy}")
    # As in MindSpore Transformers, this turns the whole section off: the same file then gives the reference run.
    return config.model_copy(update={"parallelism": Parallelism()}) if config.use_parallel is False else config


def place_in_job(framework: str) -> tuple[int, int]:
    """The rank and the world size that the launcher gave this process."""
    engine, rank_name, world_name = _ENGINES[framework]
    remedy = f"start it with `trainprobe launch --engine {engine}`"
    for other, (other_engine, _, size) in _ENGINES.items():
        if world_name not in os.environ and os.environ.get(size, "1") != "1":
            raise TrainprobeError(
                f"{other_engine} started this job, and its framework is {framework}; "
                f"{remedy}, or set `framework` to {other}"
            )
    rank, world = os.environ.get(rank_name, "0"), os.environ.get(world_name, "1")
    if framework == "mindspore" and world != "1" and rank_name not in os.environ and not is_scheduler():
        raise TrainprobeError(f"msrun gave this worker no rank; give each node its `--node_rank`, or {remedy}")
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world) <= MAX_WORKERS):
        raise TrainprobeError(
            f"{rank_name}={rank} and {world_name}={world} are not a valid rank and world size; "
            "start the job with `trainprobe launch`"
        )
    return int(rank), int(world)


def is_scheduler() -> bool:
    """msrun runs the job's command once more, to bring the workers together."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def layout_for(config: Config, world: int) -> Layout:
    if config.use_parallel is False and world > 1:
        raise SettingError("use_parallel", f"is false, and there are {world} workers; start one, or set it to true")
    return derive_layout(config, world)


def make_plan(config: Config, beside: str, rank: int, world: int) -> Plan:
    layout, start, settings = layout_for(config, world), choose_start(config), settings_of(config)
    if start.resumed and config.training.global_batch_size is None:
        config = _with_batch_of(start.resumed.index, config, layout)
        layout = layout_for(config, world)
    source, loader = config.source, config.train_dataset.dataloader
    cache = Cache(config.folder(source.path_to_cache, "data_cache"))
    files = open_files(source, beside, config.model.vocab_size, cache, rank / world)
    seed = config.training.seed if source.seed is None else source.seed
    sizes = _training_sizes(config, start, layout.global_batch)
    *earlier, dataset = (
        build_dataset(files, source, 0, sizes[0], seed, cache, size)
        for size in (sizes if loader.shuffle else sizes[-1:])
    )
    drops = config.train_dataset.drop_remainder
    if drops and len(dataset) < layout.global_batch:
        problem = f"gives {len(dataset)} samples, fewer than one batch of {layout.global_batch}"
        raise SettingError("train_dataset.dataloader.sizes", f"{problem}; increase it, or turn `drop_remainder` off")
    order = (seed, tuple(map(len, earlier))) if loader.shuffle else (None, ())
    batches = {"training": Batches(dataset, source, layout, rank, len(dataset), drops, *order)}
    for part, size in enumerate((loader.sizes or [])[1:], 1):
        if size:
            held_out = build_dataset(files, source, part, size, seed, cache)
            batches[PARTS[part]] = Batches(held_out, source, layout, rank, min(size, len(held_out)))
    data = {
        "files": [
            [len(file.lengths), file.token_count, zlib.crc32(file.document(0)[:4096].tobytes())] for file in files
        ],
        "checksums": [file.checksum for file in files],
        "weights": source.weights,
        "split": list(source.split),
        "sizes": sizes[0],
        "grown": sizes[1:],
        "global_batch_size": layout.global_batch,
        "seq_length": source.seq_length,
        "seed": seed,
        "shuffle": loader.shuffle,
    }
    model = config.model.to_hugging_face(source.seq_length)
    if model["eos_token_id"] is None and source.eod >= 0:
        model["eos_token_id"] = source.eod
    experiment = Experiment(model, data, settings)
    if start.is_own and start.resumed and (changes := experiment.changes_since(start.resumed.index)):
        raise refusal(start.resumed, changes, config)
    return Plan(config, layout, rank, start, batches, experiment)


def _with_batch_of(index: Index, config: Config, layout: Layout) -> Config:
    """The default batch follows the number of workers. A resumed job keeps its batch, if the workers can share it."""
    batch, local = index.data.get("global_batch_size"), config.training.local_batch_size
    if not isinstance(batch, int) or batch % layout.dp or index.settings.get(LOCAL_BATCH, local) != local:
        return config
    sizes = {"global_batch_size": batch, "local_batch_size": math.gcd(local, batch // layout.dp)}
    return config.model_copy(update={"training": config.training.model_copy(update=sizes)})


def _training_sizes(config: Config, start: Start, batch: int) -> list[int]:
    """The first size, on which the order depends, and then each that an extension has raised it to."""
    asked = (config.train_dataset.dataloader.sizes or [0])[0]
    data = start.resumed.index.data if start.resumed else {}
    if not isinstance(data.get("sizes"), int) or 0 < asked < data["sizes"]:
        return [asked or config.training.steps * batch]
    sizes = [data["sizes"], *data.get("grown", ())]
    needed = 0 if start.position.epoch else start.position.sample + (config.training.steps - start.step) * batch
    return [*sizes, asked or needed] if (asked or needed) > sizes[-1] else sizes
