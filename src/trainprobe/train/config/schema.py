"""The whole YAML file. Keys and defaults follow MindSpore Transformers' PyNative trainer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from trainprobe import devices
from trainprobe.common.spans import Spans, covers, parse_spans
from trainprobe.errors import TrainprobeError
from trainprobe.train.config.dataset import KEY, Source, TrainDataset
from trainprobe.train.config.model import Model
from trainprobe.train.config.optimizer import Optimizer
from trainprobe.train.config.schedule import Schedule
from trainprobe.train.config.section import (
    Amount,
    Count,
    Integer,
    Positive,
    Section,
    Seed,
    SettingError,
    Texts,
)

_RECOMPUTABLE = {"self_attn": "self_attn", "self_attention": "self_attn", "attention": "self_attn", "mlp": "mlp"}


class Training(Section):
    steps: Positive = 1000
    local_batch_size: Positive = 1
    global_batch_size: Positive | None = None
    max_norm: Amount = 1
    seed: Seed = 42
    deterministic: bool = False
    eval_interval: Count = 0
    compile: bool = False


class Parallelism(Section):
    data_parallel_replicate: Integer = -1
    data_parallel_shard: Integer = -1
    data_parallel_shard_strategy: Literal["no_shard", "optim", "optim_grads", "optim_grads_params"] = (
        "optim_grads_params"
    )
    reshard_after_forward_policy: Literal["default", "always", "never"] = "default"
    tensor_parallel: Positive = 1
    sequence_parallel: bool = True
    enable_loss_parallel: bool = True
    context_parallel: Positive = 1
    context_parallel_method: Literal["colossal", "ulysses"] = "colossal"
    pipeline_parallel: Positive = 1
    pipeline_parallel_schedule: Literal["1f1b", "interleaved_1f1b", "gpipe"] = "1f1b"
    pipeline_parallel_interleave_num: Positive = 1
    pipeline_parallel_layers_per_stage: list[str] | None = None
    pipeline_parallel_microbatch_size: Positive = 1
    expert_parallel: Positive = 1

    @field_validator("data_parallel_replicate", "data_parallel_shard")
    @classmethod
    def _degree_or_derived(cls, value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError("should be 1 or more, or -1 to use the remaining workers")
        return value

    @field_validator("pipeline_parallel_layers_per_stage", mode="before")
    @classmethod
    def _spans(cls, value: Any) -> Any:
        if isinstance(value, list):
            return [",".join(map(str, stage)) if isinstance(stage, list) else stage for stage in value]
        return None if str(value).lower() == "auto" else value

    def problems(self) -> Iterator[SettingError]:
        if self.reshard_after_forward_policy == "always" and self.data_parallel_shard_strategy != "optim_grads_params":
            yield SettingError(
                "parallelism.reshard_after_forward_policy",
                "is always, which needs the shard strategy optim_grads_params; change one of them",
            )
        if self.pipeline_parallel_interleave_num > 1 and self.pipeline_parallel_schedule == "gpipe":
            yield SettingError(
                "parallelism.pipeline_parallel_schedule", "is gpipe, which cannot interleave stages; use 1f1b"
            )

    @property
    def frees_weights(self) -> bool:
        """Whether a layer's gathered weights go again after its forward pass."""
        is_sharded = self.data_parallel_shard_strategy == "optim_grads_params"
        return is_sharded and self.reshard_after_forward_policy != "never"

    @property
    def reduces_each_micro_batch(self) -> bool:
        return self.data_parallel_shard_strategy in ("optim_grads", "optim_grads_params")


class Recompute(Section):
    mode: Literal["None", "full", "select"] = "None"
    full_recompute_layer: Texts | None = None
    select_module: dict[str, Texts] = Field(default_factory=dict)

    def problems(self) -> Iterator[SettingError]:
        if self.mode == "None":
            if "mode" not in self.model_fields_set and (self.full_recompute_layer or self.select_module):
                yield SettingError("recompute.mode", "is missing; set it to full or select, or to None for off")
            return
        if bool(self.select_module) != (self.mode == "select"):
            yield SettingError("recompute.select_module", "and `mode: select` need each other; set both or neither")
        for key, part, layers in self._choices():
            if part is None:
                yield SettingError(key, "cannot be recomputed; use `self_attn` or `mlp`")
            try:
                _spans(layers, key)
            except SettingError as error:
                yield error

    def _choices(self) -> Iterator[tuple[str, str | None, list[str]]]:
        for name, layers in self.select_module.items():
            part = _RECOMPUTABLE.get(name.removeprefix("layers.*.").removesuffix(".*"))
            yield f"recompute.select_module.{name}", part, layers
        yield "recompute.full_recompute_layer", "", self.full_recompute_layer or ["all"] * (self.mode == "full")

    def parts(self, layers: int) -> dict[int, set[str]]:
        """By layer, the submodules to recompute; "" is the whole layer.

        Layers that the model does not have are passed over, so that a model can be cut short with one override.
        """
        parts: dict[int, set[str]] = {}
        for key, part, words in self._choices() if self.mode != "None" else ():
            spans = _spans(words, key)
            for layer in (layer for layer in range(layers) if covers(spans, layer)):
                parts[layer] = {*parts.get(layer, ()), part} if part else {""}
        return parts


def _spans(words: list[str], key: str) -> Spans:
    try:
        return parse_spans(",".join(words), "") if words else []
    except TrainprobeError:
        raise SettingError(key, "is not a list of layers; write numbers from 0 and rising ranges, as in 0-3") from None


def layers_in(words: list[str], layers: int, key: str) -> list[int]:
    spans = _spans(words, key)
    if any(first >= layers or layers <= last < 1 << 60 for first, last in spans):
        raise SettingError(key, f"names a layer that the model does not have; choose from 0-{layers - 1}")
    return [layer for layer in range(layers) if covers(spans, layer)]


class Checkpoint(Section):
    enable_save: bool = True
    save_path: str = ""
    prefix: str = Field(default="checkpoint", pattern=r"^\w[\w.-]{0,99}$")
    save_interleaved_steps: Positive = 1000
    save_max: Positive = 5
    no_save_optim: bool = False
    load_path: str = ""
    no_load_optim: bool = False


class Tensorboard(Section):
    output_dir: str = ""
    log_interval: Positive = 1
    queue_size: Positive = 1000


class Monitor(Section):
    tensorboard: Tensorboard = Tensorboard()


class Context(Section):
    mode: Integer = 1
    device_target: str = "auto"

    @field_validator("mode")
    @classmethod
    def _is_eager(cls, value: int) -> int:
        if value != 1:
            raise ValueError("should be 1 (eager, or PyNative): graph mode is not supported")
        return value

    @property
    def device_type(self) -> str | None:
        """PyTorch's word for MindSpore's."""
        target = self.device_target.strip().lower()
        return None if target == "auto" else devices.by_target(target).type


class Config(Section):
    framework: Literal["pytorch", "mindspore"] = "pytorch"
    run_mode: Literal["train"] = "train"
    use_parallel: bool | None = None
    output_dir: str = Field(default="output", min_length=1)
    context: Context = Context()
    model: Model
    train_dataset: TrainDataset
    training: Training = Training()
    parallelism: Parallelism = Parallelism()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: Schedule = Schedule()
    recompute: Recompute = Recompute()
    checkpoint: Checkpoint = Checkpoint()
    monitor: Monitor = Monitor()

    def problems(self) -> Iterator[SettingError]:
        loader, vocabulary = self.train_dataset.dataloader, self.model.vocab_size
        if self.training.compile and self.framework != "pytorch":
            yield SettingError("training.compile", "is `torch.compile`; remove it, or set `framework` to pytorch")
        if self.training.eval_interval and not [*(loader.sizes or ()), 0, 0][1]:
            yield SettingError("training.eval_interval", "needs validation samples; set the second number of `sizes`")
        if loader.reads_records and self.model.seq_length is None:
            yield SettingError("model.seq_length", "is missing, and MindDataset needs it; add the length of a row")
        elif loader.reads_records or loader.config:
            length = self.source.seq_length
            if self.model.seq_length not in (None, length):
                yield SettingError("model.seq_length", f"differs from the data set's {length}; make them equal")
            if length > (self.model.max_position_embeddings or length):
                yield SettingError("model.max_position_embeddings", f"is below `seq_length` {length}; increase it")
            if self.source.eod >= vocabulary:
                yield SettingError(f"{KEY}.eod", f"is outside the vocabulary of {vocabulary}; use the tokenizer's id")

    @property
    def source(self) -> Source:
        """Rows of MindRecord files are samples already, so only their length and their mask are settings."""
        loader = self.train_dataset.dataloader
        if loader.config and not loader.reads_records:
            return loader.config
        return Source.model_construct(
            data_path=loader.dataset_files,
            seq_length=self.model.seq_length or 0,
            create_compressed_eod_mask="actual_seq_len" in loader.columns,
        )

    @property
    def recomputed(self) -> dict[int, set[str]]:
        return self.recompute.parts(self.model.prediction_layers.stop)

    @property
    def save_path(self) -> str:
        return self.folder(self.checkpoint.save_path, "checkpoints")

    def folder(self, chosen: str, default: str) -> str:
        return os.path.abspath(os.path.expanduser(chosen or os.path.join(self.output_dir, default)))
