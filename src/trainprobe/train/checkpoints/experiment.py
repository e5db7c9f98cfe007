"""What makes two trainings one experiment: the settings that affect the result. Steps and layout are not among them."""

from __future__ import annotations

import dataclasses
import json
import shlex
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.report.terminal import short_path
from trainprobe.store.checkpoint import Checkpoint, Index
from trainprobe.train.config.schema import Config

_ONLY_EXPORTED = {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "max_position_embeddings"}
_TOTAL = "lr_scheduler.total_steps"
_STEPS = "training.steps"
LOCAL_BATCH = "training.local_batch_size"
_FREE = (_STEPS, LOCAL_BATCH)  # they are recorded, and may change
_SHOWN = 8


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
        "optimizer": config.optimizer.model_dump(exclude={"use_fused"}),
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
