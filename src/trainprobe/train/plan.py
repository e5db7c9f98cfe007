"""Everything about a training that can be settled, and refused, before a framework is imported."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass
from typing import Any

from trainprobe.degrees import MAX_WORKERS
from trainprobe.errors import TrainprobeError
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.schema import Config, Parallelism, rule_matches
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.batches import Batches
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.sources import build_dataset, open_files
from trainprobe.train.layout import Layout, derive_layout
from trainprobe.train.start import Start, choose_start, describe_loaded_model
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
    data: dict[str, Any]  # what the order of samples depends on

    @property
    def model(self) -> dict[str, Any]:
        described, eod = self.config.model.to_hugging_face(self.config.source.seq_length), self.config.source.eod
        return described | ({"eos_token_id": eod} if described["eos_token_id"] is None and eod >= 0 else {})

    def remarks(self) -> list[str]:
        remarks = list(self.start.remarks)
        if self.start.resumed:
            index = self.start.resumed.index
            for what, before, now in (("data", index.data, self.data), ("model", index.model, self.model)):
                if changed := [name for name in now if name in before and before[name] != now[name]]:
                    remarks.append(f"the {what} is not as it was at the checkpoint: {', '.join(changed)} changed")
        size, batch = self.batches["training"].size, self.layout.global_batch
        if (needed := self.config.training.steps * batch) >= size + batch:
            remarks.append(
                f"training takes {needed:,} samples, and the data set has {size:,}; they repeat, unless sizes grows"
            )
        if any(self.config.source.split[1:]) and len(self.batches) == 1:
            remarks.append("split holds documents back, and sizes asks for no samples of them, so none is evaluated")
        return remarks


def read_config(settings: Settings) -> Config:
    with settings.placing_errors():
        describe_loaded_model(settings)
        config = settings.validate()
        for key in ("weight_decay_include", "weight_decay_exclude"):
            for rule in getattr(config.optimizer, key):
                if not any(rule_matches(rule, name) for name in weight_shapes(config.model)):
                    remedy = "use part of a name such as model.layers.0.mlp.up_proj.weight"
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
                f"{other_engine} started this job, and its framework is {framework}; {remedy}, or set framework {other}"
            )
    rank, world = os.environ.get(rank_name, "0"), os.environ.get(world_name, "1")
    if framework == "mindspore" and world != "1" and rank_name not in os.environ and not is_scheduler():
        raise TrainprobeError(f"msrun gave this worker no rank; give each node its --node_rank, or {remedy}")
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world) <= MAX_WORKERS):
        raise TrainprobeError(
            f"{rank_name}={rank} and {world_name}={world} do not fit; start the job with `trainprobe launch`"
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
    layout, start = layout_for(config, world), choose_start(config)
    source, loader = config.source, config.train_dataset.dataloader
    cache = Cache(config.folder(source.path_to_cache, "data_cache"))
    files = open_files(source, beside, config.model.vocab_size, cache, rank / world)
    seed = config.training.seed if source.seed is None else source.seed
    # The order depends on the size, so a resumed job keeps its own, whatever its steps and batch are now.
    earlier = start.resumed.index.data.get("sizes") if start.resumed else None
    sizes = loader.sizes or [earlier if isinstance(earlier, int) else config.training.steps * layout.global_batch]
    dataset = build_dataset(files, source, 0, sizes[0], seed, cache)
    drops = config.train_dataset.drop_remainder
    if drops and len(dataset) < layout.global_batch:
        problem = f"gives {len(dataset)} samples, fewer than one batch of {layout.global_batch}"
        raise SettingError("train_dataset.dataloader.sizes", f"{problem}; raise it, or turn drop_remainder off")
    batches = {
        "training": Batches(dataset, source, layout, rank, len(dataset), drops, seed if loader.shuffle else None)
    }
    for part, size in enumerate(sizes[1:], 1):
        if size:
            held_out = build_dataset(files, source, part, size, seed, cache)
            batches[PARTS[part]] = Batches(held_out, source, layout, rank, min(size, len(held_out)))
    data = {
        "files": [
            [len(file.lengths), file.token_count, zlib.crc32(file.document(0)[:4096].tobytes())] for file in files
        ],
        "weights": source.weights,
        "split": list(source.split),
        "sizes": sizes[0],
        "global_batch_size": layout.global_batch,
        "seq_length": source.seq_length,
        "seed": seed,
        "shuffle": loader.shuffle,
    }
    return Plan(config, layout, rank, start, batches, data)
