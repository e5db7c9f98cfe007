"""Everything about a training that can be settled, and refused, before a framework is imported."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
from trainprobe.train.config.optimizer import RULES, rule_matches
from trainprobe.train.config.schema import Config, Parallelism
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.batches import Batches
from trainprobe.train.data.mindspore_order import SHUFFLED_WHOLE
from trainprobe.train.layout import Layout, derive_layout
from trainprobe.train.samples import open_batches
from trainprobe.train.weights import HEAD, weight_shapes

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
    remarks_on_settings: Sequence[str]

    @property
    def save_max(self) -> int:
        """A resumed job that does not set it keeps as many as before."""
        options, earlier = self.config.checkpoint, self.start.resumed
        if self.start.is_own and earlier and earlier.index.retention and "save_max" not in options.model_fields_set:
            return earlier.index.retention.save_max
        return options.save_max

    def check_agreement(self, gather: Callable[[Any], list[Any]]) -> None:
        """Each node has read its own disk."""
        steps, checksums = zip(*gather((self.start.step, self.experiment.data["checksums"])), strict=True)
        if len(set(steps)) > 1:
            raise TrainprobeError(
                f"the ranks would resume from steps {sorted(set(steps))}; "
                f"put {self.config.save_path} on a disk that all share"
            )
        if other := next((rank for rank, own in enumerate(checksums) if own != checksums[0]), None):
            raise TrainprobeError(
                f"ranks 0 and {other} find different data, or a folder's files in another order; "
                "give all nodes the same files, and name them one by one"
            )

    def remarks(self) -> list[str]:
        remarks = [*self.remarks_on_settings, *self.start.remarks, *self._remarks_on_resuming()]
        size, batch = self.batches["training"].size, self.layout.global_batch
        position, steps = self.start.position, self.config.training.steps - self.start.step
        if (needed := position.epoch * size + position.sample + steps * batch) >= size + batch:
            remarks.append(
                f"training takes {needed:,} samples, and the data set has only {size:,}, so samples will repeat"
            )
        if any(self.config.source.split[1:]) and len(self.batches) == 1:
            remarks.append("`split` reserves documents for evaluation, but `sizes` asks for no samples of them")
        loader = self.config.train_dataset.dataloader
        if loader.reads_records and loader.shuffle and size > SHUFFLED_WHOLE:
            remarks.append(f"MindSpore shuffles more than {SHUFFLED_WHOLE:,} rows in parts, so its order differs")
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
    with settings.noting_errors():
        describe_loaded_model(settings)
    config = settings.validate(_unmatched_rules)
    # As in MindSpore Transformers, this turns the whole section off: the same file then gives the reference run.
    return config.model_copy(update={"parallelism": Parallelism()}) if config.use_parallel is False else config


def _unmatched_rules(config: Config) -> Iterator[SettingError]:
    for key in filter(config.optimizer.model_fields_set.__contains__, RULES):
        names = [*weight_shapes(config.model), HEAD]
        for rule in getattr(config.optimizer, key):
            if not any(rule_matches(rule, name) for name in names):
                remedy = "use part of a name such as `model.layers.0.mlp.up_proj.weight`"
                yield SettingError(f"optimizer.{key}", f"has {rule!r}, which matches no weight; {remedy}")


def wants_mindspore(settings: Settings) -> bool:
    """A file of MindSpore Transformers does, unless it or its launcher chooses PyTorch, or MindSpore is absent."""
    is_open = "framework" not in settings.values and ("WORLD_SIZE" not in os.environ or "MS_ROLE" in os.environ)
    return is_open and settings.is_of_mindformers and importlib.util.find_spec("mindspore") is not None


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


def make_plan(config: Config, beside: str, rank: int, world: int, remarks: Sequence[str] = ()) -> Plan:
    layout, start, settings = layout_for(config, world), choose_start(config), settings_of(config)
    if start.resumed and config.training.global_batch_size is None:
        config = _with_batch_of(start.resumed.index, config, layout)
        layout = layout_for(config, world)
    source = config.source
    batches, data = open_batches(config, layout, start, beside, rank)
    model = config.model.to_hugging_face(source.seq_length)
    if model["eos_token_id"] is None and source.eod >= 0:
        model["eos_token_id"] = source.eod
    experiment = Experiment(model, data, settings)
    if start.is_own and start.resumed and (changes := experiment.changes_since(start.resumed.index)):
        raise refusal(start.resumed, changes, config)
    return Plan(config, layout, rank, start, batches, experiment, remarks)


def _with_batch_of(index: Index, config: Config, layout: Layout) -> Config:
    """The default batch follows the number of workers. A resumed job keeps its batch, if the workers can share it."""
    batch, local = index.data.get("global_batch_size"), config.training.local_batch_size
    if not isinstance(batch, int) or batch % layout.dp or index.settings.get(LOCAL_BATCH, local) != local:
        return config
    sizes = {"global_batch_size": batch, "local_batch_size": math.gcd(local, batch // layout.dp)}
    return config.model_copy(update={"training": config.training.model_copy(update=sizes)})
