"""Where a training starts: from its own last checkpoint, from `load_path`, or from random weights.

It resumes only the same experiment: one with the same settings that affect the result. Steps and layout may change.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.report.terminal import short_path
from trainprobe.store.checkpoint import INDEX, Checkpoint, Index, Region, Values, checkpoints_in, newest_checkpoint
from trainprobe.train.checkpoints import huggingface
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.schema import Config
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.batches import Position
from trainprobe.train.extras import local_folder
from trainprobe.train.weights import HEAD, RandomWeights, Shapes, Weights, is_trained, weight_shapes

_LOAD_PATH = "checkpoint.load_path"

_ONLY_EXPORTED = {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "max_position_embeddings"}
_TOTAL = "lr_scheduler.total_steps"
_STEPS = "training.steps"
LOCAL_BATCH = "training.local_batch_size"
_FREE = (_STEPS, LOCAL_BATCH)  # they are recorded, and may change
_SHOWN = 8
_COPIED_TABLE = re.compile(r"model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight")


@dataclass(frozen=True)
class Start:
    weights: Weights
    load_path: str = ""
    resumed: Checkpoint | None = None  # with the optimizer's state, the step and the position in the data
    remarks: list[str] = field(default_factory=list)
    is_own: bool = False  # the checkpoint is in this job's save_path

    @property
    def step(self) -> int:
        return self.resumed.index.step if self.resumed else 0

    @property
    def position(self) -> Position:
        return Position(self.resumed.index.epoch, self.resumed.index.sample) if self.resumed else Position()

    def is_origin(self, checkpoint: str) -> bool:
        return os.path.realpath(checkpoint) == self.load_path


def describe_loaded_model(settings: Settings) -> None:
    """The model that is loaded supplies the keys of `model` that are not set."""
    if location := str(settings.values.get(_LOAD_PATH, "")):
        folder = local_folder(location, [huggingface.CONFIG])
        if checkpoint := newest_checkpoint(folder):
            settings.inherit_model(Checkpoint(checkpoint).index.model, os.path.join(checkpoint, INDEX))
        elif os.path.isfile(path := os.path.join(folder, huggingface.CONFIG)):
            settings.inherit_model(huggingface.read_config(folder), path)
        elif "model.hidden_size" not in settings.values:
            raise _nothing_at(location)


def _nothing_at(location: str) -> SettingError:
    remedy = "name a checkpoint, a Hugging Face model's folder, or hf://OWNER/NAME"
    return SettingError(_LOAD_PATH, f"is {location}, which holds no model; {remedy}")


def choose_start(config: Config) -> Start:
    options, shapes = config.checkpoint, weight_shapes(config.model)
    location = options.load_path
    if location and "://" not in location:
        location = os.path.realpath(os.path.expanduser(location))
    own = checkpoints_in(config.save_path, options.prefix)[-1:] if options.enable_save else []
    names_own = location in map(os.path.realpath, [config.save_path, config.folder("", ""), *own])
    if own:
        return _resume_own(Checkpoint(own[0]), location, names_own and not options.no_load_optim, config)
    if not location or (names_own and not newest_checkpoint(location)):
        return Start(RandomWeights(config.model, config.training.seed))
    folder = local_folder(location, [huggingface.CONFIG, "model*.safetensors"])
    if path := newest_checkpoint(folder):
        checkpoint = Checkpoint(path)
        remarks = _check_fit(
            checkpoint.shapes(), shapes, path, "correct the model section", is_exact=not options.no_load_optim
        )
        if not options.no_load_optim and not checkpoint.index.has_optimizer:
            raise SettingError(
                _LOAD_PATH, "has no optimizer state to resume from; set `no_load_optim` to load only the weights"
            )
        if not options.no_load_optim:
            _check_optimizer_state(checkpoint, config)
        return Start(checkpoint, location, None if options.no_load_optim else checkpoint, remarks)
    if not os.path.isfile(os.path.join(folder, huggingface.CONFIG)):
        raise _nothing_at(options.load_path)
    pretrained = huggingface.PretrainedWeights(folder)
    # transformers saves DeepSeek without its prediction layers. DeepSeek's own files give each a copy of the tables.
    stored = {name: shape for name, shape in pretrained.shapes().items() if not _COPIED_TABLE.fullmatch(name)}
    predicting = [f"model.layers.{layer}." for layer in config.model.prediction_layers]
    fresh = tuple(layer for layer in predicting if f"{layer}eh_proj.weight" not in stored)
    wanted = huggingface.file_shapes({name: shape for name, shape in shapes.items() if not name.startswith(fresh)})
    remarks = _check_fit(stored, wanted, options.load_path, "correct the model section", is_exact=False)
    if fresh:
        remarks.append(
            f"{options.load_path} has no weights for the prediction layer `{fresh[0][:-1]}`, so it starts from random "
            "ones; set `model.num_nextn_predict_layers` to 0 to train without it"
        )
    return Start(
        _Completed(pretrained, RandomWeights(config.model, config.training.seed), fresh), location, None, remarks
    )


@dataclass(frozen=True)
class _Completed:
    loaded: Weights
    random: Weights
    absent: tuple[str, ...]  # how the names start that `loaded` lacks

    def read(self, name: str, region: Region) -> Values:
        return (self.random if name.startswith(self.absent) else self.loaded).read(name, region)


def _check_optimizer_state(checkpoint: Checkpoint, config: Config) -> None:
    for name, shape in checkpoint.shapes().items():
        if (
            is_trained(name)
            and f"{name}:{config.optimizer.state_of(name, len(shape))[0]}" not in checkpoint.index.tensors
        ):
            problem = f"has another optimizer's state for `{name}`"
            raise SettingError(_LOAD_PATH, f"{problem}; set `no_load_optim` to load only the weights")


def _resume_own(checkpoint: Checkpoint, location: str, is_asked_for: bool, config: Config) -> Start:
    """A restarted job goes on by itself. Another job's checkpoints are neither continued nor replaced."""
    remedy = "choose another `output_dir` or `save_path`, or move its checkpoints away"
    if not is_asked_for and location not in ("", checkpoint.index.load_path):
        raise TrainprobeError(f"{checkpoint.folder} is from a training with another `load_path`; {remedy}")
    if not checkpoint.index.has_optimizer:
        raise TrainprobeError(f"{checkpoint.folder} has no optimizer state to resume from; {remedy}")
    _check_fit(checkpoint.shapes(), weight_shapes(config.model), checkpoint.folder, remedy, is_exact=True)
    before = checkpoint.index.model
    for name, value in config.model.to_hugging_face(before.get("max_position_embeddings", 0)).items():
        if name not in {"eos_token_id", *config.model.model_fields_set} and before.get(name, value) != value:
            problem = f"is not set, and is {before[name]} in {checkpoint.folder}"
            raise SettingError(f"model.{name}", f"{problem}; set it, or name that checkpoint in `load_path`")
    return Start(checkpoint, location or checkpoint.index.load_path, checkpoint, is_own=True)


def _check_fit(stored: Shapes, wanted: Shapes, where: str, remedy: str, *, is_exact: bool) -> list[str]:
    """Spare tensors are a remark where only weights are loaded: cutting off layers is a common way to debug."""
    spare = [name for name in stored if name not in wanted and (is_exact or name != HEAD) and "inv_freq" not in name]
    for name in [*wanted, *(spare if is_exact else ())]:
        if stored.get(name) != wanted.get(name):
            sizes = [list(shapes[name]) if name in shapes else "absent" for shapes in (stored, wanted)]
            raise TrainprobeError(
                f"{where} holds another model: `{name}` is {sizes[0]} there, and {sizes[1]} here; {remedy}"
            )
    return [f"{len(spare)} tensors of {where} are not in this model, such as `{spare[0]}`"] if spare else []


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The three parts of a checkpoint's index that describe it."""

    model: dict[str, Any]
    data: dict[str, Any]
    settings: dict[str, Any]

    def changes_since(self, index: Index) -> list[str]:
        """A checkpoint of format version 1 has no `settings`, so only its model and data are compared."""
        before, now = Experiment(index.model, index.data, index.settings)._by_name(), self._by_name()
        if all(_TOTAL in values and values[_TOTAL] == values[_STEPS] for values in (before, now)):
            del now[_TOTAL]  # the schedule spans the training, however long that is
        changed = [name for name in now if name not in _FREE and name in before and before[name] != now[name]]
        described = [
            "the content of data_path" if name.startswith("data_path") else f"{name} {before[name]} -> {now[name]}"
            for name in changed
        ]
        return list(dict.fromkeys(described))

    def _by_name(self) -> dict[str, Any]:
        names = {
            "checksums": "data_path's tokens",
            "weights": "the weights in data_path",
            "seed": "the data's seed",
            "global_batch_size": "training.global_batch_size",
        }
        data = {names.get(name, name): value for name, value in self.data.items() if name != "grown"}
        for number, file in enumerate(data.pop("files", ())):
            data |= {f"data_path {number} {place}": value for place, value in enumerate(file)}
        data["data_path's length"] = len(self.data.get("files", ()))
        for name in (names["weights"], "split"):
            data[name] = data.get(name) and [round(share / sum(data[name]), 12) for share in data[name]]
        model = {f"model.{name}": value for name, value in self.model.items() if name not in _ONLY_EXPORTED}
        values: dict[str, Any] = json.loads(json.dumps(self.settings | model | data))
        return values


def settings_of(config: Config) -> dict[str, Any]:
    """Those that neither the model's config.json nor the order of samples shows."""
    source, training, schedule = config.source, config.training, config.lr_scheduler
    sections = {
        "training": training.model_dump(include={"steps", "local_batch_size", "seed", "max_norm"}),
        "lr_scheduler": schedule.model_dump() | {"total_steps": schedule.total(training.steps)},
        "optimizer": config.optimizer.described(),
        "model": {"compute_dtype": config.model.compute_dtype},
        "train_dataset": {"drop_remainder": config.train_dataset.drop_remainder},
    }
    return (
        {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
        | source.model_dump(include={"eod", "pad", "eod_mask_loss", "reset_position_ids"})
        | {"attention inside documents": source.separates_documents}
    )


def listed(changes: list[str]) -> str:
    return ", ".join(changes[:_SHOWN]) + (f" and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else "")


def refusal(checkpoint: Checkpoint, changes: list[str], config: Config) -> TrainprobeError:
    folder = short_path(checkpoint.folder)
    elsewhere = "--checkpoint.save_path NEW" if config.checkpoint.save_path else "--output_dir NEW"
    branch = f"--checkpoint.load_path {shlex.quote(folder)}"
    branch += " --checkpoint.no_load_optim false" * config.checkpoint.no_load_optim
    return TrainprobeError(
        f"{folder} is from a training with other settings ({listed(changes)}); restore them to resume, or start again "
        f"with `{elsewhere}`, or continue with the new settings by adding `{branch} {elsewhere}`"
    )
